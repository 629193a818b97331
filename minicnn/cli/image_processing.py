"""The commands' loop over input images and videos, which prints JSON lines and saves drawings."""

import itertools
import json
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
lazy from concurrent.futures import ThreadPoolExecutor

import numpy as np

from minicnn.cli.files import FailureLog, create_output_file, expand_inputs, show_file_progress
from minicnn.cli.runner import USER_ERRORS, print_result
from minicnn.images import ImageLike, iter_frames, list_image_files
from minicnn.images.decoding import open_image
from minicnn.kernels.runtime.thread_pool import THREAD_COUNT
from minicnn.video import VideoFrame, is_video, iter_video_frames, select_output_suffix, write_video
lazy from minicnn.drawing import draw

DRAWING_COMMENT = b"Drawn by minicnn"  # The JPEG comment that distinguishes our drawings from other images.
MAX_CONCURRENT_FILES = 4  # More would only wait for the GIL, and each holds an image in memory.
JSON_DIGITS = {"box": 2, "score": 4, "keypoints": 2, "keypoint_uncertainty": 2, "head_pose": 2, "track_id": 0}


class Detections(NamedTuple):
    """The objects in one image, with a column for each key of JSON_DIGITS."""

    boxes: np.ndarray
    scores: np.ndarray | None = None
    keypoints: np.ndarray | None = None
    keypoint_uncertainty: np.ndarray | None = None
    head_poses: np.ndarray | None = None
    track_ids: np.ndarray | None = None

    def to_json(self) -> list[dict[str, Any]]:
        lists = {
            name: (values.astype(float).round(digits) if digits else values).tolist()
            for (name, digits), values in zip(JSON_DIGITS.items(), self, strict=True)
            if values is not None
        }
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


type Detect = Callable[[ImageLike], Detections]
type FrameResults = Iterator[tuple[int | None, ImageLike, Detections]]


def process_images(
    inputs: Iterable[Path],
    detect: Detect,
    key: str,
    output_directory: Path | None,
    labelled: Mapping[Path, Detect] | None = None,
    create_tracker: Callable[[], Detect] | None = None,
) -> int:
    """Print a JSON line with the objects under `key` for each image or frame, and return the exit status.

    Drawings go into `output_directory`. A file in `labelled` is processed by its own function, and only its
    first frame, which is the labelled one. Each video gets a function from `create_tracker`, or uses
    `detect`. An invalid file gets a message, and makes the status 1.
    """
    log = FailureLog()

    def list_directory(directory: Path) -> list[Path]:
        files = list_image_files(directory, log.report)
        return [file for file in files if not _is_drawing(file, output_directory)]

    def detect_frames(path: Path) -> FrameResults:
        detect_labelled = (labelled or {}).get(path)
        for frame, image in iter_frames(path) if detect_labelled is None else [(None, path)]:
            yield frame, image, (detect_labelled or detect)(image)

    paths = [path for path, _ in expand_inputs(inputs, list_directory, log)]
    if output_directory is not None:
        output_directory.mkdir(parents=True, exist_ok=True)
    counters: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
    results = _start_concurrently([detect_frames(path) for path in paths if not is_video(path)])
    for path in show_file_progress(paths):
        with log.catch_errors(path):
            if is_video(path):
                _process_video(path, create_tracker() if create_tracker else detect, key, output_directory)
                continue
            for frame, image, detections in next(results):
                _print_line(path, {} if frame is None else {"frame": frame}, key, detections)
                if output_directory is not None:
                    stem = f"{path.stem}_{key}" if frame is None else f"{path.stem}_frame{frame}_{key}"
                    save_drawing(image, detections, output_directory, stem, counters[stem])
    return log.exit_status


def save_drawing(
    image: ImageLike,
    detections: Detections,
    output_directory: Path,
    stem: str,
    numbers: Iterator[int] | None = None,
) -> Path:
    """Save a drawing as `stem.jpg` or the next name of `create_output_file`, and return its path."""
    drawing = draw(image, detections.boxes, detections.keypoints)
    with create_output_file(output_directory / f"{stem}.jpg", numbers) as target:
        drawing.save(target, "JPEG", quality=92, comment=DRAWING_COMMENT)
    return target


def _start_concurrently(files: list[FrameResults]) -> Iterator[FrameResults]:
    """Yield the files in order, while threads compute the first result of the next few.

    Decoding and the Python between the kernels use one core, so whole images in parallel scale best.
    """

    def compute_first(results: FrameResults) -> FrameResults:
        try:
            return itertools.chain([next(results)], results)
        except USER_ERRORS as error:
            return _raise_on_iteration(error)

    if (thread_count := min(THREAD_COUNT, MAX_CONCURRENT_FILES, len(files))) <= 1:
        yield from files
        return
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(compute_first, files, buffersize=2 * thread_count)


def _raise_on_iteration(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


def _process_video(path: Path, detect: Detect, key: str, output_directory: Path | None) -> None:
    def process_frames() -> Iterator[VideoFrame]:
        for index, frame in enumerate(iter_video_frames(path, progress=sys.stderr.isatty())):
            detections = detect(frame.pixels)
            _print_line(path, {"frame": index, "time": round(frame.time, 4)}, key, detections)
            if output_directory is not None:
                yield frame._replace(
                    pixels=np.asarray(draw(frame.pixels, detections.boxes, detections.keypoints))
                )

    if output_directory is None:
        deque(process_frames(), maxlen=0)
        return
    with create_output_file(output_directory / f"{path.stem}_{key}{select_output_suffix(path)}") as target:
        write_video(target, process_frames(), path)


def _print_line(path: Path, position: dict[str, Any], key: str, detections: Detections) -> None:
    print_result(json.dumps({"file": str(path), **position, key: detections.to_json()}))


def _is_drawing(path: Path, directory: Path | None) -> bool:
    if directory is None or path.suffix != ".jpg" or path.parent.resolve() != directory.resolve():
        return False
    try:
        with open_image(path) as image:
            return image.info.get("comment") == DRAWING_COMMENT
    except USER_ERRORS:  # It is reported when it is processed.
        return False
