"""The recipe of `Predictor.pretrained()`: a face's 68 points, with their uncertainty and the head's pose.

Method: two soft-argmax networks, coarse and fine (see minicnn/keypoints/predictor.py), learn from 300-W's
standard training set, WFLW and 300W-LP. Part of each is held out, to select settings and to calibrate the
uncertainty. The current shipped models supply the boxes, and reconcile the sets' labelling conventions.
Result: the errors on the test sets of 300-W and WFLW, and the pose error on held-out faces of 300W-LP.

    python examples/train_face_points.py --data data --out runs/face68
    python examples/train_face_points.py --data data --score
"""

import argparse
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from common.face_point_data import (
    WFLW_ATTRIBUTES,
    PosedFaces,
    compute_tight_boxes,
    concatenate_samples,
    load_300w_lp,
    load_challenging_faces,
    load_training_data,
    load_wflw_test,
    load_wflw_train,
    sample_negative_boxes,
    scale_boxes,
    use_detected_boxes,
)
from common.face_point_training import (
    calibrate_uncertainty,
    fit_head_pose,
    predict_with_uncertainty,
    train_face_predictor,
)
from common.preflight import check_300w_images, run_checks

from hogsvm.datasets import face_free_scenes, more_face_free_scenes
from hogsvm.faces import head_pose
from minicnn.images import check_images_exist
from minicnn.keypoints import FACE_PARTS, Predictor, Samples, eye_distances, load_300w, sample_errors
from minicnn.keypoints.predictor import WEIGHTS_DIRECTORY

YAW_RANGES = [(0, 30), (30, 60), (0, 60), (60, 90)]


def compute_errors(points: np.ndarray, faces: Samples) -> np.ndarray:
    """Each face's mean error, over its outer eye distance."""
    return sample_errors(points, faces.points) / eye_distances(faces.points)


def report_test_set(name: str, predictor: Predictor, faces: Samples) -> np.ndarray:
    """Report the error and the uncertainty from the detector's boxes, and return each face's error."""
    detected, is_found = use_detected_boxes(faces)
    points, uncertainty = predict_with_uncertainty(predictor, detected)
    errors, estimates = compute_errors(points, faces), uncertainty.mean(axis=1) / eye_distances(faces.points)
    ranks = np.argsort(np.argsort([errors, estimates]))
    print(
        f"{name}: {len(faces)} faces, of which the detector finds {is_found.sum()}; the rest keep their box"
    )
    print(f"  from the detector's boxes: {errors.mean():.2%}")
    print(
        f"  uncertainty: rank correlation {np.corrcoef(ranks)[0, 1]:.2f}, mean {estimates.mean():.2%}, "
        f"mean relative deviation {np.mean(np.abs(estimates / errors - 1)):.1%}"
    )
    print(f"  uncertainty over the box's side: {describe_uncertainty(uncertainty, detected)}")
    return errors


def describe_uncertainty(uncertainty: np.ndarray, samples: Samples) -> str:
    sides = np.sqrt((samples.boxes[:, 2:] - samples.boxes[:, :2]).prod(axis=1))
    low, median, high = np.percentile(uncertainty.mean(axis=1) / sides, [5, 50, 95])
    return f"median {median:.1%}, with 90% from {low:.1%} to {high:.1%}"


def report_300w(name: str, predictor: Predictor, faces: Samples) -> None:
    report_test_set(name, predictor, faces)
    variants = {
        "tight boxes": replace(faces, boxes=compute_tight_boxes(faces.points)),
        "dlib's boxes, 50% larger": scale_boxes(faces, 1.5),
        "dlib's boxes": faces,
    }
    for variant, samples in variants.items():
        points = predictor.predict_samples(samples)
        print(f"  from {variant}: {compute_errors(points, faces).mean():.2%}")
    for part, indices in FACE_PARTS[68].items():
        errors = sample_errors(points[:, indices], faces.points[:, indices]) / eye_distances(faces.points)
        print(f"    {part}: {errors.mean():.2%}")


def report_head_pose(predictor: Predictor, weights: np.ndarray, views: PosedFaces) -> None:
    points = predictor.predict_samples(use_detected_boxes(views)[0])
    errors = np.abs((head_pose.estimate_head_poses(points, weights) - views.poses + 180) % 360 - 180)
    print(f"Mean error of yaw, pitch and roll, on views of {len(set(views.groups))} held-out images")
    for low, high in YAW_RANGES:
        rows = (low <= np.abs(views.poses[:, 0])) & (np.abs(views.poses[:, 0]) <= high)
        print(f"  yaw of {low}° to {high}° ({rows.sum()} views): {errors[rows].mean(axis=0).round(1)}")


def check_inputs(data: Path, needs_test_sets: bool) -> None:
    checks = [partial(check_300w_images, data, "standard_train"), partial(more_face_free_scenes, data)]
    checks += [lambda: check_images_exist(load_wflw_train(data).images), partial(load_300w_lp, data)]
    if needs_test_sets:
        checks += [partial(check_300w_images, data, "standard_test"), partial(face_free_scenes, data)]
        checks += [
            partial(check_challenging_faces, data),
            lambda: check_images_exist(load_wflw_test(data).images),
        ]
    run_checks(*checks)


def check_challenging_faces(data: Path) -> None:
    if not (images := load_challenging_faces(data).images):
        raise FileNotFoundError(
            f"The copy of 300-W in {data} lacks the iBUG faces; expected dlib's download."
        )
    check_images_exist(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("data"), help="the data sets' directory")
    parser.add_argument("--out", type=Path, default=Path("runs/face68"), help="the checkpoint directory")
    parser.add_argument(
        "--weights", type=Path, default=WEIGHTS_DIRECTORY / "face68.npz", help="the model's file"
    )
    parser.add_argument("--length", type=float, default=1, help="a factor on the number of steps")
    parser.add_argument(
        "--validate", action="store_true", help="score on the held-out faces, and save nothing"
    )
    parser.add_argument("--score", action="store_true", help="only score the model's file")
    options = parser.parse_args()
    is_shipped = options.weights == parser.get_default("weights")
    pose_file = head_pose.WEIGHTS if is_shipped else options.weights.with_suffix(".pose.npz")

    check_inputs(options.data, needs_test_sets=not options.validate)
    train, held_out, conversion = load_training_data(options.data)
    validation = concatenate_samples(held_out.w300, held_out.wflw)
    if not options.score:
        checkpoints = options.out / f"length{options.length:g}"
        predictor = train_face_predictor(train, options.data, checkpoints, options.length)
        calibrate_uncertainty(predictor, validation)
        if options.validate:
            report_test_set("Held-out faces", predictor, validation)
            return
        predictor.save(options.weights, half=True)
        np.savez(pose_file, weights=fit_head_pose(predictor, train.views))

    predictor = Predictor.load(options.weights)
    report_300w("300-W common", predictor, load_300w(options.data, "standard_test"))
    report_300w("300-W challenging", predictor, load_challenging_faces(options.data))
    wflw = load_wflw_test(options.data)
    errors = report_test_set("WFLW", predictor, replace(wflw, points=conversion @ wflw.points))
    for name, rows in zip(WFLW_ATTRIBUTES, wflw.attributes.T, strict=True):
        print(f"  {name} ({rows.sum()}): {errors[rows].mean():.2%}")
    negatives = sample_negative_boxes(face_free_scenes(options.data), 500, seed=0)
    uncertainty = predict_with_uncertainty(predictor, negatives)[1]
    print(f"Boxes without a face, uncertainty over the side: {describe_uncertainty(uncertainty, negatives)}")
    report_head_pose(
        predictor, np.load(pose_file if pose_file.exists() else head_pose.WEIGHTS)["weights"], held_out.views
    )


if __name__ == "__main__":
    try:
        main()
    except (OSError, ImportError) as error:
        sys.exit(str(error))
