import csv
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import hogsvm
import minicnn as nn
from hogsvm.cli.commands import get_sample_portrait
from minicnn.images import load_pixels
from minicnn.keypoints import KeypointDataset, load_300w

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_example(example, monkeypatch, capsys, tmp_path):
    """Runs a script with --out in `tmp_path`, and returns what it printed."""

    def run_example(script, data, *arguments):
        monkeypatch.setattr("sys.argv", [script, *map(str, [*arguments, "--data", data, "--out", tmp_path])])
        example("common.keypoint_runner").run_script(example(script).main)
        return capsys.readouterr().out

    return run_example


@pytest.fixture
def dlib_dataset(tmp_path):
    """A few synthetic colour images, in the directory layout of the full 300-W."""
    directory, rng = tmp_path / "data" / "ibug_300W_large_face_landmark_dataset", np.random.default_rng(0)
    (directory / "afw").mkdir(parents=True)
    for split, image_indices in [("train", range(12)), ("test", range(12, 16))]:
        entries = []
        for file in (
            f"afw/{image_index}_1{mirror}.jpg" for image_index in image_indices for mirror in ("", "_mirror")
        ):
            Image.fromarray(rng.integers(0, 256, (90, 120, 3), np.uint8)).save(directory / file)
            points = enumerate(rng.integers(10, 80, (68, 2)))
            parts = "".join(f"<part name='{name:02}' x='{x}' y='{y}'/>" for name, (x, y) in points)
            entries.append(
                f"<image file='{file}'><box top='-3' left='9' width='70' height='71'>{parts}</box></image>"
            )
        text = f"<dataset><images>{''.join(entries)}</images></dataset>"
        (directory / f"labels_ibug_300W_{split}.xml").write_text(text)
    return tmp_path / "data"


def list_figures(directory):
    return {path.stem for path in directory.glob("*.png")}


@pytest.mark.slow
def test_quick_nose_tip_run_evaluates_every_claim_and_writes_only_to_its_directory(
    run_example, data, tmp_path
):
    report = run_example("nose_tip", data, "--quick", "--results", tmp_path / "real")
    assert "reproduces nothing" in report
    assert report.count("**") == 2 * 12
    assert [path.name for path in tmp_path.iterdir()] == ["quick"]
    assert list_figures(tmp_path / "quick") >= {
        "samples",
        "curves",
        "A1_results",
        "B4_results",
        "best_results",
    }


@pytest.mark.slow
def test_a_finished_run_is_not_repeated_and_a_missing_one_is_named(run_example, data, monkeypatch):
    first = run_example("nose_tip", data, "--quick", "B1")
    assert "| B1 |" in first
    assert "Not measured yet: A1, A2, A3, B2," in first
    assert "15 of 16 images: not evaluated, because run B2 is missing." in first
    monkeypatch.delattr(nn, "fit")
    assert run_example("nose_tip", data, "--quick", "B1") == first
    assert run_example("nose_tip", data, "--quick", "--report") == first


@pytest.mark.slow
def test_interrupted_run_resumes_to_the_same_result(run_example, data, tmp_path, monkeypatch):
    uninterrupted, real_fit, epochs = run_example("nose_tip", data, "--quick", "A1"), nn.fit, []
    for file in tmp_path.rglob("A1-0.*"):
        file.unlink()

    def stop_once_in_epoch_2(history):
        epochs.append(history.epochs)
        if epochs == [1, 2]:
            raise KeyboardInterrupt

    monkeypatch.setattr(nn, "fit", lambda *a, **k: real_fit(*a, after_epoch=stop_once_in_epoch_2, **k))
    with pytest.raises(SystemExit, match="resumes"):
        run_example("nose_tip", data, "--quick", "A1")
    assert run_example("nose_tip", data, "--quick", "A1") == uninterrupted
    assert epochs == [1, 2, 2]


@pytest.mark.slow
def test_b1_beats_the_mean_shape_by_a_fifth(run_example, example, data, tmp_path, monkeypatch):
    monkeypatch.setitem(example("nose_tip").SEEDS, "B1", 1)
    report = run_example("nose_tip", data, "B1")
    assert "| mean shape |  | 5.93 |" in report
    assert "20% or more: **holds**" in report
    assert len(json.loads((tmp_path / "results" / "B1-0.json").read_text())["train_loss"]) == 25


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nose_tip", "face_points", "resnet_points"])
def test_documentation_page_matches_the_records(run_example, data, name):
    if name == "resnet_points" and len(load_300w(data, "course_test")) != 1008:
        pytest.skip("the records are of dlib's whole 300-W, and the data directory has a reduced copy")
    report = run_example(name, data, "--report", "--results", ROOT / "results" / name)
    page = (ROOT / "docs" / "experiments" / f"{name.replace('_', '-')}.md").read_text(encoding="utf-8")
    assert [line for line in report.splitlines()[1:] if line not in page] == []


def test_every_resnet_run_has_a_full_record_whose_error_is_on_the_page(example):
    runs = example("resnet_points").RUNS
    page = (ROOT / "docs" / "experiments" / "resnet-points.md").read_text(encoding="utf-8")
    for name, run in runs.items():
        record = json.loads((ROOT / "results" / "resnet_points" / f"{name}-0.json").read_bytes())
        assert record["faces"] == [6666, 1008]
        assert len(record["train_loss"]) == run.epochs
        assert f"| {name} | {run.reported} | {record['error']:.2f} |" in page


@pytest.mark.slow
def test_quick_58_point_run_evaluates_every_claim(run_example, data, tmp_path):
    assert run_example("face_points", data, "--quick").count("**") == 2 * 6
    assert list_figures(tmp_path / "quick") >= {
        "curves",
        "A_samples",
        "A_filters",
        "B_results",
        "best_results",
    }


def test_shape_projection_is_invariant_to_translation(example):
    mean, truth = np.random.default_rng(0).normal(size=(2, 3, 58, 2))
    predicted = mean + np.reshape([0, 0.4, 1], (3, 1, 1)) * (truth - mean) + (30, -7)
    assert example("face_points").compute_shape_projection(predicted, truth, mean) == pytest.approx(
        [0, 0.4, 1]
    )


@pytest.mark.slow
def test_quick_resnet_run_evaluates_every_claim(run_example, data):
    pytest.importorskip("safetensors")
    hub = pytest.importorskip("huggingface_hub")
    from minicnn.imagenet import FILE, REPOSITORY

    try:
        hub.hf_hub_download(REPOSITORY, FILE)
    except OSError as error:
        pytest.skip(f"needs {REPOSITORY} from the Hugging Face hub: {error}")
    report = run_example("resnet_points", data, "--quick")
    assert report.count("**") == 2 * 8
    assert "not Kaggle scores" in report


@pytest.mark.slow
def test_resnet_runs_on_the_dlib_dataset_and_draws_on_user_images(run_example, dlib_dataset, tmp_path):
    portrait, blank = get_sample_portrait(), tmp_path / "$blank$.png"
    Image.new("L", (50, 40)).save(blank)
    report = run_example(
        "resnet_points", dlib_dataset, "--quick", "scratch32", "best", "--photos", portrait, blank
    )
    assert "24 training and 8 test faces" in report
    kinds = ("test_crops", "whole_photos", "photo1", "photo2")
    assert list_figures(tmp_path / "quick") >= {
        "training_crops",
        "best_photo1",
        *(f"scratch32_{k}" for k in kinds),
    }
    with (tmp_path / "quick" / "scratch32_kaggle.csv").open() as file:
        assert [int(row["Id"]) for row in csv.DictReader(file)] == list(range(8 * 136))


@pytest.mark.slow
def test_report_writes_the_kaggle_csv_of_each_finished_model(run_example, dlib_dataset, tmp_path):
    directory = tmp_path / "quick"

    def read_submissions():
        return {path.name: path.read_bytes() for path in directory.glob("*.csv")}

    run_example("resnet_points", dlib_dataset, "--quick", "scratch32", "scratch16", "best")
    submissions = read_submissions()
    for path in [*directory.glob("*.csv"), directory / "models" / "scratch16-0.npz"]:
        path.unlink()
    run_example("resnet_points", dlib_dataset, "--quick", "--report")
    assert read_submissions() == {
        name: submissions[name] for name in ("scratch32_kaggle.csv", "best_kaggle.csv")
    }


@pytest.mark.slow
def test_records_of_other_data_or_settings_are_rejected(
    run_example, example, dlib_dataset, tmp_path, monkeypatch
):
    with pytest.raises(SystemExit, match=r'another run: its "faces" is \[6666, 1008\]'):
        run_example("resnet_points", dlib_dataset, "--results", ROOT / "results" / "resnet_points")
    runs = example("resnet_points").RUNS
    run_example("resnet_points", dlib_dataset, "--quick", "scratch32")
    monkeypatch.setitem(runs, "scratch32", runs["scratch32"]._replace(rate=0.5))
    with pytest.raises(SystemExit, match=r'scratch32-0\.json is of another run: its "settings"'):
        run_example("resnet_points", dlib_dataset, "--quick", "scratch32")


@pytest.mark.slow
def test_a_milestone_at_the_last_epoch_is_the_final_error(
    run_example, example, dlib_dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr(example("resnet_points"), "MILESTONES", (1, 2))
    run_example("resnet_points", dlib_dataset, "--quick", "scratch32")
    record = json.loads((tmp_path / "quick" / "results" / "scratch32-0.json").read_text())
    first, last = record["error_at_milestones"]
    assert last == record["error"]
    assert last != first


@pytest.mark.slow
def test_a_missing_package_or_model_is_named_before_any_training(run_example, dlib_dataset, monkeypatch):
    monkeypatch.delattr(nn, "fit")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(SystemExit, match="pip install"):
        run_example("resnet_points", dlib_dataset, "--quick")
    with pytest.raises(SystemExit, match=r"best-0\.npz is missing"):
        run_example("resnet_points", dlib_dataset, "best", "--report", "--photos", get_sample_portrait())


@pytest.mark.slow
def test_user_images_are_cropped_and_mapped_back_like_the_training_faces(example, data):
    script, faces = example("resnet_points"), load_300w(data, "course_test")[:30]
    found = [
        script.convert_to_dlib_boxes(hogsvm.Detector.pretrained().detect(image)[0]) for image in faces.images
    ]
    overlaps = [
        hogsvm.box_iou(boxes, [box]).max(initial=0) for boxes, box in zip(found, faces.boxes, strict=True)
    ]
    assert np.median(overlaps) > 0.82

    network, crops = nn.models.resnet18(), KeypointDataset(faces[:1], 32)
    actual = script.Experiment.predict_points(
        SimpleNamespace(size=32), network, load_pixels(faces.images[0]), faces.boxes[:1]
    )
    np.testing.assert_allclose(actual, crops.to_image(network.predict(crops.batch()[0])), atol=1)


@pytest.mark.parametrize("script", ["nose_tip", "face_points", "resnet_points"])
def test_missing_data_and_unknown_runs_get_a_message(run_example, tmp_path, capsys, script):
    with pytest.raises(SystemExit, match="Download https://"):
        run_example(script, tmp_path / "nowhere")
    with pytest.raises(SystemExit):
        run_example(script, tmp_path, "C9")
    assert "no run named 'C9'; choose from" in capsys.readouterr().err
