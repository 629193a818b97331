import numpy as np
import pytest

from minicnn.keypoints import Predictor
from minicnn.stage import Stage


@pytest.fixture
def network(example):
    return example("common.face_point_network")


@pytest.fixture
def batch():
    rng = np.random.default_rng(0)
    outputs = np.hstack([rng.random((3, 136)), rng.normal(-2, 1, (3, 68))])
    return outputs, np.vstack([rng.random((2, 136)), np.full((1, 136), np.nan)])


@pytest.mark.parametrize("columns", [slice(136), slice(136, None)], ids=["points", "errors"])
def test_loss_gradient_matches_finite_differences(network, batch, columns, monkeypatch):
    if columns.start is None:  # The error loss treats the points as constants.
        monkeypatch.setattr(network, "UNCERTAINTY_WEIGHT", 0)
    outputs, targets = batch
    direction = np.zeros_like(outputs)
    direction[:, columns] = np.random.default_rng(1).normal(size=outputs.shape)[:, columns]
    above, below = (
        network.compute_face_loss(outputs + step * direction, targets)[0] for step in (1e-6, -1e-6)
    )
    gradient = network.compute_face_loss(outputs, targets)[1]
    assert (above - below) / 2e-6 == pytest.approx((gradient * direction).sum(), rel=1e-5)


def test_predictor_with_uncertainty_survives_saving(network, tmp_path):
    stage, image = Stage(network.build_face_network(8), 32, 68), np.random.default_rng(0).random((50, 50))
    predictor = Predictor([stage], np.zeros((68, 2)), mirror=range(68), uncertainty_weights=(2, 1))
    predictor.save(tmp_path / "model.npz")
    expected = predictor.predict_with_uncertainty(image, [[5, 5, 45, 45]])
    loaded = Predictor.load(tmp_path / "model.npz").predict_with_uncertainty(image, [[5, 5, 45, 45]])
    assert (expected[1] > 0).all()
    np.testing.assert_equal(loaded, expected)
    assert stage.predict(np.zeros((1, 32, 32, 1))).shape == (1, 136)


WFLW_LINE = " ".join(map(str, [*range(196), 0, 0, 9, 9, 0, 1, 0, 0, 0, 1, "scene/face.jpg"]))


@pytest.fixture
def load_wflw_text(example, tmp_path):
    def load_wflw_text(text):
        path = tmp_path / "WFLW_annotations/list_98pt_rect_attr_train_test/list_98pt_rect_attr_train.txt"
        path.parent.mkdir(parents=True)
        path.write_bytes(text.encode())
        (tmp_path / "WFLW_images").mkdir()
        return example("common.face_point_data").load_wflw_train(tmp_path)

    return load_wflw_text


def test_wflw_labels_may_have_a_byte_order_mark_crlf_and_blank_lines(load_wflw_text, tmp_path):
    faces = load_wflw_text(f"\ufeff{WFLW_LINE}\r\n\r\n{WFLW_LINE} \r\n")
    np.testing.assert_array_equal(faces.points, 2 * [np.arange(196).reshape(98, 2)])
    assert faces.attributes.tolist() == 2 * [[False, True, False, False, False, True]]
    assert faces.images[0] == tmp_path / "WFLW_images/scene/face.jpg"


@pytest.mark.parametrize(
    "text, message",
    [
        (f"{WFLW_LINE}\n\n{WFLW_LINE[2:]}", "line 3 has 206 fields; expected 206 numbers and"),
        ("\n", "is empty"),
    ],
)
def test_malformed_wflw_labels_are_rejected(load_wflw_text, text, message):
    with pytest.raises(ValueError, match=message):
        load_wflw_text(text)
