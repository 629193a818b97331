"""`Faces`, the result for one image, and `Face`, one row of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, overload

import numpy as np

from hogsvm.faces.head_pose import estimate_head_poses

MAX_FACES_SHOWN = 10


@dataclass(frozen=True, eq=False, repr=False)
class Face:
    """One face. Each attribute is a row of the like-named array of `Faces`.

    Args:
        box: (4,): x0, y0, x1, y1.
        score: Above 0 is likely a face.
        keypoints: (68, 2), each x, y.
        keypoint_uncertainty: (68,): each point's expected error, in pixels.
        head_pose: (3,): yaw, pitch and roll, in degrees.
        track_id: The face's identity in a `FaceTracker`, or -1.
    """

    box: np.ndarray
    score: float
    keypoints: np.ndarray
    keypoint_uncertainty: np.ndarray
    head_pose: np.ndarray
    track_id: int

    def __repr__(self) -> str:
        return f"<Face: {_describe_face(self.box, self.score, self.track_id)}>"


class Faces:
    """The faces of one image, best first, as float32 in the pixels of the upright image.

    Iterating, or indexing with an integer, gives a `Face`. A slice, a mask or several indices give `Faces`.

    Args:
        boxes: (n, 4), each x0, y0, x1, y1.
        scores: (n,). Above 0 is likely a face.
        keypoints: (n, 68, 2), each x, y. It is (n, 0, 2) if they were not requested.
        keypoint_uncertainty: (n, 68): each point's expected distance from the true one. None gives NaN.
        track_ids: Integers (n,): each face's identity in a `FaceTracker`. None gives -1.

    Example:
        >>> faces = Faces(np.zeros((2, 4)), np.array([0.9, 0.1]), np.empty((2, 0, 2)))
        >>> [face.score for face in faces[faces.scores > 0.5]]
        [0.9]
    """

    def __init__(
        self,
        boxes: np.ndarray,
        scores: np.ndarray,
        keypoints: np.ndarray,
        keypoint_uncertainty: np.ndarray | None = None,
        track_ids: np.ndarray | None = None,
    ) -> None:
        if keypoint_uncertainty is None:
            keypoint_uncertainty = np.full(np.shape(keypoints)[:2], np.nan, np.float32)
        self.boxes, self.scores, self.keypoints = boxes, scores, keypoints
        self.keypoint_uncertainty = keypoint_uncertainty
        self.track_ids = np.full(len(boxes), -1) if track_ids is None else track_ids

    @cached_property
    def head_poses(self) -> np.ndarray:
        """Yaw, pitch and roll (n, 3), in degrees, or NaN without keypoints.

        All are 0 for a face that looks into the camera. As in 300W-LP, yaw is positive if the nose points to
        the image's left, pitch if it points up, and roll if the head leans clockwise in the image.
        """
        if self.keypoints.shape[1] == 0:
            return np.full((len(self), 3), np.nan, np.float32)
        return estimate_head_poses(self.keypoints)

    def __len__(self) -> int:
        return len(self.boxes)

    @overload
    def __getitem__(self, index: int | np.integer) -> Face: ...
    @overload
    def __getitem__(self, index: slice | list[int] | np.ndarray) -> Faces: ...
    def __getitem__(self, index: Any) -> Face | Faces:
        rows = np.arange(len(self))[index]
        if rows.ndim > 1:
            raise IndexError(
                f"index is {index!r}; expected an integer, a slice, a mask or a list of indices."
            )
        box, score, points, errors, track_id = (
            array[rows]
            for array in (self.boxes, self.scores, self.keypoints, self.keypoint_uncertainty, self.track_ids)
        )
        if isinstance(rows, Integral):
            return Face(box, float(score), points, errors, self.head_poses[rows], int(track_id))
        return Faces(box, score, points, errors, track_id)

    def __iter__(self) -> Iterator[Face]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        shown = zip(self.boxes[:MAX_FACES_SHOWN], self.scores, self.track_ids, strict=False)
        lines = "".join(f"\n  {_describe_face(*row)}" for row in shown)
        lines += "\n  ..." if len(self) > MAX_FACES_SHOWN else ""
        return f"<Faces: {len(self)} found, with {self.keypoints.shape[1]} points each{lines}>"


def _describe_face(box: np.ndarray, score: float, track_id: int) -> str:
    track = f", track {track_id}" if track_id >= 0 else ""
    return f"box {box.round().astype(int).tolist()}, score {score:.2f}{track}"
