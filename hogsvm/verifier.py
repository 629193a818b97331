"""The verifier: a cascade of small networks that rescore and refine the templates' proposals.

Each network has five outputs for a crop: the logit that it contains the object, then the left and right
endpoints of the object's horizontal midline, as fractions of the crop. The endpoints give the object's
position, size and roll, so the next stage, which is larger and sees fewer candidates, gets an aligned crop.
The design follows Li, Lin, Shen, Brandt and Hua, "A Convolutional Neural Network Cascade for Face Detection"
(2015).
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from hogsvm.boxes import nms
from minicnn.checks import as_bounded_float
from minicnn.engine.acceleration import infer_output_shape
from minicnn.flipping import predict_with_flip
from minicnn.frames import Frames, as_complex
from minicnn.serialization.archive import Arrays, Settings
from minicnn.stage import Stage

MARGIN = 1.25  # The crop's side divided by the box's.
MIN_CONTRAST = 0.02  # A standard deviation below this is treated as noise, and is not amplified.
BATCH_SIZE = 256
DUPLICATE_IOU = 0.55  # Non-maximum suppression before each stage: closer boxes give nearly the same crop.
MAX_ZOOM = 2.0  # A stage changes a box's size by at most this factor.


class Candidates(NamedTuple):
    """Candidate detections between the stages of a `Verifier`.

    Attributes:
        frames: The square boxes, as the frames of 1×1 crops.
        scores: Scores (n,).
    """

    frames: Frames
    scores: np.ndarray

    def select(self, rows: np.ndarray) -> Candidates:
        """Return the candidates at `rows`, which are indices or a boolean mask."""
        return Candidates(self.frames.select(rows), self.scores[rows])

    def best_above(self, floor: float) -> Candidates:
        """Return the candidates that score above the threshold `floor`, after non-maximum suppression."""
        above = self.select(np.flatnonzero(self.scores > floor))
        return above.select(nms(above.frames.boxes(1), above.scores, DUPLICATE_IOU))


class Verifier:
    """A cascade of networks that rescores square boxes and refines their position, size and roll.

    Args:
        looks: The stages, in order. Each takes square crops and has 5 outputs.
        floors: For each stage, the threshold that a candidate's previous score must exceed to reach it.
        zero: The last stage's logit that is reported as a score of 0.
        unit: The difference of logits that is reported as 1: score = (logit - zero) / unit.

    Raises:
        ValueError: If `looks` and `floors` differ in length or are empty, or a stage has the wrong shape.
    """

    def __init__(self, looks: Sequence[Stage], floors: Sequence[float], zero: float = 0, unit: float = 1):
        self.looks = list(looks)
        self.floors = [as_bounded_float("floors", threshold, -1e6, 1e6) for threshold in floors]
        self.zero, self.unit = as_bounded_float("zero", zero, -1e6, 1e6), as_bounded_float("unit", unit, 1e-6)
        if not self.looks or len(self.floors) != len(self.looks):
            raise ValueError(
                f"looks has {len(self.looks)} stages and floors has {len(self.floors)} thresholds; "
                "expected at least one stage, and one threshold for each."
            )
        for stage in self.looks:
            outputs = infer_output_shape(stage.net, (1, *stage.size, 1))
            if stage.size[0] != stage.size[1] or outputs not in [(1, 5), None]:
                raise ValueError(
                    f"A stage has crop size {stage.size} and output shape {outputs}; "
                    "expected square crops and 5 outputs."
                )

    def verify(self, pixels: np.ndarray, boxes: np.ndarray, scores: np.ndarray) -> Candidates:
        """Run the cascade on proposals.

        Args:
            pixels: A grey image (H, W), from `load_pixels`.
            boxes: Square proposals (n, 4).
            scores: Their template scores (n,).

        Returns:
            The candidates that pass every stage threshold, refined, with their final scores.
        """
        candidates = Candidates(Frames.of_boxes(boxes, 1), scores)
        for stage_number, (stage, stage_threshold) in enumerate(zip(self.looks, self.floors, strict=True), 1):
            frames = candidates.best_above(stage_threshold).frames
            candidates = examine(stage, pixels, frames, average_flip=stage_number == len(self.looks))
        return Candidates(candidates.frames, (candidates.scores - self.zero) / self.unit)

    def pack(self, half: bool) -> tuple[Settings, Arrays]:
        """Serialize to settings and arrays for an archive. `half` rounds the weights to float16."""
        stages, arrays = Stage.pack(self.looks, half)
        return {"looks": stages, "floors": self.floors, "zero": self.zero, "unit": self.unit}, arrays

    @classmethod
    def unpack(cls, settings: Settings, arrays: Arrays) -> Self:
        """Deserialize the `settings` and `arrays` that `pack` returned."""
        stages = Stage.unpack(settings["looks"], arrays, [])
        return cls(stages, settings["floors"], settings["zero"], settings["unit"])

    def __repr__(self) -> str:
        return f"<Verifier: crops of {' then '.join(str(stage.size[0]) for stage in self.looks)} pixels>"


def examine(stage: Stage, pixels: np.ndarray, frames: Frames, average_flip: bool = False) -> Candidates:
    """Score and refine candidates with one stage.

    Args:
        stage: The network and its crop size.
        pixels: A grey image (H, W), from `load_pixels`.
        frames: The candidates' square boxes, as the frames of 1×1 crops.
        average_flip: Whether to average the outputs with those for the horizontally flipped crops.

    Returns:
        The refined frames, with the network's logits as scores.
    """
    views, outputs = frames.scaled(MARGIN), np.empty((len(frames.scales), 5), np.float32)
    for start in range(0, len(outputs), BATCH_SIZE):
        rows = np.arange(start, min(start + BATCH_SIZE, len(outputs)))
        crops = standardize_crops(stage.crops(pixels, views.select(rows).scaled(1 / stage.size[0])))
        outputs[rows] = (
            predict_with_flip(stage.predict, crops, _unflip_outputs).mean(axis=0)
            if average_flip
            else stage.predict(crops)
        )
    left, right = as_complex(outputs[:, 1:].reshape(-1, 2, 2) - 0.5).T
    zoom = np.clip(abs(right - left), 1 / (MAX_ZOOM * MARGIN), MAX_ZOOM / MARGIN)
    scales = views.scales * zoom * np.exp(1j * np.angle(right - left))
    return Candidates(Frames(views.centres + views.scales * (left + right) / 2, scales), outputs[:, 0])


def standardize_crops(crops: np.ndarray) -> np.ndarray:
    """Give each crop mean 0 and a standard deviation near 1, in place, for invariance to lighting."""
    values = crops.reshape(len(crops), -1)
    values -= values.mean(axis=1, keepdims=True)
    values /= np.sqrt(np.einsum("ij,ij->i", values, values)[:, None] / values.shape[1] + MIN_CONTRAST**2)
    return crops


def _unflip_outputs(outputs: np.ndarray) -> np.ndarray:
    """A horizontal flip swaps the two endpoints, and maps x to 1 - x."""
    logits, x0, y0, x1, y1 = outputs.T
    return np.column_stack([logits, 1 - x1, y1, 1 - x0, y0])
