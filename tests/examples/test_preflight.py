"""Every example names all missing images, data sets and packages before it trains."""

import sys

import pytest

import hogsvm.svm
import minicnn as nn

SPLITS = ("standard_train", "standard_test")


@pytest.fixture
def get_error(example, monkeypatch, tmp_path):
    """Runs a script in which training is impossible, and returns its error message."""
    monkeypatch.delattr(nn.Optimizer, "step")
    monkeypatch.delattr(hogsvm.svm.LinearSVM, "fit")
    monkeypatch.chdir(tmp_path)

    def run_script(script, data, *arguments):
        monkeypatch.setattr("sys.argv", [script, "--data", str(data), *arguments])
        with pytest.raises(FileNotFoundError) as raised:
            example(script).main()
        return str(raised.value)

    return run_script


@pytest.fixture
def labels_without_images(tmp_path):
    """A data directory with labels of five images for each split of 300-W, and nothing else."""
    (directory := tmp_path / "data" / "300w").mkdir(parents=True)
    parts = "".join(f"<part name='{index:02}' x='{index}' y='{index % 9}'/>" for index in range(68))
    box = f"<box top='0' left='0' width='70' height='70'>{parts}</box>"
    for split in SPLITS:
        images = "".join(f"<image file='{split}{index}.jpg'>{box}</image>" for index in range(5))
        (directory / f"{split}.xml").write_text(f"<dataset><images>{images}</images></dataset>")
    return directory.parent


def list_images(*splits):
    return [f"{split}{index}.jpg" for split in splits for index in range(5)]


DETECTOR_INPUTS = ["Caltech faces", "the negative images", "additional negative images", "CMU+MIT"]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("train_face_points", [*list_images(*SPLITS), "WFLW", "300W-LP", "negative images"]),
        ("train_face_detector", list_images("standard_train") + DETECTOR_INPUTS),
        ("train_hog_template", list_images("standard_train") + DETECTOR_INPUTS),
    ],
)
def test_recipe_names_all_missing_inputs(get_error, labels_without_images, script, expected):
    message = get_error(script, labels_without_images)
    assert [name for name in expected if name not in message] == []


def test_validation_does_not_require_the_test_set(get_error, labels_without_images):
    assert "CMU+MIT" not in get_error("train_hog_template", labels_without_images, "--validate")


def test_detection_experiment_names_scipy_and_all_missing_data_sets(get_error, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    message = get_error("face_detection", tmp_path)
    expected = ["CMU+MIT", "Caltech faces", "negative images", "Frey", "SciPy"]
    assert [name for name in expected if name not in message] == []
    assert "SciPy" not in get_error("face_detection", tmp_path, "lambda")


def test_missing_scipy_alone_stops_the_detection_experiment_first(get_error, data, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    monkeypatch.setitem(sys.modules, "scipy.io", None)
    assert get_error("face_detection", data) == 'The experiment "extra" needs SciPy: pip install scipy'
