"""The data of the pretrained keypoint model: 300-W, WFLW and 300W-LP, all with 300-W's 68 points."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hogsvm import CNNDetector
from hogsvm.boxes import find_best_overlaps
from hogsvm.datasets import find_data_path, read_matlab_variable
from minicnn.frames import Frames
from minicnn.images import read_image_size
from minicnn.keypoints import Predictor, Samples, load_300w

WFLW_SOURCE = "https://wywu.github.io/projects/LAB/WFLW.html"
LP_SOURCE = "the authors' page for 3DDFA (Zhu, Lei, Liu, Shi and Li, 2016)"
WFLW_ATTRIBUTES = ("largepose", "expression", "illumination", "makeup", "occlusion", "blur")
# For each of 300-W's points, the nearest of WFLW's.
WFLW_INDICES = np.r_[0:33:2, 33:38, 42:47, 51:60, 60, 61, 63, 64, 65, 67, 68, 69, 71, 72, 73, 75, 76:96]
WFLW_NOSE_BASE = 57
WFLW_COORDINATE_COUNT = 2 * 98
NEIGHBOUR_COUNT = 5
RIDGE = 1e-4
MIN_MATCH_IOU = 0.3
MAX_FRONTAL_YAW = 20


@dataclass(frozen=True, eq=False, repr=False)
class WflwFaces(Samples):
    attributes: np.ndarray  # (N, 6): whether each of WFLW_ATTRIBUTES applies.


@dataclass(frozen=True, eq=False, repr=False)
class PosedFaces(Samples):
    poses: np.ndarray  # (N, 3): yaw, pitch and roll in degrees.


def compute_tight_boxes(points: np.ndarray) -> np.ndarray:
    return np.hstack([points.min(axis=1), points.max(axis=1) + 1])


def scale_boxes[Faces: Samples](faces: Faces, factor: float) -> Faces:
    return replace(faces, boxes=Frames.of_boxes(faces.boxes, 1).scaled(factor).boxes(1))


def concatenate_samples(*parts: Samples) -> Samples:
    arrays = (
        np.concatenate([getattr(part, name) for part in parts]) for name in ("boxes", "points", "groups")
    )
    return Samples([image for part in parts for image in part.images], *arrays)


def load_wflw_train(data: Path) -> WflwFaces:
    """WFLW's training faces, with their 98 points, in tight boxes."""
    name = "list_98pt_rect_attr_train_test/list_98pt_rect_attr_train.txt"
    rows = _read_wflw_rows(data, name, WFLW_COORDINATE_COUNT + 4 + len(WFLW_ATTRIBUTES))  # 4 are a box.
    return _build_wflw_faces(data, rows, np.array([row[-7:-1] for row in rows]) == "1")


def load_wflw_test(data: Path) -> WflwFaces:
    """The faces of WFLW's six test subsets, each once."""
    names = [f"list_98pt_test/list_98pt_test_{attribute}.txt" for attribute in WFLW_ATTRIBUTES]
    subsets = [_read_wflw_rows(data, name, WFLW_COORDINATE_COUNT) for name in names]
    rows, members = sorted(set().union(*subsets)), list(map(set, subsets))
    return _build_wflw_faces(data, rows, np.array([[row in subset for subset in members] for row in rows]))


def fit_wflw_conversion(faces: WflwFaces, predictor: Predictor) -> np.ndarray:
    """Fit the matrix (68, 98) that converts WFLW's points to 300-W's, which lie slightly elsewhere.

    Each point is its nearest counterpart, plus a combination of the vectors from there to a few neighbours.
    The coefficients reproduce the predictor's points on the easy faces, which have no attribute.
    """
    easy = faces[~faces.attributes.any(axis=1)]
    sizes = np.ptp(easy.points, axis=1).mean(axis=1)[:, None, None]
    sources, targets = easy.points / sizes, predictor.predict_samples(easy) / sizes
    matrix = np.zeros((len(WFLW_INDICES), sources.shape[1]))
    for row, index in enumerate(WFLW_INDICES):
        vectors = sources - sources[:, index, None]
        nearest = np.argsort(np.linalg.norm(vectors, axis=2).mean(axis=0))[1 : NEIGHBOUR_COUNT + 1]
        neighbours = np.union1d(nearest, WFLW_NOSE_BASE)  # The outline's own points are nearly collinear.
        design = vectors[:, neighbours].swapaxes(1, 2).reshape(-1, len(neighbours))
        gram = design.T @ design + RIDGE * len(design) * np.eye(len(neighbours))
        matrix[row, neighbours] = np.linalg.solve(
            gram, design.T @ (targets[:, row] - sources[:, index]).ravel()
        )
        matrix[row, index] += 1 - matrix[row].sum()
    return matrix


def load_300w_lp(data: Path) -> PosedFaces:
    """The views that 300W-LP synthesizes from AFW. Each is in the group that `load_300w` gives its source."""
    root = find_data_path(data, "300W-LP", LP_SOURCE, "300W_LP")
    images = sorted((root / "AFW").glob("*.jpg"))
    if not images:
        raise FileNotFoundError(f"{root / 'AFW'} holds no JPEG file; expected the views of 300W-LP.")
    label_files = [root / "landmarks" / "AFW" / f"{image.stem}_pts.mat" for image in images]
    points = np.array([read_matlab_variable(file, "pts_2d") for file in label_files], float) - 1
    poses = np.array([read_matlab_variable(image.with_suffix(".mat"), "Pose_Para")[0] for image in images])
    groups = np.array([f"afw/{image.stem.split('_')[1]}" for image in images])
    return PosedFaces(images, compute_tight_boxes(points), points, groups, np.degrees(poses[:, [1, 0, 2]]))


def remove_label_offset(faces: PosedFaces, predictor: Predictor) -> PosedFaces:
    """300W-LP's points are all about a pixel from 300-W's. Measure that on frontal views, and subtract it."""
    frontal = faces[np.abs(faces.poses[:, 0]) < MAX_FRONTAL_YAW]
    offset = np.median(frontal.points - predictor.predict_samples(frontal), axis=(0, 1))
    return replace(faces, points=faces.points - offset)


@dataclass(frozen=True)
class FaceData:
    w300: Samples
    wflw: WflwFaces
    views: PosedFaces


def load_challenging_faces(data: Path) -> Samples:
    """The 135 faces of iBUG, which dlib's two files list beside their mirror images."""
    faces = concatenate_samples(load_300w(data, "course_train"), load_300w(data, "course_test"))
    paths = list(map(Path, faces.images))
    return faces[[path.parent.name == "ibug" and not path.stem.endswith("_mirror") for path in paths]]


def load_training_data(data: Path) -> tuple[FaceData, FaceData, np.ndarray]:
    """Return the training faces, the held-out ones, and the conversion of WFLW's points.

    A view's source face is on the same side of the split as the view.
    """
    w300, wflw, predictor = load_300w(data, "standard_train"), load_wflw_train(data), Predictor.pretrained()
    conversion = fit_wflw_conversion(wflw, predictor)
    wflw, held_out_wflw = replace(wflw, points=conversion @ wflw.points).split(0.1)
    views, held_out_views = remove_label_offset(load_300w_lp(data), predictor).split(0.15)
    is_held_out = np.isin(w300.groups, w300.split(0.04)[1].groups) & ~np.isin(w300.groups, views.groups)
    is_held_out |= np.isin(w300.groups, held_out_views.groups)
    held_out = FaceData(w300[is_held_out], held_out_wflw, held_out_views)
    return FaceData(w300[~is_held_out], wflw, views), held_out, conversion


def sample_negative_boxes(images: list[Path], count: int, seed: int) -> Samples:
    """Random squares in images without faces. Their points are NaN."""
    rng = np.random.default_rng(seed)
    selected = [images[index] for index in rng.integers(len(images), size=count)]
    extents = np.array([read_image_size(image)[::-1] for image in selected])
    sides = extents.min(axis=1, keepdims=True) * rng.uniform(0.1, 0.7, (count, 1))
    corners = rng.random((count, 2)) * (extents - sides)
    boxes, points = np.hstack([corners, corners + sides]), np.full((count, 68, 2), np.nan)
    return Samples(selected, boxes, points, np.array(list(map(str, selected))))


def use_detected_boxes[Faces: Samples](faces: Faces) -> tuple[Faces, np.ndarray]:
    """Replace each box by the face detector's. Also returns which faces it found; the others keep theirs."""
    detector, tight_boxes = CNNDetector.pretrained(), compute_tight_boxes(faces.points)
    boxes, is_found = faces.boxes.copy(), np.zeros(len(faces), bool)
    for rows in map(np.array, faces.group_rows_by_image()):
        min_size = (tight_boxes[rows, 2:] - tight_boxes[rows, :2]).min() / 4  # For speed.
        detections, _ = detector.detect(faces.images[rows[0]], min_size=max(min_size, 8))
        matches, overlaps = find_best_overlaps(tight_boxes[rows], detections)
        is_found[rows] = is_match = overlaps >= MIN_MATCH_IOU
        boxes[rows[is_match]] = detections[matches[is_match]]
    return replace(faces, boxes=boxes), is_found


def _read_wflw_rows(data: Path, name: str, number_count: int) -> list[tuple[str, ...]]:
    """Return the fields of each line: `number_count` numbers, and then an image's path."""
    path = find_data_path(data, "WFLW's labels", WFLW_SOURCE, f"WFLW_annotations/{name}")
    rows = [tuple(line.split()) for line in path.read_text("utf-8-sig").splitlines()]
    for line_number, row in enumerate(rows, 1):
        if row and len(row) != number_count + 1:
            raise ValueError(
                f"{path}, line {line_number} has {len(row)} fields; expected {number_count} numbers and a "
                "path, separated by spaces."
            )
    if not any(rows):
        raise ValueError(f"{path} is empty; expected one line for each face.")
    return [row for row in rows if row]


def _build_wflw_faces(data: Path, rows: list[tuple[str, ...]], attributes: np.ndarray) -> WflwFaces:
    directory = find_data_path(data, "WFLW's images", WFLW_SOURCE, "WFLW_images")
    points = np.array([row[:WFLW_COORDINATE_COUNT] for row in rows], float).reshape(-1, 98, 2)
    names = [row[-1] for row in rows]
    images = [directory / name for name in names]
    return WflwFaces(images, compute_tight_boxes(points), points, np.array(names), attributes)
