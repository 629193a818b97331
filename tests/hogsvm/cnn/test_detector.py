import io
import pickle

import numpy as np
import pytest
from PIL import Image

import minicnn as nn
from hogsvm import CNNDetector, Detector, box_iou, find_faces
from hogsvm.cnn import search
from hogsvm.cnn.network import RECEPTIVE_RADIUS
from minicnn.keypoints import Predictor, normalised_error


@pytest.fixture(scope="module")
def detector():
    return CNNDetector.pretrained()


@pytest.fixture(scope="module")
def collage(colour_portrait):
    """Five faces, from 12 to 190 pixels wide."""
    canvas = Image.new("RGB", (1101, 705), (90, 110, 80))
    for factor, corner in [(1, (0, 50)), (2, (520, 0)), (4, (800, 20)), (8, (700, 500)), (14, (1000, 600))]:
        canvas.paste(Image.fromarray(colour_portrait).reduce(factor), corner)
    return np.asarray(canvas)


def test_faces_of_every_size_are_found_once(detector, collage):
    # The smallest face's score depends on its position within a cell.
    results = [detector.detect(collage[:, shift:], -0.2) for shift in range(0, 8, 2)]
    assert [len(boxes) for boxes, _ in results] == [5] * 4
    assert np.median([scores for _, scores in results], axis=0).min() > 0


def test_tiles_give_the_result_of_the_whole_image(detector, collage, monkeypatch):
    expected_boxes, expected_scores = detector.detect(collage, -0.9)
    monkeypatch.setattr(search, "MAX_TILE_SIDE", 256)
    boxes, scores = detector.detect(collage, -0.9)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-3)
    np.testing.assert_allclose(boxes, expected_boxes, atol=0.02)


def test_no_cell_sees_beyond_the_receptive_radius(detector):
    network, x = detector.network.astype(np.float64), np.zeros((2, 32, 640, 3))
    x[1, :, : 320 - RECEPTIVE_RADIUS] = x[1, :, 352 + RECEPTIVE_RADIUS :] = 0.5
    plain, changed = network.predict(x)[:, :, 40:44]
    np.testing.assert_allclose(changed, plain, atol=1e-12)


def test_lower_threshold_only_adds_boxes(detector, collage):
    boxes, scores = detector.detect(collage, -1)
    assert scores.min() < 0
    for threshold in (-0.5, 0, scores[1]):
        np.testing.assert_array_equal(detector.detect(collage, threshold)[0], boxes[scores > threshold])


@pytest.mark.parametrize(
    "min_size, max_size, count", [(4, None, 5), (33, None, 3), (70, None, 2), (17, 70, 2)]
)
def test_size_limits_select_faces(detector, collage, min_size, max_size, count):
    assert len(detector.detect(collage, 0, min_size, max_size)[0]) == count


@pytest.mark.parametrize("min_size", [40, 300])
def test_reduced_jpeg_decoding_keeps_full_size_coordinates(colour_portrait, min_size):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 3
    Image.fromarray(colour_portrait[::-1, ::-1]).resize((1539, 1803)).save(file, "JPEG", exif=exif)
    expected, faces = find_faces(file.getvalue()), find_faces(file.getvalue(), min_size=min_size)
    boxes = find_faces(file.getvalue(), min_size=min_size, keypoints=False).boxes
    assert box_iou(np.vstack([faces.boxes, boxes]), expected.boxes[:1]).min() > 0.8
    assert (
        normalised_error(faces.keypoints, Predictor.pretrained().predict(file.getvalue(), faces.boxes))
        < 0.005
    )


@pytest.mark.parametrize("degrees", [-60, -30, 45, 60])
def test_rotated_face_is_found(detector, colour_portrait, degrees):
    image = Image.fromarray(colour_portrait).rotate(degrees, Image.Resampling.BILINEAR, center=(264, 230))
    [box] = detector.detect(image)[0]
    np.testing.assert_allclose((box[:2] + box[2:]) / 2, (264, 230), atol=25)


def test_saved_and_pickled_detectors_give_the_same_result(detector, collage, tmp_path):
    detector.save(tmp_path / "copy.npz")
    for copy in (CNNDetector.load(tmp_path / "copy.npz"), pickle.loads(pickle.dumps(detector))):
        np.testing.assert_equal(copy.detect(collage), detector.detect(collage))


def test_changed_weights_are_used(collage):
    detector = CNNDetector.pretrained()
    detector.detect(collage)
    detector.network[-1].bias.value[0] -= 20
    assert len(detector.detect(collage)[0]) == 0


def test_file_of_other_kind_is_named(detector, tmp_path):
    detector.save(tmp_path / "cnn.npz")
    with pytest.raises(ValueError, match="contains a CNN detector"):
        Detector.load(tmp_path / "cnn.npz")


def test_network_of_wrong_shape_is_rejected():
    with pytest.raises(ValueError, match=r"expected \(1, 4, 4, 5\)"):
        CNNDetector(nn.Conv2d(3, 5, 4, 4))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"threshold": np.nan}, "threshold"),
        ({"min_size": 0}, "min_size"),
        ({"max_size": -1}, "max_size"),
        ({"min_size": 1}, "limit"),
    ],
)
def test_invalid_argument_is_named(detector, arguments, message):
    with pytest.raises(ValueError, match=message):
        detector.detect(np.zeros((3000, 3000), np.uint8), **arguments)


def test_boxes_stay_inside_a_jpeg_that_is_decoded_at_reduced_size(detector, colour_portrait):
    file = io.BytesIO()
    Image.fromarray(colour_portrait[:300, :330]).resize((1321, 1201)).save(file, "JPEG")
    [box] = detector.detect(file.getvalue(), min_size=130)[0]
    assert box[2] <= 1321
    assert box[3] <= 1201


@pytest.mark.slow
def test_very_long_image_is_searched(detector):
    assert len(detector.detect(np.full((32, 140_000), 128, np.uint8))[0]) == 0


def test_none_is_not_called_a_corrupt_image(detector):
    with pytest.raises(TypeError, match="None"):
        detector.detect(None, min_size=40)
