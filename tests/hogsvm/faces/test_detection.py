import gc
import multiprocessing
import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import hogsvm
import minicnn
from hogsvm import Detector, box_iou, find_faces
from hogsvm.datasets import load_cmu_mit
from minicnn.frames import Frames, make_rotation
from minicnn.images import load_pixels
from minicnn.keypoints import Predictor, load_300w, normalised_error
from minicnn.warping import warp

# Read off the portrait: the pupils, the tip of the nose, and the middle of the mouth.
LANDMARKS = np.array([(223, 191), (303, 188), (265, 237), (264, 275)])


def get_landmarks(points):
    return np.array([points[part].mean(axis=0) for part in np.s_[36:42, 42:48, 30:31, 60:68]])


def assert_same_faces(detections, expected):
    for name in ("boxes", "scores", "keypoints"):
        np.testing.assert_array_equal(getattr(detections, name), getattr(expected, name))


def test_portrait_has_one_face_with_its_points_in_place(face):
    assert (face.boxes.shape, face.scores.shape, face.keypoints.shape) == ((1, 4), (1,), (1, 68, 2))
    assert face.boxes.dtype == face.scores.dtype == face.keypoints.dtype == np.float32
    assert np.abs(get_landmarks(face.keypoints[0]) - LANDMARKS).max() < 8
    assert "1 found" in repr(face)


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (200, 300, 3)])
def test_no_faces_are_empty_arrays(shape):
    faces = find_faces(np.full(shape, 0.5))
    assert (faces.boxes.shape, faces.scores.shape, faces.keypoints.shape) == ((0, 4), (0,), (0, 68, 2))
    assert faces.boxes.dtype == faces.scores.dtype == faces.keypoints.dtype == np.float32


def test_keypoints_can_be_omitted(colour_portrait, face):
    faces = find_faces(colour_portrait, keypoints=False)
    np.testing.assert_array_equal(faces.boxes, face.boxes)
    assert faces.keypoints.shape == (1, 0, 2)


def test_every_form_of_the_image_gives_the_same_faces(colour_portrait, face, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(colour_portrait)).save(rotated := tmp_path / "télé phone.png", exif=exif)
    opaque = np.dstack([colour_portrait, np.full(colour_portrait.shape[:2], 255, np.uint8)])
    arrays = (
        colour_portrait / 255,
        colour_portrait * np.uint16(257),
        np.asfortranarray(colour_portrait),
        opaque,
    )
    for form in (*arrays, Image.fromarray(colour_portrait), rotated, str(rotated)):
        assert_same_faces(find_faces(form), face)


@pytest.mark.parametrize("degrees, zoom", [(0, 0.12), (20, 0.3), (-35, 0.5), (45, 0.4), (0, 3)])
def test_rotated_small_and_large_faces_are_found(colour_portrait, degrees, zoom):
    view, size = Frames(np.array([264 + 230j]), make_rotation([degrees]) / zoom), round(450 * zoom)
    faces = find_faces(warp(load_pixels(colour_portrait), view.compute_matrices(size), size)[0])
    assert len(faces) == 1
    points = view.to_image(faces.keypoints - (size - 1) / 2)[0]
    assert np.abs(get_landmarks(points) - LANDMARKS).max() < 14


@pytest.mark.parametrize("view", [np.s_[:, 200:], np.s_[:300], np.s_[140:330, 175:355]])
def test_face_cut_by_the_border_or_filling_the_image_is_found(colour_portrait, view):
    assert len(find_faces(colour_portrait[view])) == 1


def test_dark_face_is_found(colour_portrait, face):
    assert box_iou(find_faces(colour_portrait // 8).boxes, face.boxes).ravel().tolist() == [
        pytest.approx(1, abs=0.25)
    ]


@pytest.mark.slow
def test_small_faces_of_a_12_megapixel_group_image_are_found(colour_portrait):
    image, small = (
        np.full((3000, 4000), 90, np.uint8),
        np.asarray(Image.fromarray(colour_portrait).convert("L").reduce(5)),
    )
    for left in range(0, 3900, 300):
        image[1400:1520, left : left + 103] = small
    assert len(find_faces(image, keypoints=False)) == 13


@pytest.mark.slow
def test_default_min_size_does_not_grow_with_the_image(colour_portrait):
    canvas = Image.new("L", (8000, 6000), 128)
    canvas.paste(Image.fromarray(colour_portrait).convert("L").resize((102, 120)), (4000, 3000))
    assert len(find_faces(canvas, max_size=50, keypoints=False)) == 1


def test_default_min_size_filters_as_the_same_value_does(colour_portrait, face):
    detector = Detector.pretrained()
    min_size = 1.3 * (face.boxes[0, 2] - face.boxes[0, 0])  # The verifier shrinks proposals to the face.
    expected = detector.detect(colour_portrait, -np.inf, min_size)
    np.testing.assert_equal(
        detector.with_settings(min_size=min_size).detect(colour_portrait, -np.inf), expected
    )


def test_size_range_holds_for_corrected_boxes(colour_portrait, face):
    side = face.boxes[0, 2] - face.boxes[0, 0]
    assert len(find_faces(colour_portrait, min_size=0.9 * side, max_size=1.1 * side)) == 1
    assert len(find_faces(colour_portrait, min_size=1.5 * side)) == 0
    assert len(find_faces(colour_portrait, max_size=0.6 * side)) == 0
    with pytest.raises(ValueError, match="above max_size"):
        find_faces(colour_portrait, min_size=50, max_size=40)


def test_lower_threshold_only_adds(colour_portrait):
    detector = Detector.pretrained()
    boxes, scores = detector.detect(colour_portrait, threshold=-np.inf)
    assert len(scores) > 1
    assert (np.diff(scores) <= 0).all()
    for threshold in (-1, 0, *scores[:3]):
        np.testing.assert_array_equal(
            detector.detect(colour_portrait, threshold)[0], boxes[scores > threshold]
        )


@pytest.mark.parametrize("shift, zoom", [(0.1, 1), (-0.1j, 1), (0, 0.75), (0, 1.25), (0.1 + 0.1j, 0.9)])
def test_points_hardly_depend_on_the_box(colour_portrait, face, shift, zoom):
    centres, scales = Frames.of_boxes(face.boxes, 1)
    points = Predictor.pretrained().predict(
        colour_portrait, Frames(centres + shift * scales, zoom * scales).boxes(1)
    )
    assert normalised_error(points, face.keypoints) < 0.015


def test_shipped_weights_are_small_and_have_cards():
    files = [file for package in (hogsvm, minicnn) for file in Path(package.__file__).parent.rglob("*.npz")]
    assert len(files) == 5
    assert sum(file.stat().st_size for file in files) <= 10_000_000
    assert all("non-commercial" in file.with_suffix(".md").read_text("utf-8") for file in files)


@pytest.mark.slow
def test_accuracy_in_the_model_cards_holds(data):
    files, truths = load_cmu_mit(data)
    detector, faces = Detector.pretrained(), load_300w(data, "standard_test")
    assert hogsvm.average_precision([detector.detect(file, -1) for file in files], truths) > 0.975
    template = Detector.pretrained("hog")
    assert hogsvm.average_precision([template.detect(file, -1) for file in files], truths) > 0.95
    assert normalised_error(Predictor.pretrained().predict_samples(faces), faces.points) < 0.032


@pytest.mark.slow
def test_points_stay_accurate_in_our_own_boxes_and_in_moved_ones(data):
    faces, predictor = load_300w(data, "standard_test")[::5], Predictor.pretrained()
    detections = [find_faces(image, threshold=-1, keypoints=False).boxes for image in faces.images]
    ours = [
        boxes[hogsvm.box_iou(boxes, [box]).argmax()]
        for boxes, box in zip(detections, faces.boxes, strict=True)
    ]
    centres, scales = Frames.of_boxes(faces.boxes, 1)
    changes = [(0.1, 1), (-0.1j, 1), (0, 0.9), (0, 1.1)]
    for boxes in [
        np.array(ours),
        *(Frames(centres + s * scales, zoom * scales).boxes(1) for s, zoom in changes),
    ]:
        assert normalised_error(predictor.predict_samples(replace(faces, boxes=boxes)), faces.points) < 0.034


@pytest.fixture(scope="module")
def serial_results(colour_portrait):
    """Models, images, and the results of one thread."""
    detector, predictor = Detector.pretrained(), Predictor.pretrained()
    images = [colour_portrait[10 * i :: 1 + i % 3, :: 1 + i % 3] for i in range(6)]
    detections = [detector.detect(image) for image in images]
    points = [predictor.predict(image, boxes) for image, (boxes, _) in zip(images, detections, strict=True)]
    return detector, predictor, images, detections, points


def check_map(serial_results, map_over):
    detector, predictor, images, detections, points = serial_results
    np.testing.assert_equal(list(map_over(detector.detect, images)), detections)
    np.testing.assert_equal(
        list(map_over(predictor.predict, images, [boxes for boxes, _ in detections])), points
    )


def test_pickled_models_give_the_same(serial_results):
    check_map(pickle.loads(pickle.dumps(serial_results)), map)


def test_threads_give_the_serial_results(serial_results):
    with ThreadPoolExecutor(4) as threads:
        check_map(serial_results, threads.map)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    "method", [m for m in ("fork", "forkserver", "spawn") if m in multiprocessing.get_all_start_methods()]
)
@pytest.mark.slow
def test_worker_processes_give_the_serial_results(serial_results, method):
    with multiprocessing.get_context(method).Pool(2) as pool:
        check_map(
            serial_results,
            lambda call, *columns: pool.starmap_async(call, zip(*columns, strict=True)).get(120),
        )


@pytest.mark.slow
def test_dask_cluster_gives_the_serial_results(serial_results):
    distributed = pytest.importorskip("distributed")
    settings = {"n_workers": 2, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster) as client:
        check_map(serial_results, lambda *arguments: client.gather(client.map(*arguments)))


@pytest.mark.slow
def test_dask_recipe_sets_the_threads_of_the_workers_and_not_of_the_caller(tmp_path, colour_portrait):
    pytest.importorskip("distributed")
    root = Path(hogsvm.__file__).parents[1]
    snippets = re.findall(
        r"```python\n(.*?)```", (root / "docs/guides/faces.md").read_text("utf-8"), re.DOTALL
    )
    [recipe] = [snippet for snippet in snippets if "LocalCluster" in snippet]
    probe = (
        "        threads = client.run(lambda: "
        "__import__('minicnn.kernels.runtime.thread_pool', fromlist=['']).THREAD_COUNT)\n"
        "        print(list(threads.values()), __import__('os').environ['NUMBA_NUM_THREADS'])\n"
    )
    (tmp_path / "recipe.py").write_text(recipe + probe, "utf-8")
    Image.fromarray(colour_portrait).save(tmp_path / "marked.jpg")
    environment = os.environ | {"NUMBA_NUM_THREADS": "2", "PYTHONPATH": str(root)}
    output = subprocess.check_output([sys.executable, "recipe.py"], cwd=tmp_path, env=environment, text=True)
    assert output.splitlines() == ["marked.jpg 1", "[1, 1] 2"]


def measure_resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's memory statistics")
@pytest.mark.slow
def test_memory_stays_flat_over_10_000_images(colour_portrait):
    small, rng = load_pixels(Image.fromarray(colour_portrait).reduce(8)), np.random.default_rng(0)

    def count_faces(count):
        # One image in ten shows the face, and all vary in size, as any cache by shape would notice.
        corners = [(0 if i % 10 == 0 else 40, *rng.integers(12, size=3)) for i in range(count)]
        return sum(len(find_faces(small[top + a :, b : 64 - c])) for top, a, b, c in corners)

    count_faces(1000)
    before = measure_resident_megabytes()
    assert count_faces(9000) > 800
    assert measure_resident_megabytes() - before < 10
