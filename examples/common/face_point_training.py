"""Training the pretrained keypoint model: its two stages, its uncertainty, and the head pose."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from common.face_point_data import (
    FaceData,
    PosedFaces,
    compute_tight_boxes,
    concatenate_samples,
    sample_negative_boxes,
    scale_boxes,
    use_detected_boxes,
)
from common.face_point_network import POINT_COUNT, build_face_network, compute_face_loss
from hogsvm.datasets import more_face_free_scenes
from hogsvm.faces.head_pose import fit_pose_weights
from minicnn.frames import Frames, as_complex
from minicnn.keypoints import Augment, Predictor, Recipe, Samples, mirror_order, mirror_points
from minicnn.keypoints.framing import Framing, compute_aligned_shape, compute_mean_shape
from minicnn.keypoints.network import build_keypoint_network
from minicnn.keypoints.training import build_dataset, fit_stage
from minicnn.layers.randomness import use_seed
from minicnn.stage import Stage

AUGMENT = Augment(brightness=0.3, contrast=0.4, gamma=0.7, noise=0.04, cutout=0.5, stretch=0.12, mirror=True)
COARSE_RECIPE = Recipe(
    size=64,
    width=48,
    depth=1,
    steps=5_000,
    batch_size=32,
    lr=8e-3,
    augment=replace(AUGMENT, rotation=55, shift=0.11, scale=0.32, blur=1.3),
)
FINE_RECIPE = Recipe(
    size=128,
    width=64,
    depth=2,
    steps=16_500,
    batch_size=32,
    weight_decay=0.1,
    augment=replace(AUGMENT, rotation=14, shift=0.05, scale=0.12, blur=1.7),
)
# A short last phase adapts the fine stage to crops like those that it will see.
FINISHING_RECIPE = replace(
    FINE_RECIPE,
    steps=1_100,
    lr=1e-3,
    weight_decay=0.01,
    augment=Augment(
        rotation=8, shift=0.035, scale=0.08, stretch=0.05, gamma=0.4, cutout=0.25, blur=0.6, mirror=True
    ),
)
BOX_ZOOM = 1.17  # The middle of the range of box sizes, from slightly smaller than dlib's to a whole head.
# 300W-LP has many views of few faces, with less exact labels, so only some with a large yaw are used.
MIN_VIEW_YAW, VIEW_INTERVAL = 30, 5
NEGATIVE_COUNT = 250
MAX_POSE_YAW = 75


def train_face_predictor(faces: FaceData, data: Path, output_directory: Path, length: float) -> Predictor:
    """Train both stages for `length` times their recipes' steps. The uncertainty is not yet calibrated."""
    recipes = COARSE_RECIPE, FINE_RECIPE, FINISHING_RECIPE
    coarse, fine, finishing = (replace(each, steps=math.ceil(each.steps * length)) for each in recipes)
    views = faces.views[np.abs(faces.views.poses[:, 0]) > MIN_VIEW_YAW][::VIEW_INTERVAL]
    samples, order = concatenate_samples(faces.w300, faces.wflw, views), mirror_order(POINT_COUNT).tolist()
    box_shape = compute_mean_shape(faces.w300, Frames.of_boxes(faces.w300.boxes, 1), order)
    shape, size = compute_aligned_shape(faces.w300, box_shape, order, fine.size)
    negatives = sample_negative_boxes(more_face_free_scenes(data), NEGATIVE_COUNT, seed=0)
    second = train_fine_stage(
        concatenate_samples(samples, negatives), Framing(size, shape=shape), fine, finishing, output_directory
    )
    first = train_coarse_stage(samples, coarse, output_directory)
    return Predictor(
        [first, second],
        shape,
        mirror=order,
        normalize_exposure=True,
        uncertainty_weights=(1, 0),
        realign=True,
    )


def predict_with_uncertainty(predictor: Predictor, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
    points, errors = np.empty(samples.points.shape), np.empty(samples.points.shape[:2])
    for rows in samples.group_rows_by_image():
        image = samples.images[rows[0]]
        points[rows], errors[rows] = predictor.predict_with_uncertainty(image, samples.boxes[rows])
    return points, errors


def calibrate_uncertainty(predictor: Predictor, held_out: Samples) -> None:
    """Set the uncertainty's two weights, since the network has seen only the errors of its training faces.

    They are fitted to each face's mean error, by least squares of the relative residual.
    """
    features = []
    for weights in np.eye(2):
        predictor.uncertainty_weights = weights
        points, estimates = predict_with_uncertainty(predictor, held_out)
        features.append(estimates.mean(axis=1))
    design, errors = np.column_stack(features), np.abs(as_complex(points - held_out.points)).mean(axis=1)
    scales = design.sum(axis=1)
    predictor.uncertainty_weights = np.linalg.lstsq(design / scales[:, None], errors / scales)[0].clip(0)


def fit_head_pose(predictor: Predictor, views: PosedFaces) -> np.ndarray:
    """Fit the pose weights to the predictor's points, and to their mirror images."""
    views = views[np.abs(views.poses[:, 0]) < MAX_POSE_YAW][::2]
    points = predictor.predict_samples(views)
    return fit_pose_weights(
        np.concatenate([points, mirror_points(points, 1)]),
        np.concatenate([views.poses, views.poses * (-1, 1, -1)]),
    )


def train_coarse_stage(samples: Samples, recipe: Recipe, output_directory: Path) -> Stage:
    """A third of the faces have the detector's box, a third a tight one, and the rest their data set's."""
    detected, tight, original = (samples[start::3] for start in range(3))
    tight = replace(tight, boxes=compute_tight_boxes(tight.points))
    samples = scale_boxes(concatenate_samples(use_detected_boxes(detected)[0], tight, original), BOX_ZOOM)
    dataset = build_dataset(samples, Framing((recipe.size, recipe.size)), recipe.augment)
    with use_seed(0):
        network = build_keypoint_network(POINT_COUNT, recipe.width, recipe.depth)
    fit_stage(network, dataset, recipe, checkpoint=output_directory / "coarse.npz")
    return Stage(network, dataset.size)


def train_fine_stage(
    samples: Samples, framing: Framing, recipe: Recipe, finishing: Recipe, output_directory: Path
) -> Stage:
    with use_seed(0):
        network = build_face_network(recipe.width)
    dataset = build_dataset(samples, framing, recipe.augment)
    fit_stage(network, dataset, recipe, loss=compute_face_loss, checkpoint=output_directory / "fine.npz")
    dataset.augment = finishing.augment  # It is weaker, so the cached crops have margin enough.
    fit_stage(
        network, dataset, finishing, loss=compute_face_loss, checkpoint=output_directory / "finishing.npz"
    )
    return Stage(network, dataset.size, auxiliary_count=POINT_COUNT)
