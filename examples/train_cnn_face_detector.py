"""The recipe of `CNNDetector.pretrained()`: a single-shot face detector, trained on WIDER FACE.

Method: every twentieth training image is held out. The network learns from mosaics of the others, in rounds:
each further round mines the errors of the one before, and cuts most of its tiles around them. The score 0
is put where the held-out F1 measure peaks. The validation set is used only by the report.
Result: average precision on CMU+MIT and on WIDER, by subset, size, pose, occlusion and blur.

    python examples/train_cnn_face_detector.py --data data            train, or resume; then report
    python examples/train_cnn_face_detector.py --data data --score    only report

The decoded images go to a temporary file, so TMPDIR needs about 1.6 GB for each thousand of them.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import hogsvm
from hogsvm.cnn.detector import WEIGHTS
from hogsvm.cnn.sampling import Sampling
from hogsvm.cnn.training import DetectorRecipe, train_network
from hogsvm.datasets import face_free_scenes, load_cmu_mit
from hogsvm.evaluation import PrecisionRecallCurve
from hogsvm.faces.anonymization import DEFAULT_THRESHOLD as ANONYMIZATION_THRESHOLD
from hogsvm.training.calibration import CNN_SCORE_NOISE, find_best_threshold
from hogsvm.wider import SUBSETS, WiderImage, evaluate_wider, load_subset_masks, load_wider
from minicnn.annotations import LabelledImage
from minicnn.progress import create_progress_bar

WIDTHS = (24, 48, 80, 128)
MINED_SAMPLING = Sampling(
    grid_probabilities=(0.15, 0.4, 0.45),
    hard_probability=0.6,
    rotation_probability=0.17,
    background_probability=0.2,
    occlusion_probability=0.08,
)
ROUNDS = [
    DetectorRecipe(widths=WIDTHS, epochs=72),
    DetectorRecipe(widths=WIDTHS, epochs=96, lr=2.5e-3, sampling=MINED_SAMPLING),
]
HELD_OUT_INTERVAL = 20
MIN_HEIGHT = 10  # Of a held-out face that counts, as in WIDER's hard subset.
HEIGHT_RANGES = [(10, 20), (20, 40), (40, 100), (100, np.inf)]
ATTRIBUTE_LEVELS = {
    "pose": ("typical", "atypical"),
    "occlusion": ("none", "partial", "heavy"),
    "blur": ("none", "normal", "heavy"),
}

type Detections = list[tuple[np.ndarray, np.ndarray]]


def train_rounds(images: Sequence[LabelledImage], output_directory: Path) -> hogsvm.CNNDetector:
    """Train each round whose model is not yet in `output_directory`, and return the last model."""
    network = None
    for index, recipe in enumerate(ROUNDS):
        if not (path := output_directory / f"round{index + 1}.npz").exists():
            checkpoint = path.with_suffix(".checkpoint.npz")
            network = train_network(images, recipe, network, seed=index, checkpoint=checkpoint)
            hogsvm.CNNDetector(network).save(path)
        detector = hogsvm.CNNDetector.load(path)
        network = detector.network
    return detector


def detect_all(detector: hogsvm.CNNDetector, paths: Sequence[Path]) -> Detections:
    return [
        detector.detect(path, threshold=-1)
        for path in create_progress_bar(paths, "detecting", leave=False, disable=None)
    ]


def get_heights(image: WiderImage) -> np.ndarray:
    return image.boxes[:, 3] - image.boxes[:, 1]


def evaluate_held_out(detector: hogsvm.CNNDetector, images: Sequence[WiderImage]) -> PrecisionRecallCurve:
    masks = [(get_heights(image) >= MIN_HEIGHT) & (image.attributes["invalid"] == 0) for image in images]
    return evaluate_wider(detect_all(detector, [image.path for image in images]), images, masks)


def describe_curve(curve: PrecisionRecallCurve) -> str:
    parts = [f"AP {curve.average_precision:.1%}"]
    for threshold in (0, ANONYMIZATION_THRESHOLD):
        outcomes = curve.filter_by_score(threshold).is_true_positive
        recall = outcomes.sum() / curve.ground_truth_count
        parts.append(f"at {threshold}, precision {outcomes.mean():.1%}, recall {recall:.1%}")
    return "; ".join(parts)


def report_wider(detector: hogsvm.CNNDetector, data: Path) -> None:
    images = load_wider(data, "val")
    masks = {subset: load_subset_masks(data, images, subset) for subset in SUBSETS}
    detections = detect_all(detector, [image.path for image in images])
    for subset in SUBSETS:
        curve = evaluate_wider(detections, images, masks[subset])
        print(f"WIDER {subset}: {describe_curve(curve)}")
    groups = {
        f"height {low} to {high}": [
            (low <= get_heights(image)) & (get_heights(image) < high) for image in images
        ]
        for low, high in HEIGHT_RANGES
    }
    for attribute, levels in ATTRIBUTE_LEVELS.items():
        for code, level in enumerate(levels):
            groups[f"{attribute} {level}"] = [image.attributes[attribute] == code for image in images]
    for name, members in groups.items():
        selection = list(map(np.logical_and, members, masks["hard"], strict=True))
        curve = evaluate_wider(detections, images, selection)
        print(f"  {name} ({curve.ground_truth_count} faces): {describe_curve(curve)}")


def report_other_sets(detector: hogsvm.CNNDetector, data: Path) -> None:
    paths, boxes = load_cmu_mit(data)
    curve = hogsvm.precision_recall(detect_all(detector, paths), boxes)
    print(f"CMU+MIT: {describe_curve(curve)}")
    counts = [len(detector.detect(path)[0]) for path in face_free_scenes(data)]
    print(f"{len(counts)} images without faces: {np.mean(counts):.3f} false positives per image at score 0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("data"), help="the directory of the data sets")
    parser.add_argument("--out", type=Path, default=Path("runs/cnn_faces"), help="the checkpoint directory")
    parser.add_argument("--weights", type=Path, default=WEIGHTS, help="the model's file")
    parser.add_argument("--score", action="store_true", help="only report on the model's file")
    options = parser.parse_args()

    images = load_wider(options.data, "train")
    held_out = images[::HELD_OUT_INTERVAL]
    if not options.score:
        train = [image.to_labelled_image() for index, image in enumerate(images) if index % HELD_OUT_INTERVAL]
        detector = train_rounds(train, options.out)
        detector.shift_scores(find_best_threshold(evaluate_held_out(detector, held_out), CNN_SCORE_NOISE))
        detector.save(options.weights, half=True)
    detector = hogsvm.CNNDetector.load(options.weights)
    curve = evaluate_held_out(detector, held_out)
    print(f"Held-out training images: {describe_curve(curve)}")
    report_wider(detector, options.data)
    report_other_sets(detector, options.data)


if __name__ == "__main__":
    try:
        main()
    except (OSError, ImportError) as error:
        sys.exit(str(error))
