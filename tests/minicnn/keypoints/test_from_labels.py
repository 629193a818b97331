import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from minicnn.frames import Frames, as_points
from minicnn.images import load_pixels
from minicnn.keypoints import (
    Annotations,
    KeypointDataset,
    Predictor,
    Samples,
    evaluate_predictor,
    from_labels,
    mean_error,
    predictor_from_labels,
    read_imglab,
    train_predictor,
)
from minicnn.keypoints.box_prior import apply_box_prior, fit_box_margins
from minicnn.keypoints.predictor import align
from minicnn.keypoints.training import COARSE_RECIPE, FINE_RECIPE
from minicnn.training.step import run_training_step

STEPS = 150


@pytest.fixture(scope="module")
def labels(train_xml):
    return read_imglab(train_xml)


@pytest.fixture(scope="module")
def predictor(labels):
    """Every fifth image lacks its crosses."""
    images = [
        replace(image, points=image.points * [[np.nan if i % 5 == 0 else 1], [1]])
        for i, image in enumerate(labels.images)
    ]
    return predictor_from_labels(Annotations(images, labels.part_names), validation=0, steps=STEPS)[0]


def tighten_boxes(labels):
    def boxes(points):
        return np.hstack([points.min(axis=1) - 8, points.max(axis=1) + 9])

    return Annotations([replace(x, boxes=boxes(x.points)) for x in labels.images], labels.part_names)


@pytest.mark.slow
def test_with_missing_points_it_clearly_beats_the_mean_shape(predictor, test_xml):
    report = evaluate_predictor(predictor, test_xml)
    assert predictor.part_names == ("cross", "ring")
    assert report.boxes == 16
    assert report.error < 0.5 * report.baseline_error


@pytest.mark.slow
def test_each_row_belongs_to_its_box_and_no_boxes_give_no_points(predictor, labels):
    image = labels.images[1]
    many = predictor.predict(image.path, np.tile(image.boxes, (20, 1)))
    for row, box in enumerate(image.boxes):
        np.testing.assert_allclose(many[row::2] - predictor.predict(image.path, [box]), 0, atol=0.01)
    assert predictor.predict(image.path, np.empty((0, 4))).shape == (0, 2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("box", [[0, 0, np.nan, 5], [5, 5, 5, 9], [9, 9, 1, 1], [0, 0, np.inf, 5], [1, 2, 3]])
def test_an_invalid_box_is_rejected(predictor, box):
    with pytest.raises(ValueError, match=r"[Bb]ox"):
        predictor.predict(np.zeros((20, 20)), [box])


@pytest.mark.slow
@pytest.mark.parametrize("box", [[-1e6, -1e6, 1e6, 1e6], [500, 500, 520, 520], [3, 3, 3.01, 3.01]])
def test_a_box_far_from_the_images_size_gives_finite_points(predictor, box):
    assert np.isfinite(predictor.predict(np.eye(20), [box])).all()


@pytest.mark.slow
def test_a_saved_predictor_gives_the_same_points(predictor, labels, tmp_path):
    predictor.save(tmp_path / "points.npz")
    loaded, samples = Predictor.load(tmp_path / "points.npz"), labels.samples()[:4]
    np.testing.assert_array_equal(loaded.predict_samples(samples), predictor.predict_samples(samples))


@pytest.mark.slow
def test_the_box_prior_reduces_the_error_for_tight_boxes_and_ignores_loose_ones(
    predictor, labels, test_xml, tmp_path
):
    assert predictor.margins is None
    margins, test = (
        fit_box_margins(tighten_boxes(labels).samples()),
        tighten_boxes(read_imglab(test_xml)).samples(),
    )
    Predictor(predictor.looks, predictor.shape, margins=margins).save(tmp_path / "snug.npz")
    tight_predictor = Predictor.load(tmp_path / "snug.npz")
    np.testing.assert_allclose(tight_predictor.margins, margins)

    points = test.points + np.random.default_rng(0).uniform(-1, 1, test.points.shape)
    with_prior = apply_box_prior(points, test.boxes, margins)
    assert mean_error(with_prior, test.points) < 0.5 * mean_error(points, test.points)
    assert mean_error(apply_box_prior(points, test.boxes + 5, margins), points) < 0.2
    np.testing.assert_allclose(
        tight_predictor.predict_samples(test, snug=True),
        apply_box_prior(predictor.predict_samples(test), test.boxes, margins),
        atol=1e-3,
    )


@pytest.mark.slow
def test_the_default_and_the_report_do_not_rely_on_tight_boxes(predictor, labels):
    tight_labels, with_margins = tighten_boxes(labels), copy.copy(predictor)
    with_margins.margins = fit_box_margins(tight_labels.samples())
    path, boxes = tight_labels.images[0].path, tight_labels.images[0].boxes
    np.testing.assert_array_equal(with_margins.predict(path, boxes), predictor.predict(path, boxes))
    assert evaluate_predictor(with_margins, tight_labels) == evaluate_predictor(predictor, tight_labels)


@pytest.mark.slow
def test_a_model_of_10_bit_images_is_accurate_on_them_and_on_8_bit_ones(labels, test_xml, tmp_path):
    def convert_to_10_bits(labels):
        images = [replace(x, path=tmp_path / f"{x.path.parent.name} {x.path.name}") for x in labels.images]
        for source, target in zip(labels.images, images, strict=True):
            Image.fromarray(load_pixels(source.path).astype(np.uint16) << 2).save(target.path)
        return replace(labels, images=images)

    predictor_from_labels(convert_to_10_bits(labels), validation=0, steps=STEPS, out=tmp_path / "points.npz")
    for test_labels in (convert_to_10_bits(read_imglab(test_xml)), test_xml):
        report = evaluate_predictor(Predictor.load(tmp_path / "points.npz"), test_labels)
        assert report.error < 0.5 * report.baseline_error


@pytest.mark.slow
def test_training_and_prediction_see_the_same_crops_of_a_dark_image(predictor, labels, monkeypatch):
    image, boxes = load_pixels(labels.images[1].path).astype(np.uint16) << 2, labels.images[1].boxes
    stage, inputs = predictor.looks[0], []
    predict = stage.predict_all
    monkeypatch.setattr(stage, "predict_all", lambda crops: inputs.append(crops) or predict(crops))
    predictor.predict(image, boxes)
    matrices = Frames.of_boxes(boxes, stage.size).scaled(predictor.box_margin).compute_matrices(stage.size)
    samples = Samples([image] * 2, boxes, labels.images[1].points, np.arange(2))
    dataset = KeypointDataset(samples, stage.size, matrices=matrices, normalize_exposure=True)
    np.testing.assert_allclose(dataset.batch()[0], inputs[0], atol=1 / 255)


def test_a_file_from_before_exposure_normalization_is_used_as_it_was_trained():
    assert not Predictor.load(
        Path(__file__).parents[2] / "formats/version_2/predictor.npz"
    ).normalize_exposure


@pytest.mark.slow
def test_training_detects_tight_boxes(labels):
    assert predictor_from_labels(tighten_boxes(labels), validation=0, steps=1)[0].margins is not None


@pytest.mark.slow
def test_one_point_can_be_learned(labels, test_xml):
    def select_rings(labels):
        return Annotations([replace(x, points=x.points[:, 1:]) for x in labels.images], ("ring",))

    predictor, _ = predictor_from_labels(select_rings(labels), validation=0, steps=STEPS)
    report = evaluate_predictor(predictor, select_rings(read_imglab(test_xml)))
    assert report.error < 0.5 * report.baseline_error


@pytest.mark.parametrize("mirror", [True, [0, 0], [1, 0, 2]])
def test_a_mirror_order_that_does_not_fit_is_rejected(labels, mirror):
    with pytest.raises(ValueError, match=r"[Mm]irror"):
        predictor_from_labels(labels, mirror=mirror)


def test_labels_without_points_are_rejected(labels):
    images = [replace(image, points=image.points[:, :0]) for image in labels.images]
    with pytest.raises(ValueError, match="no points"):
        predictor_from_labels(Annotations(images, ()))


@pytest.mark.slow
def test_the_report_is_of_held_out_images_and_a_mirror_order_is_kept(labels):
    predictor, report = predictor_from_labels(labels, mirror=[0, 1], steps=1)
    assert predictor.mirror == [0, 1]
    assert "4 held-out images" in repr(report)
    assert 4 <= report.boxes <= 8
    assert 0 < report.baseline_relative_error < 0.2


def test_the_faces_mirror_table_is_not_applied_to_names_that_sort_as_text(labels):
    images = [replace(image, points=image.points.repeat(34, axis=1)) for image in labels.images]
    with pytest.raises(ValueError, match="give a mirror order"):
        predictor_from_labels(Annotations(images, tuple(sorted(f"p{i}" for i in range(68)))), mirror=True)


@pytest.mark.slow
@pytest.mark.parametrize("placeholder", [-1, 2**31 - 1])
def test_a_placeholder_counts_as_a_missing_point(labels, placeholder):
    def shape(value):
        first = replace(labels.images[0], points=np.where([[True], [False]], value, labels.images[0].points))
        changed = Annotations([first, *labels.images[1:]], labels.part_names)
        return predictor_from_labels(changed, validation=0, steps=1)[0].shape

    with pytest.warns(UserWarning, match="1 point"):
        np.testing.assert_array_equal(shape(placeholder), shape(np.nan))


def test_a_corrupt_image_is_reported_before_any_training(labels, tmp_path, monkeypatch):
    (truncated := tmp_path / "cut.png").write_bytes(labels.images[0].path.read_bytes()[:500])
    images = [replace(labels.images[0], path=truncated), labels.images[1]]
    monkeypatch.setattr(from_labels, "train_predictor", None)
    monkeypatch.setattr(from_labels, "split_holdout", lambda images, *_: (images[1:], images[:1]))
    with pytest.raises(OSError, match=r"cut\.png"):
        predictor_from_labels(Annotations(images, labels.part_names))


@pytest.mark.slow
def test_an_interrupted_run_resumes_to_the_same_model_and_removes_its_checkpoints(
    labels, tmp_path, monkeypatch
):
    def train():
        return predictor_from_labels(labels, validation=0, steps=8, checkpoints=tmp_path / "run")[0]

    def interrupt_tenth_step(*arguments):
        steps.append(run_training_step(*arguments))
        if len(steps) == 10:
            raise KeyboardInterrupt
        return steps[-1]

    monkeypatch.setattr(from_labels, "LONG_RUN", 1)
    uninterrupted, steps = train(), []
    monkeypatch.setattr("minicnn.training.run.run_training_step", interrupt_tenth_step)
    with pytest.raises(KeyboardInterrupt):
        train()
    resumed, samples = train(), labels.samples()[:2]
    np.testing.assert_array_equal(resumed.predict_samples(samples), uninterrupted.predict_samples(samples))
    assert len(steps) == 10 + 4
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_failed_save_loses_no_training(labels, tmp_path, monkeypatch):
    def train(out):
        return predictor_from_labels(labels, steps=4, checkpoints=tmp_path / "run", out=out)

    monkeypatch.setattr(from_labels, "LONG_RUN", 1)
    with pytest.raises(ValueError, match="it is a directory"):
        train(tmp_path)
    monkeypatch.setattr("minicnn.training.run.run_training_step", None)
    assert train(tmp_path / "points.npz")[1].boxes > 0
    assert [file.name for file in tmp_path.iterdir()] == ["points.npz"]


ANIMAL, PEN = np.array([-56, 56, -25j, 25j]), np.array([-98, 98 + 0j])


@pytest.mark.slow
@pytest.mark.parametrize(
    "shapes, mirror",
    [
        ([ANIMAL], [0, 1, 2, 3]),
        ([ANIMAL, -ANIMAL.conj()], False),
        ([PEN, PEN, PEN, 1j * PEN, 1j * PEN], False),
        ([PEN], [0, 1]),
        ([PEN, -PEN, 1j * PEN, -1j * PEN], False),
    ],
    ids=["mirrored animal", "animals both ways", "lying and upright pens", "mirrored pen", "pens every way"],
)
def test_the_last_stage_crop_contains_the_entire_object(shapes, mirror, tmp_path):
    points = 150 + as_points(np.array(shapes * 4))
    boxes = np.hstack([points.min(axis=1), points.max(axis=1)]) + np.array([-2, -10, 2, 10])
    samples = Samples([np.zeros((300, 300))] * len(points), boxes, points, np.arange(len(points)))
    coarse, fine = (replace(recipe, steps=1) for recipe in (COARSE_RECIPE, FINE_RECIPE))
    train_predictor(samples, mirror=mirror, rough=coarse, fine=fine, progress=False).save(tmp_path / "p.npz")
    predictor = Predictor.load(tmp_path / "p.npz")
    size = predictor.looks[-1].size
    box_frames = Frames.of_boxes(boxes, size).scaled(predictor.box_margin)
    frames = align(predictor.shape, points) if len(predictor.looks) > 1 else box_frames
    assert (2 * np.abs(frames.to_crop(points)) < size[::-1]).all()
