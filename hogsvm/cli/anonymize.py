"""`hogsvm anonymize`: copies of images and videos, with their faces covered and without their metadata."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from hogsvm.boxes import check_threshold
from hogsvm.faces.anonymization import anonymize_faces, anonymize_frames
from minicnn.cli.files import FailureLog, create_output_file, expand_inputs, show_file_progress
from minicnn.cli.runner import print_result
from minicnn.images import IMAGE_SUFFIXES, iter_frames, list_image_files
from minicnn.images.decoding import open_image
from minicnn.video import VIDEO_SUFFIXES, is_video, iter_video_frames, select_output_suffix, write_video

QUALITY = 95
# An MPO's further images show the same faces, so only its first is kept, as a JPEG.
OUTPUT_FORMATS = {"MPO": "JPEG"} | {
    name: name for name in ("AVIF", "BMP", "GIF", "HEIF", "JPEG", "JPEG2000", "PNG", "TIFF", "WEBP")
}
LOSSY_FORMATS = {"AVIF", "HEIF", "JPEG", "WEBP"}


def anonymize_files(inputs: Iterable[Path], output_directory: Path, threshold: float) -> int:
    """Write a copy of each file, at its path relative to its input directory. Returns the exit status."""
    check_threshold(threshold)
    log, output_root = FailureLog(), output_directory.resolve()

    def list_directory(directory: Path) -> list[Path]:
        files = list_image_files(directory, log.report, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
        if directory.resolve().is_relative_to(output_root):
            return files
        return [file for file in files if not file.resolve().is_relative_to(output_root)]  # Earlier outputs.

    files = expand_inputs(inputs, list_directory, log)
    output_directory.mkdir(parents=True, exist_ok=True)
    counters: defaultdict[Path, Iterator[int]] = defaultdict(lambda: itertools.count(1))
    for path, name in show_file_progress(files):
        with log.catch_errors(path):
            write_copy = _anonymize_video if is_video(path) else _anonymize_image
            print_result(f"Wrote {write_copy(path, output_directory / name, counters[name], threshold)}")
    return log.exit_status


def _anonymize_video(path: Path, output: Path, numbers: Iterator[int], threshold: float) -> Path:
    frames = anonymize_frames(iter_video_frames(path, progress=sys.stderr.isatty()), threshold)
    with create_output_file(output.with_suffix(select_output_suffix(path)), numbers) as target:
        write_video(target, frames, path)
    return target


def _anonymize_image(path: Path, output: Path, numbers: Iterator[int], threshold: float) -> Path:
    with open_image(path) as file:
        image_format = OUTPUT_FORMATS.get(str(file.format))
        # Only what the colours and the playback depend on is copied. Another mode's profile does not fit RGB.
        names = ["loop", "icc_profile"] if file.mode in ("RGB", "RGBA", "P") else ["loop"]
        options: dict[str, Any] = {name: file.info[name] for name in names if name in file.info}
    frames, durations = [], []
    for _, image in iter_frames(path):
        frames.append(anonymize_faces(image, threshold))
        durations.append(image.info.get("duration", 0) if isinstance(image, Image.Image) else 0)
    if len(frames) > 1:
        options |= {"save_all": True, "append_images": frames[1:], "duration": durations}
    if image_format in LOSSY_FORMATS:
        options["quality"] = QUALITY
    with create_output_file(output if image_format else output.with_suffix(".png"), numbers) as target:
        frames[0].save(target, image_format or "PNG", **options)
    return target
