"""Hiding faces under opaque rectangles. A blur would leave them detectable, and often recognisable."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image

from hogsvm.faces.detection import load_detector
from minicnn.images import ImageLike, load_pixels, to_uint8
from minicnn.video import VideoFrame

DEFAULT_THRESHOLD = -0.3  # A missed face is a leak, and a false positive only a grey patch.
MARGIN = 0.2  # On each side, as a fraction of the box's extent. It covers the ears and the hairline.
FILL_LEVEL = 128
# The detector handles a roll of about 60°. Rotated copies give it the rest, at half the resolution.
ROTATED_MIN_SIZE = 32
ROTATED_THRESHOLD_OFFSET = 0.3
VERIFICATION_THRESHOLD = -0.15  # Below 0, since compressing the output changes the scores slightly.
MAX_VERIFICATIONS = 6
NEIGHBOUR_FRAMES = 3


def anonymize_faces(image: ImageLike, threshold: float = DEFAULT_THRESHOLD) -> Image.Image:
    """Cover every face that the detector finds with a grey rectangle.

    It also searches the image rotated by each right angle, and then its own result, until no face is left.
    No detector finds every face, so look at the result where a miss matters.

    Args:
        image: A path, bytes, a binary file, a Pillow image or an array. It is not changed.
        threshold: The minimum score of a covered face. The default favours recall; lower covers more.

    Returns:
        An upright RGB Pillow image, without any metadata.

    Raises:
        ValueError: If `threshold` is not a number, or the image exceeds the pixel limit.
        OSError: If the image cannot be read.

    Example:
        >>> from matplotlib import cbook
        >>> from hogsvm import find_faces
        >>> len(find_faces(anonymize_faces(cbook.get_sample_data("grace_hopper.jpg", False))))
        0
    """
    pixels = load_pixels(image, "rgb")
    return Image.fromarray(_cover_faces(pixels, find_face_regions(pixels, threshold), threshold))


def anonymize_frames(frames: Iterable[VideoFrame], threshold: float) -> Iterator[VideoFrame]:
    """Each frame is also covered where its neighbours have faces, which bridges a miss of a few frames."""
    pending: deque[VideoFrame] = deque()
    regions: deque[np.ndarray] = deque(maxlen=2 * NEIGHBOUR_FRAMES + 1)
    for index, frame in enumerate(itertools.chain(frames, [None] * NEIGHBOUR_FRAMES)):
        regions.append(np.empty((0, 4)) if frame is None else find_face_regions(frame.pixels, threshold))
        pending.extend([] if frame is None else [frame])
        if index >= NEIGHBOUR_FRAMES:
            oldest = pending.popleft()
            yield oldest._replace(pixels=_cover_faces(oldest.pixels, np.concatenate(regions), threshold))


def find_face_regions(pixels: np.ndarray, threshold: float) -> np.ndarray:
    """Return the boxes (n, 4) of the faces at any roll, with their margins."""
    detector, size = load_detector(), pixels.shape[:2]
    boxes = [detector.detect(pixels, threshold)[0]]
    for rotation_count in range(1, 4):
        rotated = np.rot90(pixels, rotation_count)
        found, _ = detector.detect(rotated, threshold + ROTATED_THRESHOLD_OFFSET, ROTATED_MIN_SIZE)
        for rotation in reversed(range(rotation_count)):  # Each moved (x, y) to (y, width - x).
            x0, y0, x1, y1 = found.T
            width = size[1 - rotation % 2]
            found = np.column_stack([width - y1, x0, width - y0, x1])
        boxes.append(found)
    return _add_margins(np.concatenate(boxes), MARGIN)


def _cover_faces(pixels: np.ndarray, regions: np.ndarray, threshold: float) -> np.ndarray:
    """Hair and shoulders around a rectangle can still be detected as a face, which is then covered too."""
    covered = np.array(to_uint8(pixels))
    for attempt in range(MAX_VERIFICATIONS):
        if len(regions) == 0:
            break
        corners = np.hstack([np.floor(regions[:, :2]), np.ceil(regions[:, 2:])]).clip(0).astype(int)
        for left, top, right, bottom in corners:
            covered[top:bottom, left:right] = FILL_LEVEL
        remaining, _ = load_detector().detect(covered, max(threshold, VERIFICATION_THRESHOLD))
        regions = _add_margins(remaining, MARGIN * (attempt + 2))
    return covered


def _add_margins(boxes: np.ndarray, fraction: float) -> np.ndarray:
    margins = fraction * (boxes[:, 2:] - boxes[:, :2])
    return boxes + np.hstack([-margins, margins])
