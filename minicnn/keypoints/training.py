"""Training a Predictor: one network for each stage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from minicnn.annotations.samples import Samples
from minicnn.augmentation import Augment
from minicnn.checks import as_integer
from minicnn.frames import Frames
from minicnn.images import check_images_exist
from minicnn.keypoints.dataset import KeypointDataset
from minicnn.keypoints.framing import (
    Framing,
    compute_aligned_shape,
    compute_mean_shape,
    frame_all_boxes,
    frame_typical_boxes,
)
from minicnn.keypoints.layouts import resolve_mirror_order
from minicnn.keypoints.network import build_keypoint_network
from minicnn.keypoints.predictor import Predictor
from minicnn.layers import Layer
from minicnn.layers.randomness import use_seed
from minicnn.losses import Loss, point_distance
from minicnn.optim.muon import Muon
from minicnn.optim.schedules import LinearDecay
from minicnn.serialization.archive import FilePath
from minicnn.stage import Stage
from minicnn.training.loop import fit

MIN_SPREAD = 0.3  # Points that span a smaller fraction of their box cannot determine its size and roll.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The architecture and training hyperparameters of one stage of a `Predictor`.

    Args:
        size: The crops have about size × size pixels, in the objects' aspect ratio.
        width: Number of channels of the network's feature maps.
        depth: Number of residual blocks that refine those maps.
        steps: Number of optimizer steps, rounded up to complete epochs.
        augment: The augmentation. `train_predictor` replaces its `mirror` and `seed`.
        batch_size: Maximum number of crops in a batch.
        lr: Peak learning rate of the Muon optimizer.
        weight_decay: Its decoupled weight decay.
    """

    size: int
    width: int
    depth: int
    steps: int
    augment: Augment
    batch_size: int = 16
    lr: float = 6e-3
    weight_decay: float = 0.05


_PHOTOMETRIC_AUGMENT = Augment(brightness=0.3, contrast=0.4, gamma=0.6, blur=1.2, noise=0.04, cutout=0.45)
COARSE_RECIPE = Recipe(
    size=48,
    width=32,
    depth=1,
    steps=1000,
    augment=replace(_PHOTOMETRIC_AUGMENT, rotation=25, shift=0.1, scale=0.2, stretch=0.1),
)
FINE_RECIPE = Recipe(
    size=64,
    width=48,
    depth=2,
    steps=2000,
    augment=replace(_PHOTOMETRIC_AUGMENT, rotation=12, shift=0.06, scale=0.12, stretch=0.1),
)


def train_predictor(
    samples: Samples,
    validation: Samples | None = None,
    *,
    mirror: bool | Sequence[int] = False,
    part_names: Sequence[str] | None = None,
    rough: Recipe = COARSE_RECIPE,
    fine: Recipe = FINE_RECIPE,
    seed: int = 0,
    checkpoints: FilePath | None = None,
    progress: bool = True,
) -> Predictor:
    """Train a keypoint predictor on samples, with explicit hyperparameters.

    If the points span too little of their boxes to align a crop, only the fine stage is trained.

    Args:
        samples: The training samples. NaN points are excluded from the loss.
        validation: Samples whose loss is shown beside the training loss. They do not affect the model.
        mirror: Whether to augment with flips: True for 58 or 68 face points, or else a mirror order.
        part_names: A name for each point.
        rough: The recipe of the coarse stage.
        fine: The recipe of the fine stage.
        seed: Seed of the initial weights, the shuffling and the augmentation.
        checkpoints: A directory for checkpoints, from which an interrupted run resumes.
        progress: Whether to show progress bars.

    Returns:
        The trained `Predictor`.

    Raises:
        FileNotFoundError: If an image file is missing.
        ValueError: If a point is unknown in every sample, or `mirror` does not fit the points.
    """
    check_images_exist([*samples.images, *(() if validation is None else validation.images)])
    order = resolve_mirror_order(samples.points.shape[1], mirror)
    box_shape = compute_mean_shape(samples, Frames.of_boxes(samples.boxes, 1), order)

    def train_named_stage(name: str, recipe: Recipe, framing: Framing) -> Stage:
        augment = replace(recipe.augment, mirror=order or False, seed=seed)
        held_out = None if validation is None else build_dataset(validation, framing, None)
        checkpoint = None if checkpoints is None else Path(checkpoints, f"{name}.npz")
        with use_seed(seed):
            network = build_keypoint_network(samples.points.shape[1], recipe.width, recipe.depth)
        dataset = build_dataset(samples, framing, augment)
        fit_stage(network, dataset, recipe, held_out, seed=seed, checkpoint=checkpoint, progress=progress)
        return Stage(network, framing.size)

    if np.ptp(box_shape, axis=0).max() < MIN_SPREAD:  # Alignment is impossible, so use one stage.
        box_framing = frame_all_boxes(samples, fine.size)
        shape = box_shape * math.sqrt(math.prod(box_framing.size)) / box_framing.box_margin
        stages = [train_named_stage("fine", fine, box_framing)]
        return Predictor(
            stages, shape, part_names, order, box_margin=box_framing.box_margin, normalize_exposure=True
        )
    shape, size = compute_aligned_shape(samples, box_shape, order, fine.size)
    first = train_named_stage("rough", rough, frame_typical_boxes(samples, rough.size))
    second = train_named_stage("fine", fine, Framing(size, shape=shape))
    return Predictor([first, second], shape, part_names, order, normalize_exposure=True)


def build_dataset(samples: Samples, framing: Framing, augment: Augment | None) -> KeypointDataset:
    matrices = framing.compute_frames(samples).compute_matrices(framing.size)
    return KeypointDataset(
        samples, framing.size, augment, matrices=matrices, detail=1.5, normalize_exposure=True
    )


def fit_stage(
    network: Layer,
    dataset: KeypointDataset,
    recipe: Recipe,
    held_out: KeypointDataset | None = None,
    *,
    loss: Loss = point_distance,
    seed: int = 0,
    checkpoint: Path | None = None,
    progress: bool = True,
) -> None:
    """Train a stage's network in place, with the recipe's optimizer and schedule."""
    epochs = math.ceil(as_integer("steps", recipe.steps) / math.ceil(len(dataset) / recipe.batch_size))
    fit(
        network,
        dataset,
        held_out,
        loss=loss,
        optimizer=Muon(network.parameters(), recipe.lr, weight_decay=recipe.weight_decay),
        epochs=epochs,
        batch_size=math.ceil(
            len(dataset) / math.ceil(len(dataset) / recipe.batch_size)
        ),  # No tiny last batch.
        schedule=LinearDecay(epochs, warmup=0.02 * epochs),
        seed=seed,
        checkpoint=checkpoint,
        progress=progress,
    )
