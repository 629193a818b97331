"""The building blocks of a feature pyramid (Lin et al., 2017).

Each coarser level is a residual branch that halves the resolution, convolves, and is upsampled back. So a
cell sees fine detail through the shortcut, and a wide context through the branches. Winograd's algorithm
accelerates only a stride of 1, so the strided convolutions have small kernels.
"""

from minicnn.layers.activations import ReLU
from minicnn.layers.base import Layer
from minicnn.layers.batchnorm import BatchNorm
from minicnn.layers.convolution import Conv2d
from minicnn.layers.residual import BasicBlock, Residual
from minicnn.layers.sequential import Sequential
from minicnn.layers.upsampling import Upsample


def build_unit(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> list[Layer]:
    """A convolution, batch normalization and ReLU, which divide each side by `stride`."""
    padding = (kernel_size - stride) // 2
    convolution = Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
    return [convolution, BatchNorm(out_channels), ReLU()]


def build_coarser_level(channels: int, coarse_channels: int, *inner_layers: Layer) -> Residual:
    """A branch at half the resolution. `inner_layers` run there too, and may hold the next level."""
    return Residual(
        Sequential(
            *build_unit(channels, coarse_channels, kernel_size=2, stride=2),
            BasicBlock(coarse_channels, coarse_channels),
            *inner_layers,
            Conv2d(coarse_channels, channels, 1),
            Upsample(2),
        )
    )
