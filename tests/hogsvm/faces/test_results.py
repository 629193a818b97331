import pickle

import numpy as np
import pytest
from PIL import Image

from hogsvm import Face, Faces, find_faces
from hogsvm.faces import head_pose
from minicnn.keypoints import Predictor


@pytest.fixture
def faces(face):
    arrays = (
        np.concatenate([array, array + 1, array + 2]) for array in (face.boxes, face.scores, face.keypoints)
    )
    return Faces(*arrays, np.arange(3 * 68).reshape(3, 68), np.array([7, 8, 9]))


def test_iteration_and_integers_give_rows(faces):
    assert [face.track_id for face in faces] == [7, 8, 9]
    face = faces[np.int64(-1)]
    assert isinstance(face, Face)
    assert face.score == faces.scores[2]
    for name, array in [
        ("box", faces.boxes),
        ("keypoints", faces.keypoints),
        ("head_pose", faces.head_poses),
    ]:
        np.testing.assert_array_equal(getattr(face, name), array[2])
    assert face.keypoint_uncertainty[0] == 2 * 68
    with pytest.raises(IndexError):
        faces[3]


@pytest.mark.parametrize("index", [slice(1, None), [1, 2], np.array([False, True, True])])
def test_other_indices_give_faces(faces, index):
    selected = pickle.loads(pickle.dumps(faces[index]))
    assert selected.track_ids.tolist() == [8, 9]
    np.testing.assert_array_equal(selected.head_poses, faces.head_poses[1:])


def test_no_faces_have_empty_arrays():
    faces = find_faces(np.zeros((40, 40)))
    assert list(faces) == []
    assert faces.head_poses.shape == (0, 3)
    assert faces.keypoint_uncertainty.shape == (0, 68)


def test_uncertainty_rises_with_occlusion_and_without_a_face(face, colour_portrait):
    predictor, covered = Predictor.pretrained(), colour_portrait.copy()
    covered[255:340, 190:340] = 90
    mouth_errors = predictor.predict_with_uncertainty(covered, face.boxes)[1][0, 48:]
    assert 1 < face.keypoint_uncertainty.mean() < 6
    assert mouth_errors.mean() > 1.5 * face.keypoint_uncertainty[0, 48:].mean()
    for image in (colour_portrait, np.full((600, 512), 0.5)):
        errors = predictor.predict_with_uncertainty(image, [[10, 400, 190, 590]])[1]
        assert errors.mean() > 3 * face.keypoint_uncertainty.mean()


def test_realignment_recovers_from_a_poor_box(face, colour_portrait):
    predictor, errors = Predictor.pretrained(), []
    for predictor.realign in (True, False):
        points = predictor.predict(colour_portrait, face.boxes + np.array([20, 60, 150, 190]))
        errors.append(np.linalg.norm(points - face.keypoints, axis=2).mean())
    assert errors[0] < 0.8 * errors[1]


def test_pose_is_nan_without_keypoints(colour_portrait):
    [face] = find_faces(colour_portrait, keypoints=False)
    assert np.isnan(face.head_pose).all()
    assert face.keypoint_uncertainty.shape == (0,)


def test_roll_is_clockwise_and_mirroring_negates_it(face, colour_portrait):
    assert np.abs(face.head_poses).max() < 15
    rotated = np.asarray(Image.fromarray(colour_portrait).rotate(-25))
    [pose], [mirrored] = (find_faces(image).head_poses for image in (rotated, rotated[:, ::-1]))
    assert pose[2] - face.head_poses[0, 2] == pytest.approx(25, abs=3)
    np.testing.assert_allclose(mirrored, pose * (-1, 1, -1), atol=2)


def test_yaw_and_pitch_follow_the_nose(face):
    points = face.keypoints.copy()
    points[:, 28:36] += np.array([-12, -12], np.float32)
    [[yaw, pitch, _]] = head_pose.estimate_head_poses(points) - face.head_poses
    assert yaw > 3
    assert pitch > 3


def test_fitted_weights_recover_the_pose_of_a_rigid_shape():
    rng = np.random.default_rng(0)
    shape, poses = rng.normal(size=(68, 3)), rng.uniform(-70, 70, (200, 3))
    points = 40 * shape @ head_pose.compute_rotations(poses).swapaxes(1, 2)[..., :2] + 100
    weights = head_pose.fit_pose_weights(points[:100], poses[:100])
    np.testing.assert_allclose(head_pose.estimate_head_poses(points[100:], weights), poses[100:], atol=0.05)
