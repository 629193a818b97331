"""Running the network over an image: pyramid levels, tiles, and the cells that become candidate boxes.

The network covers a wide range of scales, so each level is only a quarter as wide as the one before, and
all further levels together add a fifteenth to the work.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from hogsvm.cnn.box_coding import (
    LOGIT,
    MAX_SCALE,
    MIN_SCALE,
    STRIDE,
    compute_scales,
    decode_boxes,
    to_corners,
)
from hogsvm.cnn.network import RECEPTIVE_RADIUS, SIZE_MULTIPLE
from hogsvm.kernels.network_input import build_input
from minicnn.images import to_float
from minicnn.images.exposure import MAX_GAIN, estimate_gains
from minicnn.warping import warp

type Predict = Callable[[np.ndarray], np.ndarray]

LEVEL_FACTOR = 4
MIN_COARSE_SCALE = 20  # On a further level, a smaller box is left to the level before, which has more detail.
MAX_TILE_SIDE = 4096  # It bounds the memory. A multiple of SIZE_MULTIPLE.
MAX_GAIN_RATIO = 2.5  # The network tolerates this much underexposure.
MIN_LOGIT = -2.5  # A probability of 7.6%. Lower cells add nothing to the average precision.


def select_gains(pixels: np.ndarray) -> list[float]:
    """The gains at which to search: 1 for a well-exposed image.

    In a dark image with a bright spot, either part may hold the objects, so it is searched at two gains.
    """
    gain = float(estimate_gains(pixels[None])[0])
    if gain == 1:
        return [1]
    unclipped_gain = max(1, 1 / max(float(to_float(pixels.max(keepdims=True)).item()), 1 / gain))
    # At MAX_GAIN, the dark part is plain black.
    return [unclipped_gain, gain] if MAX_GAIN_RATIO * unclipped_gain < gain < MAX_GAIN else [unclipped_gain]


def find_candidates(
    predict: Predict, pixels: np.ndarray, zoom: float, gain: float, max_size: float
) -> np.ndarray:
    """Return a row x0, y0, x1, y1, logit for each cell above MIN_LOGIT, in the image's coordinates.

    The first level is the image (H, W, 3) resized by `zoom`, and its values are multiplied by `gain`.
    """
    if min(pixels.shape[:2]) * zoom < MIN_SCALE:
        return np.empty((0, 5))
    candidates = [_search_level(predict, pixels, zoom, gain, min_scale=0) / (*[zoom] * 4, 1)]
    largest_scale, pixels_zoom = min(math.sqrt(math.prod(pixels.shape[:2])), max_size), 1.0
    while largest_scale * zoom >= MAX_SCALE / 2:
        zoom /= LEVEL_FACTOR
        # The level replaces the image as the source of the next one, since it is far smaller.
        pixels, pixels_zoom = _resize_image(pixels, zoom / pixels_zoom), zoom
        candidates.append(_search_level(predict, pixels, 1, gain, MIN_COARSE_SCALE) / (*[zoom] * 4, 1))
    return np.concatenate(candidates)


def _search_level(
    predict: Predict, pixels: np.ndarray, zoom: float, gain: float, min_scale: float
) -> np.ndarray:
    tiles = itertools.product(*map(_split_axis, _scale_size(pixels, zoom)))
    candidates = np.concatenate([_search_tile(predict, pixels, zoom, gain, tile) for tile in tiles])
    return candidates[compute_scales(candidates[:, 2:4] - candidates[:, :2]) > min_scale]


def _split_axis(length: int) -> Iterator[range]:
    """Split an axis into equal parts that start at multiples of SIZE_MULTIPLE."""
    part_length = _round_up(math.ceil(length / math.ceil(length / MAX_TILE_SIDE)))
    return (range(start, min(start + part_length, length)) for start in range(0, length, part_length))


def _search_tile(
    predict: Predict, pixels: np.ndarray, zoom: float, gain: float, tile: tuple[range, ...]
) -> np.ndarray:
    """A halo of the receptive radius around the tile makes its cells equal to the whole level's."""
    start, stop = np.array([(axis.start, axis.stop) for axis in tile]).T
    origin = np.maximum(start - RECEPTIVE_RADIUS, 0)
    end = np.minimum(stop + RECEPTIVE_RADIUS, _scale_size(pixels, zoom))
    outputs = predict(_prepare_input(pixels, zoom, gain, origin, end))[0]
    (top, left), (bottom, right) = (start - origin) // STRIDE, -((origin - stop) // STRIDE)
    outputs = outputs[top:bottom, left:right]
    rows, columns = np.nonzero(outputs[..., LOGIT] > MIN_LOGIT)
    outputs, cells = outputs[rows, columns], np.column_stack([columns, rows]) + start[::-1] // STRIDE
    return np.column_stack([to_corners(*decode_boxes(outputs, cells)), outputs[:, LOGIT]])


def _prepare_input(
    pixels: np.ndarray, zoom: float, gain: float, origin: np.ndarray, end: np.ndarray
) -> np.ndarray:
    """The level's pixels from `origin` to `end` (each y, x) as a batch of one, padded with mid-grey."""
    height, width = (end - origin).tolist()
    top, left = origin.tolist()
    if zoom != 1:
        pixels, top, left = _resize_region(pixels, zoom, origin, end), 0, 0
    return build_input(pixels, (top, left), (height, width), (_round_up(height), _round_up(width)), gain)


def _resize_image(pixels: np.ndarray, zoom: float) -> np.ndarray:
    """It works tile by tile, since `warp` limits the side of a crop."""
    level = np.empty((*_scale_size(pixels, zoom), 3), np.float32)
    for rows, columns in itertools.product(*map(_split_axis, level.shape[:2])):
        origin, end = np.array([(rows.start, columns.start), (rows.stop, columns.stop)])
        level[rows.start : rows.stop, columns.start : columns.stop] = _resize_region(
            pixels, zoom, origin, end
        )
    return level


def _resize_region(pixels: np.ndarray, zoom: float, origin: np.ndarray, end: np.ndarray) -> np.ndarray:
    (y, x), (height, width) = (origin + 0.5) / zoom - 0.5, (end - origin).tolist()
    return warp(pixels, [[[1 / zoom, 0, x], [0, 1 / zoom, y]]], (height, width))[0]


def _scale_size(pixels: np.ndarray, zoom: float) -> np.ndarray:
    return np.ceil(np.multiply(pixels.shape[:2], zoom)).astype(int)


def _round_up(length: int) -> int:
    return length + -length % SIZE_MULTIPLE
