"""Head pose from the 68 keypoints, under a weak-perspective camera.

The camera's x axis points to the image's right, y down, and z into the scene. The angles are those of 300W-LP
and AFLW2000: with right-handed rotations about these axes, a head's rotation is

    R = Rx(-pitch) Ry(yaw) Rz(roll)

A rigid face's points, centred and written as complex numbers, are z = s X (R[0] + i R[1]), for its 3D shape X
(68, 3) and a scale s. So those two rows of R are linear in z, as in POS (DeMenthon and Davis, 1995):

    s (R[0] + i R[1]) = z W

For one known X, the matrix W (68, 3) follows from its pseudoinverse. Ours is fitted to labelled faces, so
that it ignores identity and expression. The nearest orthonormal rows then remove s.
"""

from functools import cache
from pathlib import Path

import numpy as np

from minicnn.frames import as_complex

WEIGHTS = Path(__file__).parents[1] / "weights" / "head_pose.npz"
RIDGE = 1e-5
FIT_ITERATIONS = 20


def estimate_head_poses(keypoints: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return float32 yaw, pitch and roll (n, 3), in degrees, for keypoints (n, 68, 2)."""
    rows = np.einsum(
        "nk,kj->nj", _normalize_points(keypoints), _load_weights() if weights is None else weights
    )
    left, _, right = np.linalg.svd(np.stack([rows.real, rows.imag], axis=1), full_matrices=False)
    first, second = (left @ right).swapaxes(0, 1)
    return compute_euler_angles(np.stack([first, second, np.cross(first, second)], axis=1)).astype(np.float32)


def fit_pose_weights(keypoints: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """Fit W to keypoints (n, 68, 2) with known `poses` (n, 3), alternately with each face's scale s."""
    rotations = compute_rotations(poses)
    points, targets = _normalize_points(keypoints), rotations[:, 0] + 1j * rotations[:, 1]
    gram = (points.conj().T @ points).real + RIDGE * len(points) * np.eye(points.shape[1])
    scales = np.ones((len(points), 1))
    for _ in range(FIT_ITERATIONS):
        weights = np.linalg.solve(gram, (points.conj().T @ (scales * targets)).real)
        scales = (points @ weights * targets.conj()).real.sum(axis=1, keepdims=True)
        scales /= scales.mean()
    return weights


def compute_rotations(poses: np.ndarray) -> np.ndarray:
    """Return R (n, 3, 3) for yaw, pitch and roll (n, 3), in degrees."""
    yaw, pitch, roll = np.radians(poses).T
    return _rotate_about_axis(0, -pitch) @ _rotate_about_axis(1, yaw) @ _rotate_about_axis(2, roll)


def compute_euler_angles(rotations: np.ndarray) -> np.ndarray:
    """The inverse of `compute_rotations`, for a yaw within ±90°."""
    yaw = np.arcsin(rotations[:, 0, 2].clip(-1, 1))
    pitch = np.arctan2(rotations[:, 1, 2], rotations[:, 2, 2])
    roll = np.arctan2(-rotations[:, 0, 1], rotations[:, 0, 0])
    return np.degrees(np.column_stack([yaw, pitch, roll]))


def _rotate_about_axis(axis: int, angles: np.ndarray) -> np.ndarray:
    first, second = (axis + 1) % 3, (axis + 2) % 3
    rotations = np.tile(np.eye(3), (len(angles), 1, 1))
    rotations[:, first, first] = rotations[:, second, second] = np.cos(angles)
    rotations[:, second, first], rotations[:, first, second] = np.sin(angles), -np.sin(angles)
    return rotations


def _normalize_points(keypoints: np.ndarray) -> np.ndarray:
    points = as_complex(np.asarray(keypoints, float))
    points -= points.mean(axis=1, keepdims=True)
    return points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-12)


@cache
def _load_weights() -> np.ndarray:
    with np.load(WEIGHTS) as file:
        return file["weights"]
