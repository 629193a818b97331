import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import minicnn as nn
from minicnn.training import crop_cache

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 6, 8, 3), np.uint8)
LABELS = np.repeat([0, 1], [8, 4])


def write_images(directory, colours_by_path):
    for index, (name, colour) in enumerate(colours_by_path.items()):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L" if isinstance(colour, int) else "RGB", (9 + index, 7), colour).save(directory / name)
    return directory


def test_subdirectories_are_the_classes(tmp_path):
    colours = {"dog/a.PNG": 51, "cat/b.png": (255, 0, 0), "cat/young/c.bmp": (0, 255, 0), ".cache/d.png": 0}
    write_images(tmp_path, colours)
    (tmp_path / "cat/._b.png").write_bytes(b"metadata")
    (tmp_path / "__MACOSX").mkdir()
    (tmp_path / "README.txt").write_text("three images")
    data = nn.ImageDataset(tmp_path, (4, 5))
    x, y = data.batch()
    assert data.class_names == ["cat", "dog"]
    assert y.tolist() == [0, 0, 1]
    assert x.shape == (3, 4, 5, 3)
    assert_allclose(x.mean(axis=(1, 2)), [[1, 0, 0], [0, 1, 0], [0.2, 0.2, 0.2]], atol=1e-5)
    assert_allclose(data.preprocess([tmp_path / "dog/a.PNG"]), x[2:], atol=1e-5)


def test_a_validation_directory_without_a_class_needs_the_training_class_names(tmp_path):
    train = nn.ImageDataset(write_images(tmp_path / "train", {"cat/a.png": 0, "dog/b.png": 255}), 4)
    directory = write_images(tmp_path / "validation", {"dog/c.png": 255})
    assert nn.ImageDataset(directory, 4, class_names=train.class_names).labels.tolist() == [1]
    network = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    with pytest.raises(ValueError, match=r"class_names=train\.class_names"):
        nn.fit(network, train, nn.ImageDataset(directory, 4), loss=nn.cross_entropy)


@pytest.mark.parametrize("images", [IMAGES, IMAGES / 255, IMAGES.astype(np.uint16) * 257, list(IMAGES)])
def test_arrays_of_any_dtype_give_the_same_inputs(images):
    x, y = nn.ImageDataset((images, LABELS)).batch()
    assert x.dtype == np.float32
    assert_allclose(x, IMAGES / 255, atol=1e-5)
    assert_array_equal(y, LABELS)


def test_10_bit_data_in_uint16_keeps_its_precision():
    images = np.random.default_rng(0).integers(0, 1024, (2, 6, 8), np.uint16)
    x, _ = nn.ImageDataset((images, [0, 1])).batch()
    assert_allclose(x[..., 0] * 65535, images, atol=2.1)


def test_a_large_cache_in_a_temporary_file_gives_the_same_inputs(monkeypatch):
    monkeypatch.setattr(crop_cache, "MAX_BYTES_IN_MEMORY", 0)
    assert_allclose(nn.ImageDataset((IMAGES, LABELS)).batch()[0], IMAGES / 255, atol=1e-5)


def test_mirroring_flips_some_images():
    x, _ = nn.ImageDataset((IMAGES, LABELS), augment=nn.Augment(mirror=True)).batch()
    is_flipped = np.abs(x - IMAGES / 255).max(axis=(1, 2, 3), keepdims=True) > 0.01
    assert 0 < is_flipped.sum() < len(IMAGES)
    assert_allclose(x, np.where(is_flipped, IMAGES[:, :, ::-1], IMAGES) / 255, atol=1e-5)


def test_augmentation_depends_only_on_the_epoch_and_the_index():
    data = nn.ImageDataset((IMAGES, LABELS), augment=nn.Augment(rotation=20, brightness=0.2, noise=0.1))
    first_epoch, _ = data.batch()
    data.set_epoch(1)
    assert not np.allclose(data.batch()[0], first_epoch, atol=0.01)
    data.set_epoch(0)
    assert_array_equal(data.batch([5, 2])[0], first_epoch[[5, 2]])
    assert_array_equal(data[-1][0], first_epoch[-1])
    with pytest.raises(IndexError):
        data.batch([12])


def test_split_is_stratified_and_disjoint_and_does_not_augment_the_validation_set():
    levels = np.arange(12, dtype=np.uint8)
    data = nn.ImageDataset((np.tile(levels[:, None, None], (1, 4, 4)), LABELS), augment=nn.Augment(shift=0.3))
    train, validation = data.split(0.25)
    indices = [np.rint(255 * part.batch()[0][:, 0, 0, 0]).astype(int) for part in (train, validation)]
    assert validation.labels.tolist() == [0, 0, 1]
    assert sorted(np.concatenate(indices)) == list(range(12))
    assert_array_equal(LABELS[indices[0]], train.labels)
    assert train.augment == data.augment
    assert validation.augment == nn.Augment()
    with pytest.raises(ValueError, match="holds out none"):
        data.split(0.01)


@pytest.mark.parametrize(
    "source, arguments, message",
    [
        ((IMAGES, LABELS[:3]), {}, r"labels has shape \(3,\); expected \(12,\)"),
        ((IMAGES, LABELS - 1), {}, "labels contains -1"),
        ((IMAGES, LABELS / 2), {}, "labels contains 0.5"),
        ((IMAGES, LABELS), {"class_names": ["cat"]}, "expected integers 0 to 0"),
        ((IMAGES, LABELS), {"class_names": ["cat", "cat"]}, "each name once"),
        ((IMAGES, ["dog"] * 12), {"class_names": ["cat"]}, r"\['dog'\], which are not in class_names"),
        ((IMAGES / 255 - 0.5, LABELS), {}, "expected floats from 0 to 1"),
        ((IMAGES.reshape(12, -1), LABELS), {}, r"images has shape \(12, 144\)"),
        (([IMAGES[0], IMAGES[1, :3]], [0, 1]), {}, "different sizes"),
        (([], []), {}, "images is empty"),
        ((IMAGES, LABELS), {"mode": "RGB"}, "mode is 'RGB'"),
    ],
)
def test_invalid_arrays_are_rejected(source, arguments, message):
    with pytest.raises(ValueError, match=message):
        nn.ImageDataset(source, **arguments)


def test_errors_name_the_invalid_file_or_directory(tmp_path):
    with pytest.raises(FileNotFoundError, match="contains no images"):
        nn.ImageDataset(tmp_path, 4)
    write_images(tmp_path, {"cat/a.png": 0})
    (tmp_path / "cat/corrupt.png").write_bytes(b"not an image")
    with pytest.raises(OSError, match=r"corrupt\.png"):
        nn.ImageDataset(tmp_path, 4)
    write_images(tmp_path, {"unlabelled.png": 0})
    with pytest.raises(ValueError, match=r"unlabelled\.png has no class"):
        nn.ImageDataset(tmp_path, 4)


def test_fingerprint_depends_on_the_images_labels_and_settings():
    images, labels = np.random.default_rng(0).integers(0, 256, (10, 9, 9), np.uint8), np.arange(10) % 2
    dataset = nn.ImageDataset((images, labels))
    assert dataset.get_fingerprint() == nn.ImageDataset((images.copy(), labels)).get_fingerprint()
    datasets = [
        dataset,
        *dataset.split(0.4),
        dataset.split(0.4, seed=1)[0],
        nn.ImageDataset((images[::-1], labels)),
        nn.ImageDataset((images, 1 - labels)),
        nn.ImageDataset((images, labels), 8),
        nn.ImageDataset((images, labels), augment=nn.Augment(shift=0.1)),
    ]
    assert len({dataset.get_fingerprint() for dataset in datasets}) == len(datasets)
