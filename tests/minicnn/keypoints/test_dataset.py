from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from minicnn.augmentation import jitter_colour_reference
from minicnn.kernels.warp import jitter_colour_and_warp
from minicnn.keypoints import Augment, KeypointDataset, Samples, decode_points
from minicnn.warping import crop, sample_image, warp

STRONG = Augment(rotation=40, shift=0.1, scale=0.2, stretch=0.1, mirror=[1, 0, 2], seed=3)
POINTS = np.array([[90, 95], [112, 92], [101, 110]], float)


def make_samples(image, count=6, box=(60, 70, 140, 130)):
    return Samples(
        [image] * count, np.tile(box, (count, 1)), np.tile(POINTS, (count, 1, 1)), np.arange(count)
    )


def make_texture():
    return np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)


@given(
    source=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    size=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    channels=st.sampled_from([(1, 1), (3, 1), (3, 3)]),
    seed=st.integers(0, 2**32),
)
def test_the_kernel_matches_the_reference(source, size, channels, seed):
    rng = np.random.default_rng(seed)
    sources = rng.integers(0, 256, (3, channels[0], *source), np.uint8)
    colour_factors, spreads = 2 * rng.random((2, 3, 2), np.float32)
    matrices, spreads[0] = rng.normal(0, (1, 1, 10), (3, 2, 3)).astype(np.float32), 0
    rows = np.array([2, 0, 2, 1])
    crops = jitter_colour_and_warp(sources, rows, colour_factors, matrices, spreads, (*size, channels[1]))
    for found, row in zip(crops, rows, strict=True):
        jittered = jitter_colour_reference(
            sources[row].transpose(1, 2, 0) / 255, *colour_factors[row], channels[1]
        )
        assert_allclose(found, sample_image(jittered, matrices[row], spreads[row], size), atol=1e-4)


def test_without_augmentation_an_item_is_the_centred_crop_and_its_fractions():
    faces = make_samples(make_texture())
    crops = KeypointDataset(faces, (30, 40), mode="rgb")
    x, y = crops[-1]
    assert x.dtype == y.dtype == np.float32
    assert_allclose(x + 0.5, crop(make_texture(), faces.boxes[:1], (30, 40))[0], atol=0.51 / 255)
    assert_allclose(y[:2], [30.5 / 80, 25.5 / 60])
    assert_allclose(crops.to_image(crops.batch()[1]), faces.points, atol=1e-3)


@pytest.mark.parametrize("detail", [1, 1.5])
@pytest.mark.parametrize("box", [(60, 70, 140, 130), (0, 0, 200, 200)])
def test_points_move_with_the_pixels_and_are_permuted_by_a_flip(box, detail):
    y, x = np.indices((200, 200))
    # Small spots, because one that the crop's edge cuts has its centre of mass elsewhere.
    spots = np.dstack([np.exp(-((x - a) ** 2 + (y - b) ** 2) / 18) for a, b in POINTS])
    crops = KeypointDataset(make_samples(spots, 20, box), (45, 60), STRONG, mode="rgb", detail=detail)
    inputs, targets = crops.batch()
    mass = (inputs + 0.5) / (inputs + 0.5).sum(axis=(1, 2), keepdims=True)
    centres = np.einsum("nhwk,ahw->nka", mass, np.indices((45, 60))[::-1])
    flipped = STRONG.compute_flip_mask(STRONG.sample_parameters(0, 20))
    centres[flipped] = centres[flipped][:, [1, 0, 2]]
    assert 0 < flipped.sum() < 20
    assert targets.std(axis=0).min() > 0.03
    assert_allclose(decode_points(targets, (45, 60)), centres, atol=0.1)


def test_an_augmented_crop_contains_the_pixels_around_the_box():
    ramp = np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    crops = KeypointDataset(make_samples(ramp, 200, (88, 98, 168, 158)), (30, 40), STRONG)
    a, b, c = STRONG.compute_matrices(STRONG.sample_parameters(0, 200), (30, 40))[:, 0].T[..., None, None]
    rows, columns = np.indices((30, 40))
    assert_allclose((crops.batch()[0][..., 0] + 0.5) * 255, 88.5 + 2 * (a * columns + b * rows + c), atol=0.6)


def test_a_sample_depends_only_on_the_seed_the_epoch_and_its_index():
    augment = replace(
        STRONG, brightness=0.3, saturation=0.3, contrast=0.3, gamma=0.3, blur=1, noise=0.1, cutout=0.4
    )
    few, many = (KeypointDataset(make_samples(make_texture(), count), 16, augment) for count in (4, 9))
    first = few[3][0]
    for crops in (few, many):
        crops.set_epoch(5)
    assert not np.array_equal(few[3][0], first)
    assert_array_equal(few[3][0], many.batch([8, 3, 0])[0][1])
    few.set_epoch(0)
    assert_array_equal(few[3][0], first)
    assert not np.array_equal(KeypointDataset(few.samples, 16, replace(augment, seed=4))[3][0], first)


@pytest.mark.parametrize("mode", ["grey", "rgb"])
@pytest.mark.parametrize(
    "change", ["brightness", "saturation", "contrast", "gamma", "blur", "noise", "cutout"]
)
def test_photometric_augmentation_keeps_the_pixel_range_and_the_points(change, mode):
    faces = make_samples(make_texture(), 12)
    plain_x, plain_y = KeypointDataset(faces, (60, 80), mode=mode).batch()
    x, y = KeypointDataset(faces, (60, 80), Augment(**{change: 0.9}), mode=mode).batch()
    assert np.abs(x - plain_x).max() > 0.02
    assert np.abs(x).max() <= 0.5 + 1e-6
    assert_array_equal(y, plain_y)


def test_an_unknown_point_stays_nan_and_affects_no_other():
    faces = make_samples(make_texture())
    faces.points[:, 2] = np.nan
    targets = KeypointDataset(faces, 8, STRONG).batch()[1]
    assert np.isfinite(targets[:, :4]).all()
    assert np.isnan(targets[:, 4:]).all()


def test_a_set_too_large_for_memory_gives_the_same_batches(monkeypatch):
    expected = KeypointDataset(make_samples(make_texture()), 16, STRONG).batch()[0]
    monkeypatch.setattr("minicnn.training.crop_cache.MAX_BYTES_IN_MEMORY", 0)
    assert_array_equal(KeypointDataset(make_samples(make_texture()), 16, STRONG).batch()[0], expected)


def test_invalid_settings_and_indices_are_rejected(tmp_path):
    with pytest.raises(ValueError, match="shift is 8"):
        Augment(shift=8)
    with pytest.raises(ValueError, match="no mirror table for 3 points"):
        KeypointDataset(make_samples(make_texture()), 8, Augment(mirror=True))
    with pytest.raises(FileNotFoundError, match=r"gone\.jpg"):
        KeypointDataset(make_samples(tmp_path / "gone.jpg"), 8)
    with pytest.raises(IndexError):
        KeypointDataset(make_samples(make_texture()), 8).batch([0, 6])


def test_a_mirror_of_none_is_off():
    augment = Augment(mirror=None)
    assert not augment.compute_flip_mask(augment.sample_parameters(0, 50)).any()


def test_10_bit_data_in_uint16_keeps_its_levels():
    image = np.random.default_rng(0).integers(0, 1024, (16, 16), np.uint16)
    samples = Samples([image], np.array([[0, 0, 16, 16]]), np.zeros((1, 1, 2)), np.zeros(1))
    crop, _ = KeypointDataset(samples, 16)[0]
    np.testing.assert_allclose((crop[..., 0] + 0.5) * 65535, image, atol=2.1)


def test_fingerprint_ignores_the_rounding_of_the_crops(monkeypatch):
    expected = KeypointDataset(make_samples(make_texture()), 24, STRONG).get_fingerprint()
    monkeypatch.setattr("minicnn.keypoints.dataset.warp", lambda *arguments: warp(*arguments) + 0.002)
    dataset = KeypointDataset(make_samples(make_texture()), 24, STRONG)
    dataset.set_epoch(3)
    assert dataset.get_fingerprint() == expected


def test_fingerprint_depends_on_the_images_labels_and_settings():
    samples, edited = make_samples(make_texture()), make_texture()
    edited[100, 100] ^= 128
    datasets = [
        KeypointDataset(samples, 24, STRONG),
        KeypointDataset(make_samples(edited), 24, STRONG),
        KeypointDataset(make_samples(make_texture(), box=(61, 70, 140, 130)), 24, STRONG),
        KeypointDataset(replace(samples, points=samples.points + 0.1), 24, STRONG),
        KeypointDataset(samples, 32, STRONG),
        KeypointDataset(samples, 24, replace(STRONG, seed=4)),
        KeypointDataset(samples, 24, replace(STRONG, mirror=[0, 1, 2])),
        KeypointDataset(samples, 24, STRONG, mode="rgb"),
        KeypointDataset(samples, 24, STRONG, detail=2),
        KeypointDataset(samples, 24, STRONG, normalize_exposure=True),
    ]
    assert len({dataset.get_fingerprint() for dataset in datasets}) == len(datasets)
