"""A fully convolutional keypoint network, whose head is a soft-argmax with offsets.

A linear head must learn each point separately for every position in the crop. Convolutions learn it once,
and so need far fewer samples.
"""

from typing import override

import numpy as np

from minicnn.checks import Array, Shape
from minicnn.engine.acceleration import accelerated_by
from minicnn.engine.operations.soft_argmax import SoftArgmaxOperation
from minicnn.kernels.soft_argmax import MIN_LOGIT
from minicnn.layers import BasicBlock, BatchNorm, Conv2d, Layer, ReLU, Residual, Sequential, Upsample
from minicnn.layers.validation import check_image_shape

SIZE_MULTIPLE = 16  # The network halves its input four times, so each side must be a multiple of this.


@accelerated_by(SoftArgmaxOperation)
class SoftArgmax(Layer):
    """Convert heatmaps with offsets to points: the expected position under a spatial softmax.

    Shape:
        x is (N, H, W, 3K): K logits, K x offsets and K y offsets, in cells. y is (N, 2K): the x and y of each
        point, as fractions of the image's width and height.

    Forward:
        For one point, cell i has a logit z_i, and predicts the position v_i = its own centre + its offset:
            p = exp(z) / sum(exp(z)),   y = sum(p_i * v_i)

    Backward:
        v_i has the weight p_i, so dv_i = p_i * dy. Raising z_i moves weight from the mean to v_i:
            dz_i = p_i * (v_i - y) · dy

    References:
        Sun et al. (2018), "Integral Human Pose Regression", which has no offsets.
    """

    @override
    def forward(self, x: Array, training: bool = False) -> tuple[Array, Array]:
        n, height, width, _ = x.shape
        *_, means = self._compute_expectation(x)
        return (means / np.array([width, height], x.dtype)).reshape(n, -1), x

    def _compute_expectation(self, x: Array) -> tuple[Array, Array, Array, Array]:
        """Return p, the x and y of v, each (N, H, W, K), and the mean of v, (N, K, 2)."""
        n, height, width, _ = x.shape
        z, offset_x, offset_y = np.moveaxis(x.reshape(n, height, width, 3, -1), 3, 0)
        p = np.exp(np.maximum(z - z.max(axis=(1, 2), keepdims=True), MIN_LOGIT))
        p /= p.sum(axis=(1, 2), keepdims=True)
        vx = offset_x + np.arange(0.5, width, dtype=x.dtype)[:, None]
        vy = offset_y + np.arange(0.5, height, dtype=x.dtype)[:, None, None]
        return p, vx, vy, np.stack([(p * v).sum(axis=(1, 2)) for v in (vx, vy)], axis=2)

    @override
    def backward(self, dy: Array, saved: Array) -> Array:
        p, vx, vy, means = self._compute_expectation(saved)
        n, height, width, point_count = p.shape
        dmeans = dy.reshape(n, point_count, 2) / np.array([width, height], p.dtype)
        mean_x, mean_y = np.moveaxis(means[:, None, None], 4, 0)
        dmean_x, dmean_y = np.moveaxis(dmeans[:, None, None], 4, 0)
        dvx, dvy = p * dmean_x, p * dmean_y
        dz = dvx * (vx - mean_x) + dvy * (vy - mean_y)
        return np.concatenate([dz, dvx, dvy], axis=3)

    @override
    def output_shape(self, shape: Shape) -> Shape:
        check_image_shape(self, shape)
        if shape[3] % 3:
            raise ValueError(f"{self!r} got shape {shape}; expected three channels for each point.")
        return shape[0], shape[3] // 3 * 2


def build_keypoint_network(points: int, width: int = 64, depth: int = 2) -> Sequential:
    """Build the keypoint network for grey images.

    Its feature maps have an eighth of the image's size. A low-resolution branch, at half that size, has a
    receptive field that covers the whole object.

    Args:
        points: Number of keypoints K.
        width: Number of channels of the feature maps.
        depth: Number of residual blocks that refine them after the low-resolution branch.

    Returns:
        A network from (N, H, W, 1) to (N, 2K). H and W must be multiples of `SIZE_MULTIPLE`.
    """
    quarter, half, wide = width // 4, width // 2, 3 * width // 2

    def build_blocks(channels: int, count: int) -> list[Layer]:
        return [BasicBlock(channels, channels) for _ in range(count)]

    low_resolution_branch = Sequential(
        BasicBlock(width, wide, stride=2),
        *build_blocks(wide, depth // 2),
        Conv2d(wide, width, 1),
        Upsample(2),
    )
    return Sequential(
        *(Conv2d(1, quarter, 5, stride=2, padding=2, bias=False), BatchNorm(quarter), ReLU()),
        *(Conv2d(quarter, half, 3, stride=2, padding=1, bias=False), BatchNorm(half), ReLU()),
        *build_blocks(half, depth // 2),
        BasicBlock(half, width, stride=2),
        Residual(low_resolution_branch),
        *build_blocks(width, depth),
        Conv2d(width, 3 * points, 1),
        SoftArgmax(),
    )
