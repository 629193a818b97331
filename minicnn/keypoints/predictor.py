"""Keypoint prediction from boxes, in two coarse-to-fine stages.

A small network locates the points coarsely, in a crop around the box. They give the object's position, size
and roll, and a larger network refines them in a crop aligned with them. So the result hardly depends on the
box.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from minicnn.checks import as_bounded_float
from minicnn.flipping import predict_with_flip
from minicnn.frames import Frames, as_complex
from minicnn.images import MID_GREY, ImageLike, check_images_exist, load_pixels
from minicnn.images.exposure import apply_gains, estimate_gains
from minicnn.keypoints.box_prior import apply_box_prior
from minicnn.keypoints.layouts import mirror_order
from minicnn.keypoints.network import SoftArgmax
from minicnn.serialization.archive import FilePath, read_archive, wrap_load_errors, write_archive
from minicnn.stage import Stage
from minicnn.warping import as_nonempty_boxes
lazy from minicnn.annotations.samples import Samples

WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
BOX_MARGIN = 1.3  # The first crop's side divided by the box's, unless the aspect ratios need more.
MAX_BOX_MARGIN = 10
BATCH_SIZE = 32
MAX_MISALIGNMENT = 0.15  # The relative change of a frame's scale and roll, plus its shift in half sides.


def align(shape: np.ndarray, points: np.ndarray) -> Frames:
    """Compute the frames of crops that are aligned with a mean shape.

    The rotation comes from a Procrustes fit. The position and scale come from the points' bounding box, which
    keeps a yawed head entirely in the crop, where the least-squares fit would truncate a cheek.

    Args:
        shape: The mean shape (K, 2), relative to the crop's centre.
        points: Points (N, K, 2) in the image, NaN where unknown.

    Returns:
        N frames, in which each set of points is as upright as `shape` and has about its bounding box.
    """
    fitted = Frames.fit_procrustes(shape, points)
    upright = fitted.to_crop(points)
    upright = np.where(np.isnan(upright), shape, upright)
    coordinates = upright.swapaxes(1, 2).copy()  # NumPy reduces a contiguous axis several times faster.
    low, high = coordinates.min(axis=2), coordinates.max(axis=2)
    centres = as_complex(fitted.to_image((low + high)[:, None] / 2))[:, 0]
    return Frames(centres, fitted.scales * (high - low).sum(axis=1) / np.ptp(shape, axis=0).sum())


class Predictor:
    """A model that locates K keypoints in each box.

    `train_predictor` and `predictor_from_labels` train one, and `pretrained` loads one for faces.

    Args:
        looks: The one or two stages: networks, with their crop sizes, whose outputs follow `encode_points`.
        shape: The mean shape (K, 2) in the last stage's crop, relative to its centre.
        part_names: A name for each point. None numbers them from 0.
        mirror: The points' permutation under a horizontal flip. If given, the last stage averages its
            predictions for the crop and the flipped crop.
        margins: The box prior (3, 4) from `fit_box_margins`, if the training boxes were tight.
        box_margin: The square root of the first crop's area divided by the box's.
        normalize_exposure: Whether to brighten dark crops first. It must match the training.
        uncertainty_weights: For a last stage whose K auxiliary outputs are the logarithms of its points'
            errors, in fractions of the crop's side: the weights (2,) of that estimate, and of the distance
            between the predictions for the crop and the flipped crop, in a point's expected error.
        realign: Whether to repeat the last stage where its points show that its crop was poorly aligned.

    Raises:
        ValueError: If `looks` is empty, or `shape`, `part_names` and `mirror` disagree on K.
    """

    def __init__(
        self,
        looks: Sequence[Stage],
        shape: ArrayLike,
        part_names: Sequence[str] | None = None,
        mirror: Sequence[int] | None = None,
        margins: ArrayLike | None = None,
        box_margin: float = BOX_MARGIN,
        normalize_exposure: bool = False,
        uncertainty_weights: ArrayLike | None = None,
        realign: bool = False,
    ) -> None:
        self.looks, self.shape = list(looks), np.array(shape, float)
        count = len(self.shape)
        self.part_names = tuple(map(str, range(count) if part_names is None else part_names))
        self.mirror = None if mirror is None else mirror_order(count, mirror).tolist()
        self.margins = None if margins is None else np.array(margins, float).reshape(3, 4)
        self.box_margin = as_bounded_float("box_margin", box_margin, 1, MAX_BOX_MARGIN)
        self.normalize_exposure, self.realign = bool(normalize_exposure), bool(realign)
        self.uncertainty_weights = (
            None if uncertainty_weights is None else np.array(uncertainty_weights, float).reshape(2)
        )
        if not self.looks or self.shape.shape != (len(self.part_names), 2):
            raise ValueError(
                f"Got {len(self.looks)} stages, {len(self.part_names)} part names and a shape of "
                f"{self.shape.shape}; expected at least one stage, and an x and a y for each name."
            )
        if uncertainty_weights is not None and self.looks[-1].auxiliary_count != count:
            raise ValueError(f"uncertainty_weights needs a last stage with {count} auxiliary outputs.")

    def predict(self, image: ImageLike, boxes: ArrayLike, *, snug: bool = False) -> np.ndarray:
        """Locate the keypoints in each box of an image.

        Args:
            image: Any input that `load_pixels` accepts.
            boxes: Boxes (n, 4), as x0, y0, x1, y1. They need not be square.
            snug: Whether the boxes are tight around the points, as the training boxes were. If so, a
                predictor that has `margins` applies its box prior.

        Returns:
            float32 points (n, K, 2), in image pixels. They may lie outside their box.

        Raises:
            ValueError: If a box is invalid or has no area.
        """
        points, _ = self.predict_with_uncertainty(image, boxes)
        if snug and self.margins is not None:
            points[:] = apply_box_prior(points, as_nonempty_boxes(boxes), self.margins)
        return points

    def predict_with_uncertainty(self, image: ImageLike, boxes: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Locate the keypoints in each box of an image, and estimate each one's error.

        Args:
            image: Any input that `load_pixels` accepts.
            boxes: Boxes (n, 4), as x0, y0, x1, y1.

        Returns:
            float32 points (n, K, 2), and each one's expected distance (n, K) from the true point, in image
            pixels. The distances are NaN for a predictor without `uncertainty_weights`.

        Raises:
            ValueError: If a box is invalid or has no area.
        """
        pixels = load_pixels(image)
        frames = Frames.of_boxes(boxes, self.looks[0].size).scaled(self.box_margin)
        points = np.empty((len(frames.scales), *self.shape.shape), np.float32)
        errors = np.empty(points.shape[:2], np.float32)
        for start in range(0, len(points), BATCH_SIZE):
            rows = np.arange(start, min(start + BATCH_SIZE, len(points)))
            points[rows], errors[rows] = self._locate_points(pixels, frames.select(rows))
        return points, errors

    def predict_samples(self, samples: Samples, *, snug: bool = False) -> np.ndarray:
        """Locate the keypoints in each sample's box, reading each image once.

        Args:
            samples: The images and boxes. Their points are not used.
            snug: Whether to apply the box prior, as in `predict`.

        Returns:
            float32 points (N, K, 2), in image pixels.

        Raises:
            FileNotFoundError: If an image file is missing.
        """
        check_images_exist(samples.images)
        points = np.empty((len(samples), *self.shape.shape), np.float32)
        for rows in samples.group_rows_by_image():
            points[rows] = self.predict(samples.images[rows[0]], samples.boxes[rows], snug=snug)
        return points

    def _locate_points(self, pixels: np.ndarray, frames: Frames) -> tuple[np.ndarray, np.ndarray]:
        *earlier, last = self.looks
        for stage in earlier:
            coarse = self._run_stage(stage, self._extract_crops(stage, pixels, frames))
            frames = align(self.shape, frames.to_image(coarse[..., :2]))
        points, errors = self._run_last_stage(pixels, frames)
        if self.realign:
            aligned = align(self.shape, points)
            shifts = np.abs((aligned.centres - frames.centres) / frames.scales) / (max(last.size) / 2)
            if (rows := np.abs(aligned.scales / frames.scales - 1) + shifts > MAX_MISALIGNMENT).any():
                points[rows], errors[rows] = self._run_last_stage(pixels, aligned.select(rows))
        return points, errors

    def _run_last_stage(self, pixels: np.ndarray, frames: Frames) -> tuple[np.ndarray, np.ndarray]:
        last = self.looks[-1]
        crops, predict = self._extract_crops(last, pixels, frames), partial(self._run_stage, last)
        if self.mirror is None:
            outputs = predict(crops)[None]
        else:
            outputs = predict_with_flip(predict, crops, lambda flipped: flipped[:, self.mirror] * (-1, 1, 1))
        points, errors = outputs[..., :2].mean(axis=0), outputs[..., 2].mean(axis=0)
        weights = (np.nan, np.nan) if self.uncertainty_weights is None else self.uncertainty_weights
        errors = weights[0] * errors + weights[1] * np.abs(as_complex(outputs[0] - outputs[-1]))
        return frames.to_image(points), errors * np.abs(frames.scales)[:, None]

    def _extract_crops(self, stage: Stage, pixels: np.ndarray, frames: Frames) -> np.ndarray:
        crops = stage.crops(pixels, frames)
        if self.normalize_exposure:
            crops += MID_GREY
            apply_gains(crops, estimate_gains(crops))
            crops -= MID_GREY
        return crops

    def _run_stage(self, stage: Stage, crops: np.ndarray) -> np.ndarray:
        """Return (n, K, 3) in crop pixels: each point's x and y from the centre, and its error or NaN."""
        outputs, count = stage.predict_all(crops), len(self.shape)
        points, log_errors = outputs[:, : -stage.auxiliary_count or None], outputs[:, -count:]
        results = np.full((len(crops), count, 3), np.nan)
        results[..., :2] = (points.reshape(len(crops), count, 2) - 0.5) * stage.size[::-1]
        if stage.auxiliary_count == count:
            results[..., 2] = np.exp(np.minimum(log_errors, 0)) * max(stage.size)
        return results

    def save(self, path: FilePath, *, half: bool = False) -> None:
        """Save the predictor to an .npz file.

        Args:
            path: The output file.
            half: Whether to round the weights to float16.
        """
        stages, arrays = Stage.pack(self.looks, half)
        settings: dict[str, Any] = {"looks": stages, "part_names": self.part_names, "mirror": self.mirror}
        settings |= {name: getattr(self, name) for name in ("box_margin", "normalize_exposure", "realign")}
        optional = {"margins": self.margins, "uncertainty_weights": self.uncertainty_weights}
        arrays |= {name: array for name, array in optional.items() if array is not None}
        write_archive(path, "predictor", settings, arrays | {"shape": self.shape})

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Load a predictor that `save` wrote.

        Args:
            path: The .npz file.

        Raises:
            ValueError: If the file is corrupt or holds another kind of model.
        """
        settings, arrays = read_archive(path, "predictor")
        with wrap_load_errors(path):
            stages = Stage.unpack(settings["looks"], arrays, [SoftArgmax])
            names, mirror = settings["part_names"], settings["mirror"]
            box_margin = settings.get("box_margin", BOX_MARGIN)  # Format 1 has none.
            normalize = settings.get("normalize_exposure", False)  # Formats 1 and 2 were trained without.
            margins, weights = arrays.get("margins"), arrays.get("uncertainty_weights")
            shape, realign = arrays["shape"], settings.get("realign", False)
            return cls(stages, shape, names, mirror, margins, box_margin, normalize, weights, realign)

    @classmethod
    def pretrained(cls) -> Self:
        """Load the pretrained model of a face's 68 points, in 300-W's order.

        Its training data is for non-commercial research.

        Example:
            >>> len(Predictor.pretrained().part_names)
            68
        """
        return cls.load(WEIGHTS_DIRECTORY / "face68.npz")

    def __repr__(self) -> str:
        sizes = " then ".join(f"{width}×{height}" for height, width in (stage.size for stage in self.looks))
        return f"<Predictor: {len(self.shape)} points, from crops of {sizes} pixels>"
