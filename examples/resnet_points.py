"""Question: does ResNet-18 find a face's 68 points better from scratch, or from ImageNet's weights?

Method: the boxes of 300-W's course split, cropped to 224x224 and grey. Two thirds of the training images
train, with report B's augmentation, and a third validate. A run's name is its initialization and batch size.
Run "best" is our own recipe, `train_predictor`, from scratch on the whole training set.
Result: each run's mean absolute error on the test set, in pixels of the original images, overall and by part
of the face, and whether each claim holds. The figures and a Kaggle submission for each run go to --out.
--report writes the submission of each run whose finished model is in --out.
Caveat: one seed. The reports trained on dlib's 6,666 faces and were scored on 1,008. On a smaller copy of
300-W, our error is near theirs in kind, but is not a Kaggle score.

    python examples/resnet_points.py --data data                             every run
    python examples/resnet_points.py --data data imagenet32                  one run
    python examples/resnet_points.py --data data imagenet32 --photos *.jpg   and its points on your images

An interrupted run resumes, and one whose JSON file is in --results is not repeated.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common.keypoint_runner import (
    B_AUGMENT,
    Claims,
    ExperimentRunner,
    Finding,
    Record,
    build_parser,
    check_exceeds,
    describe_recipes,
    format_table,
    run_script,
)
from common.preflight import check_300w_images
from common.reporting import format_mean_std

import hogsvm
import minicnn as nn
from minicnn.frames import Frames
from minicnn.imagenet import imagenet_resnet18
from minicnn.images import MID_GREY, load_pixels
from minicnn.keypoints import (
    FACE_PARTS,
    KeypointDataset,
    Predictor,
    decode_points,
    head_turn,
    kaggle_error,
    load_300w,
    mean_shape_baseline,
    sample_errors,
    write_kaggle_csv,
)
from minicnn.keypoints.training import COARSE_RECIPE, FINE_RECIPE
from minicnn.plots import plot_points
from minicnn.serialization.archive import read_archive
from minicnn.training.checkpoints import unpack_history
from minicnn.warping import compute_box_matrices, to_image, warp


class Run(NamedTuple):
    imagenet: bool
    batch_size: int
    epochs: int
    reported: str = ""
    rate: float = 1e-3


RUNS = {
    "scratch32": Run(False, 32, 30, "A: 11.19"),
    "scratch16": Run(False, 16, 30, "B: one of the two best"),
    "imagenet32": Run(True, 32, 40, "B: 9.12, the best; A: stalls"),
    "imagenet16": Run(True, 16, 15),
    "imagenet24": Run(True, 24, 15),
}
BEST_COARSE = replace(COARSE_RECIPE, size=64, steps=3_000, batch_size=32)
BEST_FINE = replace(FINE_RECIPE, size=96, width=64, steps=10_000, batch_size=32, weight_decay=0.1)
REPORTED_SIZES = 6_666, 1_008
MILESTONES = (15, 30)  # The epochs at which runs of unequal length are compared.
PARTS = FACE_PARTS[68]
# The networks are trained on dlib's boxes. Our detector's boxes are larger, and slightly higher.
DLIB_SCALE, DLIB_SHIFT = 1 / 1.13, 0.01


class Experiment:
    def __init__(self, runner: ExperimentRunner) -> None:
        self.runner, self.size = runner, 32 if runner.quick else 224
        check_300w_images(runner.data_directory, "course_train", "course_test")
        faces, test = (
            load_300w(runner.data_directory, "course_train"),
            load_300w(runner.data_directory, "course_test"),
        )
        self.faces, self.test = (
            (faces[:: len(faces) // 24], test[:: len(test) // 8]) if runner.quick else (faces, test)
        )

    @cached_property
    def training_crops(self) -> tuple[KeypointDataset, KeypointDataset]:
        train, validation = self.faces.split(1 / 3)
        return KeypointDataset(train, self.size, B_AUGMENT), KeypointDataset(validation, self.size)

    @cached_property
    def test_crops(self) -> KeypointDataset:
        return KeypointDataset(self.test, self.size)

    def describe_run(self, name: str) -> Record:
        settings = RUNS[name]._asdict() if name in RUNS else describe_recipes(BEST_COARSE, BEST_FINE)
        return {"settings": settings, "faces": [len(self.faces), len(self.test)]}

    def run_experiment(self, name: str, seed: int) -> Record:
        if name == "best":
            predictor, record = self.runner.fit_predictor(name, self.faces, seed, BEST_COARSE, BEST_FINE)
            predicted = predictor.predict_samples(self.test)
        else:
            predicted, record = self.train(name, RUNS[name], seed)
        self.write_submission(name, predicted)
        errors = sample_errors(predicted, self.test.points) * self.test.shrink
        self.runner.draw_results(f"{name}_whole_photos", self.test, predicted, errors)
        return record | self.compute_metrics(predicted)

    def train(self, name: str, run: Run, seed: int) -> tuple[np.ndarray, Record]:
        (train, validation), test = self.training_crops, self.test_crops
        # In the recorded runs both networks get pixels from -0.5 to 0.5, without ImageNet's normalisation.
        network = imagenet_resnet18(1, 136, pixel_range=None) if run.imagenet else nn.models.resnet18(1, 136)

        def after_epoch(history: nn.History) -> None:  # Only recorded, never used for selection.
            if history.epochs in MILESTONES:
                predicted = test.to_image(predict_in_batches(network, test))
                history.record("error_at_milestones", self.compute_metrics(predicted)["error"])

        self.runner.draw_batch("training_crops", train)
        settings: Record = {"rate": run.rate, "epochs": run.epochs, "batch_size": run.batch_size}
        record = self.runner.fit(name, seed, network, train, validation, after_epoch=after_epoch, **settings)
        self.runner.draw_batch(f"{name}_test_crops", test, outputs := predict_in_batches(network, test))
        return test.to_image(outputs), {"error_at_milestones": []} | record

    def write_submission(self, name: str, predicted: np.ndarray) -> None:
        write_kaggle_csv(self.runner.output_directory / f"{name}_kaggle.csv", predicted)

    def write_saved_submissions(self) -> None:
        """Write the Kaggle submission of each run whose finished model is in --out."""
        for name in self.runner.list_finished_runs():
            if not self.is_trained(name, file := self.runner.get_model_path(name)):
                continue
            if name == "best":
                predicted = Predictor.load(file).predict_samples(self.test)
            else:
                predicted = self.test_crops.to_image(predict_in_batches(nn.load(file), self.test_crops))
            self.write_submission(name, predicted)

    def compute_metrics(self, predicted: np.ndarray) -> Record:
        truth, shrink = self.test.points, self.test.shrink
        record = {"error": kaggle_error(predicted, truth, shrink)}
        record |= {
            name: kaggle_error(predicted[:, part], truth[:, part], shrink) for name, part in PARTS.items()
        }
        # Relative to the box's width, so that a few large images do not dominate the comparison.
        relative = 100 * sample_errors(predicted, truth) / (self.test.boxes[:, 2] - self.test.boxes[:, 0])
        frontal, _, turned = np.array_split(relative[np.argsort(head_turn(truth))], 3)
        return record | {"frontal": frontal.mean(), "turned": turned.mean()}

    def draw_user_images(self, name: str, image_paths: Sequence[Path]) -> None:
        detector, file = hogsvm.Detector.pretrained(), self.runner.get_model_path(name)
        if not (self.runner.list_finished_runs([name]) and self.is_trained(name, file)):
            raise FileNotFoundError(
                f"{file} is missing or unfinished. To train {name}, leave out --report and --results."
            )
        predict_points = (
            Predictor.load(file).predict if name == "best" else partial(self.predict_points, nn.load(file))
        )
        for number, path in enumerate(image_paths, 1):
            pixels = load_pixels(path)
            boxes = convert_to_dlib_boxes(detector.detect(pixels)[0])
            with self.runner.open_figure(f"{name}_photo{number}", 1, inches=10) as (ax,):
                plot_points(path, predict_points(pixels, boxes), ax, title=f"{path.name}: {len(boxes)} found")

    def is_trained(self, name: str, file: Path) -> bool:
        """Return whether the model in --out finished training, which a record in --results does not imply."""
        if not file.exists() or name not in RUNS:
            return file.exists()
        history = unpack_history(*read_archive(file, "checkpoint"))
        return history.epochs == self.runner.read_values(name, "train_loss").size

    def predict_points(self, network: nn.Layer, pixels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        matrices = compute_box_matrices(boxes, self.size)
        outputs = network.predict(warp(pixels, matrices, self.size)[..., None] - MID_GREY)
        return to_image(decode_points(outputs, self.size), matrices)


def predict_in_batches(network: nn.Layer, crops: KeypointDataset) -> np.ndarray:
    batches = (crops.batch(slice(start, start + 32))[0] for start in range(0, len(crops), 32))
    return np.concatenate([network.predict(batch) for batch in batches])


def convert_to_dlib_boxes(boxes: np.ndarray) -> np.ndarray:
    shift = DLIB_SHIFT * (boxes[:, 2:3] - boxes[:, :1])
    return Frames.of_boxes(boxes, 1).scaled(DLIB_SCALE).boxes(1) + shift * (0, 1, 0, 1)


def write_report(runner: ExperimentRunner, experiment: Experiment) -> None:
    baseline = experiment.compute_metrics(mean_shape_baseline(experiment.faces, experiment.test))

    def read_metric(name: str, key: str = "error") -> np.ndarray:
        return np.array([baseline[key]]) if name == "mean shape" else runner.read_values(name, key)

    def check_stalls() -> Finding:
        (losses,), error = read_metric("imagenet32", "train_loss"), read_metric("imagenet32")
        loss_ratio, error_ratio = losses[1] / losses[-1], error / baseline["error"]
        percentage = format_mean_std(100 * error_ratio, 0)
        evidence = f"it falls {loss_ratio:.1f}-fold after that, to {percentage}% of the mean shape's error"
        return (loss_ratio < 2) & (error_ratio > 0.9), evidence

    def check_imagenet_leads(imagenet: str, scratch: str) -> Finding:
        curves = (read_metric(name, "validation_loss")[0, 10:] for name in (imagenet, scratch))
        leading = [imagenet_loss < scratch_loss for imagenet_loss, scratch_loss in zip(*curves, strict=False)]
        evidence = (
            f"its validation loss is lower in {sum(leading)} of the {len(leading)} epochs that both run"
        )
        return sum(leading) > len(leading) / 2, evidence

    def check_rank(name: str, max_rank: int) -> Finding:
        order = sorted(RUNS, key=lambda run: read_metric(run).mean())
        return name in order[:max_rank], f"the order is {', '.join(order)}"

    def check_outline_is_worst() -> Finding:
        inner = np.max([read_metric("imagenet32", part) for part in PARTS if part != "outline"], axis=0)
        return check_exceeds(read_metric("imagenet32", "outline"), inner)

    claims: Claims = {
        "A: turned faces are worse than frontal ones, in scratch32": lambda: check_exceeds(
            read_metric("scratch32", "turned"), read_metric("scratch32", "frontal"), "% of the box"
        ),
        "A: from ImageNet, the training loss stalls after epoch 2, at the mean face": check_stalls,
        "B: ImageNet leads after epoch 10, at batch 32": partial(
            check_imagenet_leads, "imagenet32", "scratch32"
        ),
        "B: ImageNet leads after epoch 10, at batch 16": partial(
            check_imagenet_leads, "imagenet16", "scratch16"
        ),
        "B: imagenet32 is the best run": partial(check_rank, "imagenet32", 1),
        "B: scratch16 is one of the two best": partial(check_rank, "scratch16", 2),
        "B: the outline is worse than any inner feature, in imagenet32": check_outline_is_worst,
        "Our recipe's error is at most half of B's, 4.56": lambda: (
            read_metric("best") <= 4.56,
            f"{format_mean_std(read_metric('best'))} px",
        ),
    }
    names, overall = ["mean shape", *runner.list_finished_runs()], []
    for name in names:
        run, milestone_errors = (
            RUNS.get(name),
            read_metric(name, "error_at_milestones")[0] if name in RUNS else [],
        )
        milestones = [
            format_mean_std(milestone_errors[index]) if index < len(milestone_errors) else ""
            for index in range(len(MILESTONES))
        ]
        minutes = "" if name == "mean shape" else format_mean_std(runner.read_training_seconds(name) / 60, 0)
        overall.append(
            [name, run.reported if run else "", format_mean_std(read_metric(name)), *milestones, minutes]
        )
    by_part = [[name, *(format_mean_std(read_metric(name, part)) for part in PARTS)] for name in names]
    sizes = f"{len(experiment.faces):,} training and {len(experiment.test):,} test faces"
    comparison = (
        "That is the reports' split by its size, scored locally, since the contest's answers are not public."
        if (len(experiment.faces), len(experiment.test)) == REPORTED_SIZES
        else "The reports had 6,666 and 1,008: on other faces, these are not Kaggle scores."
    )
    tables = [
        f"On {sizes}. {comparison}",
        format_table(
            ["run", "reported", "last epoch", *(f"epoch {epoch}" for epoch in MILESTONES), "minutes"], overall
        ),
        format_table(["run", *PARTS], by_part),
    ]
    runner.draw_curves(list(RUNS))
    runner.write_report("68 points: mean absolute error, in pixels of the original images", tables, claims)


def main() -> None:
    seeds = dict.fromkeys([*RUNS, "best"], 1)
    parser = build_parser(__doc__, "resnet_points", list(seeds))
    parser.add_argument(
        "--photos", type=Path, nargs="+", help="image files on which to draw the selected runs' points"
    )
    options = parser.parse_args()
    for path in options.photos or []:
        load_pixels(path)  # Reject a bad file before the training.
    runner = ExperimentRunner(options, seeds)
    experiment = Experiment(runner)
    if any(RUNS[name].imagenet for name, _ in runner.list_missing_runs() if name in RUNS):
        imagenet_resnet18()  # Likewise a missing package or a failed download.
    runner.run_missing(experiment.run_experiment, experiment.describe_run)
    write_report(runner, experiment)
    if options.report:
        experiment.write_saved_submissions()
    for name in (options.runs or runner.list_finished_runs() or seeds) if options.photos else []:
        experiment.draw_user_images(name, options.photos)


if __name__ == "__main__":
    run_script(main)
