"""The detector's network: a feature pyramid with one output, at stride 8."""

import math

from hogsvm.cnn.box_coding import OUTPUT_CHANNELS
from minicnn.layers import BasicBlock, Conv2d, Sequential
from minicnn.layers.feature_pyramid import build_coarser_level, build_unit

type Widths = tuple[int, int, int, int]

SIZE_MULTIPLE = 32  # The coarsest stride. Each side of an input is a multiple of it.
RECEPTIVE_RADIUS = 192  # No cell depends on a pixel that is further away.
PRIOR_PROBABILITY = 0.02  # Nearly all cells are background, and would otherwise dominate the first steps.


def build_network(widths: Widths) -> Sequential:
    """Map RGB images (N, H, W, 3) to cells (N, H / 8, W / 8, 5).

    `widths` holds the channel counts at strides 4, 8, 16 and 32.
    """
    c4, c8, c16, c32 = widths
    head = Conv2d(c8, OUTPUT_CHANNELS, 1)
    head.weight.value *= 0.1
    assert head.bias is not None
    head.bias.value = math.log(PRIOR_PROBABILITY / (1 - PRIOR_PROBABILITY)), 0, 0, 0, 0
    return Sequential(
        *build_unit(3, c4, kernel_size=6, stride=4),
        *build_unit(c4, c4),
        *build_unit(c4, c8, kernel_size=2, stride=2),
        BasicBlock(c8, c8),
        build_coarser_level(c8, c16, build_coarser_level(c16, c32), *build_unit(c16, c16)),
        BasicBlock(c8, c8),
        head,
    )
