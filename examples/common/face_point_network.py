"""The fine stage of the pretrained keypoint model: its network, and its loss.

The network has 3K outputs: the x and y of K points, and then the logarithm of each point's expected error.
All are in fractions of the square crop's side.
"""

import math

import numpy as np

from minicnn.frames import as_complex, as_points
from minicnn.keypoints.network import SoftArgmax
from minicnn.layers import BasicBlock, Concat, Conv2d, GlobalAvgPool, Linear, ReLU, Sequential
from minicnn.layers.feature_pyramid import build_coarser_level, build_unit

POINT_COUNT = 68
TYPICAL_ERROR = 0.02
NEGATIVE_ERROR = 0.25  # The target in a crop without a face.
UNCERTAINTY_WEIGHT = 0.002
NORMAL_WEIGHT, TANGENT_WEIGHT = 4 / 3, 2 / 3
# Each curve's inner points can slide along it, so their labels are vague in that direction.
CURVES = [
    *(np.r_[0:17], np.r_[17:22], np.r_[22:27], np.r_[27:31], np.r_[31:36]),  # Outline, eyebrows and nose.
    *(np.r_[36:40], np.r_[39:42, 36], np.r_[42:46], np.r_[45:48, 42]),  # Eyelids.
    *(np.r_[48:55], np.r_[54:60, 48], np.r_[60:65], np.r_[64:68, 60]),  # Lips.
]
PREVIOUS, INNER, NEXT = (
    np.concatenate([curve[start : len(curve) - 2 + start] for curve in CURVES]) for start in range(3)
)


def build_face_network(width: int) -> Sequential:
    """A feature pyramid from stride 4 to 32, with `width` channels and two heads at stride 8."""
    c4, c8, c16, c32 = width // 2, width, 3 * width // 2, 2 * width
    error_output = Linear(c8, POINT_COUNT)
    assert error_output.bias is not None
    error_output.bias.value = np.full(POINT_COUNT, math.log(TYPICAL_ERROR))
    return Sequential(
        *build_unit(1, c4, kernel_size=6, stride=4),
        BasicBlock(c4, c4),
        *build_unit(c4, c8, kernel_size=2, stride=2),
        BasicBlock(c8, c8),
        build_coarser_level(c8, c16, build_coarser_level(c16, c32), *build_unit(c16, c16)),
        BasicBlock(c8, c8),
        *build_unit(c8, c8),
        Concat(
            points=Sequential(Conv2d(c8, 3 * POINT_COUNT, 1), SoftArgmax()),
            errors=Sequential(Conv2d(c8, c8, 1), ReLU(), GlobalAvgPool(), error_output),
        ),
    )


def compute_face_loss(outputs: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
    """The loss for `fit`. `targets` (N, 2K) is NaN for a crop without a face."""
    points, log_errors = np.hsplit(outputs, [2 * POINT_COUNT])
    points, targets = (as_complex(array.reshape(len(array), POINT_COUNT, 2)) for array in (points, targets))
    is_face = ~np.isnan(targets).any(axis=1)
    dpoints, errors = np.zeros_like(points), np.full_like(log_errors, NEGATIVE_ERROR)
    point_losses, dpoints[is_face] = compute_anisotropic_loss(points[is_face], targets[is_face])
    errors[is_face] = np.abs(points - targets)[is_face]
    error_losses, dlog_errors = compute_error_loss(log_errors, errors)
    gradient = np.hstack([as_points(dpoints).reshape(len(outputs), -1), UNCERTAINTY_WEIGHT * dlog_errors])
    loss = point_losses.sum() + UNCERTAINTY_WEIGHT * error_losses.sum()
    return float(loss) / errors.size, gradient / errors.size


def compute_anisotropic_loss(points: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A distance that weights errors across a curve above those along it (after Huang et al., 2021: ADNet).

    Forward, with points as complex numbers, and the unit tangent t of the true curve:
        u + iv = (point - target) / t,   loss = sqrt((a u)² + (b v)²)
    Backward: du = a² u / loss and dv = b² v / loss. Multiplying by t rotates them back.
    """
    tangents, a, b = np.ones_like(targets), np.ones(POINT_COUNT), np.ones(POINT_COUNT)
    tangents[:, INNER] = np.exp(1j * np.angle(targets[:, NEXT] - targets[:, PREVIOUS]))
    a[INNER], b[INNER] = TANGENT_WEIGHT, NORMAL_WEIGHT
    errors = (points - targets) / tangents
    losses = np.hypot(a * errors.real, b * errors.imag)
    return losses, tangents * (a**2 * errors.real + 1j * b**2 * errors.imag) / losses.clip(1e-9)


def compute_error_loss(log_errors: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The negative log-likelihood of `errors`, which count as constants, under an exponential distribution.

    Forward, for the output s:   loss = error / exp(s) + s
    Backward:   ds = 1 - error / exp(s), whose mean is 0 where exp(s) is the mean error.
    """
    ratios = errors * np.exp(-log_errors)
    return ratios + log_errors, 1 - ratios
