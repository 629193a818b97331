from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw

from hogsvm import CNNDetector, cnn_detector_from_labels, evaluate_detector
from hogsvm.cli.commands import main
from hogsvm.cnn import sampling
from hogsvm.cnn.image_store import store_images
from hogsvm.cnn.mining import mine_hard_examples
from minicnn.annotations import Annotations, LabelledImage
from tests.support.labelled_images import write_labels


@pytest.fixture
def disc(tmp_path):
    image = Image.new("L", (400, 300))
    ImageDraw.Draw(image).ellipse([250, 100, 309, 179], 255)
    image.save(tmp_path / "disc.png")
    return LabelledImage(tmp_path / "disc.png", [[250, 100, 310, 180]], [False])


def test_labels_follow_the_pixels(disc, monkeypatch):
    monkeypatch.setattr(sampling, "augment_photometry", lambda *_, **__: None)
    settings = sampling.Sampling(grid_probabilities=(1,), occlusion_probability=0, rotation_probability=1)
    dataset, checked_count = sampling.CropDataset(*store_images([disc], False), settings, 30, 0), 0
    for crop, labels in map(dataset.__getitem__, range(30)):
        if len(labels) and labels[0, :4].min() > 0 and labels[0, :4].max() < 256:
            rows, columns = np.nonzero(crop[..., 0] > 0)
            bounds = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
            np.testing.assert_allclose(labels[0, :4], bounds, atol=1.6)
            checked_count += 1
    assert checked_count > 10


def test_crops_depend_on_epoch_and_index_alone(disc):
    dataset = sampling.CropDataset(*store_images([disc], False), sampling.Sampling(), 4, 0)
    first = dataset.batch(np.arange(4))[0]
    np.testing.assert_array_equal(dataset[2][0], first[2])
    dataset.set_epoch(1)
    assert not np.array_equal(dataset[2][0], first[2])


def test_mining_finds_the_unlabelled_face_and_the_missed_object(tmp_path, colour_portrait, face):
    Image.fromarray(colour_portrait).save(tmp_path / "portrait.png")
    images, checksum = store_images([LabelledImage(tmp_path / "portrait.png", [[440, 20, 470, 50]])], False)
    examples = mine_hard_examples(CNNDetector.pretrained().network, 1, images, False)
    rng = np.random.default_rng(0)
    centres = np.array([examples.sample(rng, 0, 150).centre for _ in range(200)])
    for box, min_fraction in [(images[0].boxes[0], 0.4), (face.boxes[0], 0.25)]:
        assert (np.abs(centres - (box[:2] + box[2:]) / 2).max(axis=1) < 5).mean() > min_fraction
    assert examples.sample(rng, 200, 300) is None
    settings = sampling.Sampling(grid_probabilities=(0, 0, 1), hard_probability=1)
    crops, labels = sampling.CropDataset(images, checksum, settings, 2, 0, examples).batch(np.arange(2))
    assert crops.shape == (2, 256, 256, 3)
    assert (labels[..., 4] == 1).sum() >= 6


def test_checksum_covers_pixels_and_boxes(disc):
    checksums = {store_images([image], False)[1] for image in (disc, replace(disc, boxes=disc.boxes + 1))}
    Image.new("L", (400, 300), 9).save(disc.path)
    assert len(checksums | {store_images([disc], False)[1]}) == 3


@pytest.mark.slow
def test_detector_learns_from_labels(tmp_path):
    for name in ("train", "test"):
        (tmp_path / name).mkdir()
    detector, report = cnn_detector_from_labels(write_labels(tmp_path / "train", 24, seed=0), steps=150)
    curve = evaluate_detector(detector, write_labels(tmp_path / "test", 16, seed=1)).curve
    assert report.average_precision > 0.9
    assert curve.filter_by_score(0).average_precision > 0.85
    assert curve.filter_by_score(0).precision[-1] > 0.85


@pytest.mark.slow
def test_commands_train_evaluate_and_detect(tmp_path, capsys):
    labels, model = str(write_labels(tmp_path, 8, seed=0)), tmp_path / "model.npz"
    assert main(["train", labels, "-o", str(model), "--method", "cnn", "--steps", "3"]) == 0
    assert isinstance(CNNDetector.load(model), CNNDetector)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.npz"]
    assert main(["evaluate", str(model), labels]) == 0
    assert main(["detect", str(model), str(tmp_path)]) == 0
    assert capsys.readouterr().out.count('"objects"') == 8


def test_ten_bit_image_keeps_its_levels(tmp_path):
    Image.fromarray(np.arange(1024, dtype=np.uint16).reshape(32, 32)).save(tmp_path / "ramp.png")
    [stored], _ = store_images([LabelledImage(tmp_path / "ramp.png", [[2, 2, 20, 20]])], False)
    assert len(np.unique(stored.pixels)) > 100


def test_box_outside_its_image_is_skipped(disc):
    outside = LabelledImage(disc.path, [[500, 100, 560, 180]])
    with pytest.warns(UserWarning, match="Skipped 1 box"), pytest.raises(ValueError, match="no usable"):
        cnn_detector_from_labels(Annotations([outside], ()))
