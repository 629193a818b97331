"""Following faces through a video: tracking by detection, with smoothed boxes and keypoints."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from hogsvm.boxes import check_threshold
from hogsvm.cnn.box_coding import compute_scales, to_centres_and_extents
from hogsvm.cnn.detector import CNNDetector
from hogsvm.faces.detection import load_predictor
from hogsvm.faces.results import Faces
from minicnn.checks import as_boolean, as_integer
from minicnn.images import ImageLike, load_pixels

MAX_SEARCH_PIXELS = 550_000  # Half of the side of 1080p.
WEAK_SCORE_MARGIN = 0.35
# The distance between two boxes is that of their centres, in face sizes, plus the log of their size ratio.
MAX_DISTANCE, MAX_WEAK_DISTANCE = 1.2, 0.35
VELOCITY_WEIGHT = 0.6  # Of the newest displacement, in the moving average.
# A displacement of this fraction of the face's size is followed halfway. The lag is at most half of it.
POINT_NOISE, BOX_NOISE = 0.012, 0.04
MIN_FOLLOWED_FRACTION = 0.15


@dataclass(eq=False)
class _Track:
    identity: int
    box: np.ndarray
    keypoints: np.ndarray | None = None
    velocity: np.ndarray = field(default_factory=lambda: np.zeros(2))  # In pixels per frame.
    frames_since_seen: int = 0
    frames_since_confirmed: int = 0  # By a score above the threshold.

    def predict_box(self) -> np.ndarray:
        return self.box + self.frames_since_seen * np.tile(self.velocity, 2)

    def update(self, box: np.ndarray, keypoints: np.ndarray) -> None:
        (centre, extent), (old_centre, _) = map(to_centres_and_extents, (box, self.box))
        size = float(compute_scales(extent))
        if self.keypoints is not None:
            self.velocity += VELOCITY_WEIGHT * (
                (centre - old_centre) / self.frames_since_seen - self.velocity
            )
            box = smooth_points(self.box.reshape(2, 2), box.reshape(2, 2), BOX_NOISE * size).ravel()
            keypoints = smooth_points(self.keypoints, keypoints, POINT_NOISE * size)
        self.box, self.keypoints, self.frames_since_seen = box, keypoints, 0


def smooth_points(previous: np.ndarray, measured: np.ndarray, noise: float) -> np.ndarray:
    """A moving average whose weight rises with the motion (after Casiez et al., 2012: 1€ filter).

    A point that is d from its last position moves by the fraction d² / (d² + noise²) of that. So jitter is
    damped, while the lag, d noise² / (d² + noise²), never exceeds noise / 2.
    """
    squared_distances = np.square(measured - previous).sum(axis=1, keepdims=True)
    fractions = np.maximum(squared_distances / (squared_distances + noise**2), MIN_FOLLOWED_FRACTION)
    return previous + fractions * (measured - previous)


class FaceTracker:
    """Finds the faces in successive frames of one video, keeps their identities, and smooths their motion.

    Each frame is searched, and its boxes are matched to where the tracks' velocities predict them. A slightly
    lower score can continue a track, but not start one (Zhang et al., 2022: ByteTrack). An identity follows
    a position, not a person: a face that returns after `timeout` frames gets a new one.

    Args:
        threshold: The minimum score that starts a track.
        min_size: The smallest shorter side of a box, as in `find_faces`. None shrinks each frame by an
            integer factor to 0.55 megapixels or less, and finds faces from about 8 of those pixels up.
        max_size: The largest shorter side of a box. None means no limit.
        keypoints: Whether to locate the keypoints too.
        timeout: The number of frames for which a missing face keeps its identity, without being reported.

    Example:
        >>> from matplotlib import cbook
        >>> tracker, frame = FaceTracker(), cbook.get_sample_data("grace_hopper.jpg", False)
        >>> [tracker.update(frame).track_ids.tolist() for _ in range(2)]
        [[0], [0]]
    """

    def __init__(
        self,
        threshold: float = 0.0,
        min_size: float | None = None,
        max_size: float | None = None,
        *,
        keypoints: bool = True,
        timeout: int = 15,
    ) -> None:
        check_threshold(threshold)
        self.threshold, self.min_size, self.max_size = threshold, min_size, max_size
        self.keypoints, self.timeout = as_boolean("keypoints", keypoints), as_integer("timeout", timeout, 0)
        self._detector = CNNDetector.pretrained()  # Its own, since `update` sets the zoom.
        self._tracks: list[_Track] = []
        self._track_count = 0

    def update(self, frame: ImageLike) -> Faces:
        """Process the next frame.

        Args:
            frame: An image in any form that `find_faces` accepts. Colour is RGB.

        Returns:
            The faces that are visible in it, best first, with `track_ids`.

        Raises:
            ValueError: If a size limit is out of range, or `frame` is an invalid array.
        """
        pixels = load_pixels(frame, "rgb")
        if self.min_size is None:
            self._detector.zoom = 1 / math.ceil(math.sqrt(math.prod(pixels.shape[:2]) / MAX_SEARCH_PIXELS))
        boxes, scores = self._detector.detect(
            pixels, self.threshold - WEAK_SCORE_MARGIN, self.min_size, self.max_size
        )
        matches = self._assign_tracks(boxes, scores > self.threshold)
        rows = sorted(matches)
        tracks, boxes, scores = [matches[row] for row in rows], boxes[rows], scores[rows]
        points, errors = np.empty((len(rows), 0, 2), np.float32), None
        if self.keypoints:
            points, errors = load_predictor().predict_with_uncertainty(pixels, boxes)
        for row, track in enumerate(tracks):
            track.update(boxes[row].copy(), points[row].copy())
            boxes[row], points[row] = track.box, track.keypoints
        return Faces(boxes, scores, points, errors, np.array([track.identity for track in tracks], int))

    def _assign_tracks(self, boxes: np.ndarray, is_strong: np.ndarray) -> dict[int, _Track]:
        """Return the track of each box that has one, by the box's index. Strong boxes choose first."""
        self._tracks = [track for track in self._tracks if track.frames_since_confirmed <= self.timeout]
        for track in self._tracks:
            track.frames_since_seen += 1
            track.frames_since_confirmed += 1
        distances = _compute_distances(
            boxes, np.reshape([track.predict_box() for track in self._tracks], (-1, 4))
        )
        rows, columns = np.nonzero(distances < np.where(is_strong, MAX_DISTANCE, MAX_WEAK_DISTANCE)[:, None])
        matches: dict[int, _Track] = {}
        unmatched = dict(enumerate(self._tracks))
        for pair in np.lexsort([distances[rows, columns], ~is_strong[rows]]):
            if (row := int(rows[pair])) not in matches and columns[pair] in unmatched:
                matches[row] = unmatched.pop(columns[pair])
        for row in itertools.compress(range(len(boxes)), is_strong):
            if row not in matches:
                matches[row] = _Track(self._track_count, boxes[row])
                self._tracks.append(matches[row])
                self._track_count += 1
            matches[row].frames_since_confirmed = 0
        return matches


def _compute_distances(boxes: np.ndarray, other_boxes: np.ndarray) -> np.ndarray:
    (centres, extents), (other_centres, other_extents) = map(
        to_centres_and_extents, (boxes[:, None], other_boxes)
    )
    scales, other_scales = compute_scales(extents), compute_scales(other_extents)
    offsets = np.linalg.norm(centres - other_centres, axis=2) / np.sqrt(scales * other_scales)
    return offsets + np.abs(np.log(scales / other_scales))
