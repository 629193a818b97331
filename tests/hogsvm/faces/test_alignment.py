import numpy as np
import pytest
from PIL import Image

from hogsvm import align_faces, find_faces
from hogsvm.faces.alignment import TEMPLATE, TEMPLATE_PARTS


def build_keypoints(five_points):
    points = np.zeros((1, 68, 2))
    for part, point in zip(TEMPLATE_PARTS, five_points, strict=True):
        points[0, part] = point
    return points


def test_points_in_the_template_give_the_image_itself():
    image = np.random.default_rng(0).integers(256, size=(130, 140, 3), dtype=np.uint8)
    np.testing.assert_array_equal(
        align_faces(image, build_keypoints(TEMPLATE + np.array([9, 5])))[0], image[5:117, 9:121]
    )


def test_outside_of_the_image_is_black():
    [crop] = align_faces(np.full((112, 112), 200, np.uint8), build_keypoints(TEMPLATE - (10, 0)))
    assert (crop[:, :10] == 0).all()
    assert (crop[:, 10:] == 200).all()


@pytest.mark.parametrize("size", [112, 224])
def test_features_of_a_rotated_face_land_on_the_template(colour_portrait, size):
    image = Image.fromarray(colour_portrait).rotate(30)
    [crop] = align_faces(image, find_faces(image)[0], size)
    points = find_faces(crop)[0].keypoints * 112 / size
    np.testing.assert_allclose([points[part].mean(axis=0) for part in TEMPLATE_PARTS], TEMPLATE, atol=5)


def test_no_faces_give_no_crops(face, colour_portrait):
    assert align_faces(colour_portrait, face[:0]).shape == (0, 112, 112, 3)


@pytest.mark.parametrize(
    ("points", "size", "message"),
    [
        (np.empty((1, 0, 2)), 112, "keypoints=True"),
        (np.zeros((1, 68, 2)), 112, "one position"),
        (np.full((1, 68, 2), np.nan), 112, "NaN"),
        (build_keypoints(TEMPLATE), 10**6, "limit"),
    ],
)
def test_invalid_arguments_are_rejected(points, size, message):
    with pytest.raises(ValueError, match=message):
        align_faces(np.zeros((9, 9)), points, size)
