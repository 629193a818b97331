"""Reading and writing video files with PyAV, which the `video` extra installs. Frames are streamed."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minicnn.images.decoding import check_pixel_count
from minicnn.progress import create_progress_bar

WRITABLE_SUFFIXES = {".m4v", ".mkv", ".mov", ".mp4", ".webm"}
VIDEO_SUFFIXES = WRITABLE_SUFFIXES | {
    ".3gp",
    ".avi",
    ".flv",
    ".m2ts",
    ".mpeg",
    ".mpg",
    ".mts",
    ".ogv",
    ".wmv",
}
DEFAULT_RATE = 25
TIME_BASE = Fraction(1, 90_000)
ENCODER_OPTIONS = {
    "h264": {"crf": "20", "preset": "veryfast"},
    "vp9": {"crf": "28", "b": "0", "deadline": "realtime", "cpu-used": "6"},
}
BT709, LIMITED_RANGE = 1, 1  # FFmpeg's codes.


class VideoFrame(NamedTuple):
    """One frame of a video.

    Attributes:
        pixels: uint8 RGB (H, W, 3), upright as a player shows it.
        time: In seconds from the start of the file.
        pixel_aspect: A pixel's displayed width divided by its height. It is 1 except in anamorphic video.
    """

    pixels: np.ndarray
    time: float
    pixel_aspect: Fraction = Fraction(1)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def select_output_suffix(path: Path) -> str:
    """The suffix for an edited copy of a video. Matroska holds the audio of any other container."""
    return path.suffix if path.suffix.lower() in WRITABLE_SUFFIXES else ".mkv"


def iter_video_frames(path: str | os.PathLike, *, progress: bool = False) -> Iterator[VideoFrame]:
    """Decode a video's frames one at a time, rotated and flipped as its metadata says.

    Args:
        path: A video file in any format that FFmpeg reads.
        progress: Whether to show a progress bar.

    Raises:
        ImportError: If PyAV, from the `video` extra, is not installed.
        OSError: If the file is missing or corrupt, or has no video stream.
    """
    with _open_container(path, "r") as container:
        stream = _get_video_stream(container, path)
        stream.cctx.thread_type = "AUTO"
        start, rate = _get_start_time(container), float(stream.guessed_rate or DEFAULT_RATE)
        aspect = _as_fraction(stream.sample_aspect_ratio or 1)
        frames = create_progress_bar(
            container.decode(stream), Path(path).name, stream.frames or None, False, disable=not progress
        )
        for index, frame in enumerate(frames):
            check_pixel_count(frame.height, frame.width)
            pixels, is_transposed = _convert_to_upright_pixels(frame)
            time = index / rate if frame.time is None else frame.time - start
            yield VideoFrame(pixels, time, 1 / aspect if is_transposed else aspect)


def write_video(path: str | os.PathLike, frames: Iterable[VideoFrame], source: str | os.PathLike) -> None:
    """Encode the edited frames of a video, with a copy of its audio and none of its other streams or tags.

    Args:
        path: The file to write or replace: .mp4, .m4v, .mov or .mkv for H.264, or .webm for VP9.
        frames: The frames, in the order of their times.
        source: The video that they came from.

    Raises:
        ImportError: If PyAV, from the `video` extra, is not installed.
        OSError: If `source` cannot be read, or `path` cannot be written.
        ValueError: If `path` has another suffix, or is `source`, or there are no frames.
    """
    if Path(path).suffix.lower() not in WRITABLE_SUFFIXES:
        raise ValueError(f"path is {os.fspath(path)}; expected a suffix from {sorted(WRITABLE_SUFFIXES)}.")
    if Path(path).exists() and Path(path).samefile(source):
        raise ValueError(f"path is {os.fspath(path)}, which is the source; expected another file.")
    frames = iter(frames)
    if (first := next(frames, None)) is None:
        raise ValueError(f"There are no frames of {os.fspath(source)} to write.")
    with _open_container(source, "r") as original, _open_container(path, "w") as container:
        stream = _add_video_stream(container, _get_video_stream(original, source), first)
        audio, pts = _AudioCopier(original, container), -1
        for frame in itertools.chain([first], frames):
            audio.copy_until(frame.time)
            pts = max(pts + 1, round(frame.time / TIME_BASE))
            container.mux(stream.encode(_convert_to_encoder_frame(frame.pixels, pts, stream.cctx)))
        container.mux(stream.encode())
        audio.copy_until(math.inf)


class _AudioCopier:
    """Copies audio packets in step with the video, since a muxer would otherwise buffer a whole stream."""

    def __init__(self, source: Any, target: Any) -> None:
        self.target, self.start = target, _get_start_time(source)
        streams = source.streams.audio
        self.copies = {stream.index: target.add_stream_from_template(stream) for stream in streams}
        self.packets = source.demux(streams) if streams else iter(())
        self.copied_time = -math.inf

    def copy_until(self, time: float) -> None:
        while self.copied_time < time and (packet := next(self.packets, None)) is not None:
            if packet.dts is None:  # The demuxer ends each stream with an empty packet.
                continue
            shift = round(self.start / float(packet.time_base))
            packet.pts, packet.dts = (
                (packet.dts if packet.pts is None else packet.pts) - shift,
                packet.dts - shift,
            )
            self.copied_time = packet.dts * float(packet.time_base)
            packet.stream = self.copies[packet.stream_index]
            self.target.mux(packet)


def _import_av() -> Any:
    try:
        import av
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            "Video needs PyAV, which the `video` extra installs: pip install av"
        ) from None
    return av


@contextmanager
def _open_container(path: str | os.PathLike, mode: str) -> Iterator[Any]:
    av = _import_av()
    try:
        # FFmpeg would take a relative path with a colon for a URL, and would follow the URLs in a playlist.
        with av.open(str(Path(path).absolute()), mode, options={"protocol_whitelist": "file"}) as container:
            yield container
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise
        action = "read" if mode == "r" else "write"
        raise OSError(f"Cannot {action} the video {os.fspath(path)}: {error.strerror}.") from error


def _get_video_stream(container: Any, path: str | os.PathLike) -> Any:
    if (stream := container.streams.best("video")) is None:
        raise OSError(f"{os.fspath(path)} has no video stream that can be decoded.")
    return stream


def _get_start_time(container: Any) -> float:
    return max(0, container.start_time or 0) / _import_av().time_base


def _as_fraction(ratio: Any) -> Fraction:
    return Fraction(ratio.numerator, ratio.denominator)


def _convert_to_upright_pixels(frame: Any) -> tuple[np.ndarray, bool]:
    """Also returns whether the axes were swapped. The display matrix maps (x, y) to (ax + cy, bx + dy)."""
    pixels = frame.to_ndarray(format="rgb24", src_color_range=frame.color_range)
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels, False
    a, b, _, c, d, *_ = np.frombuffer(matrix, np.int32).tolist()
    if is_transposed := abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]), is_transposed


def _add_video_stream(container: Any, original: Any, first: VideoFrame) -> Any:
    codec = container.default_video_codec
    stream = container.add_stream(codec, original.guessed_rate or DEFAULT_RATE, ENCODER_OPTIONS.get(codec))
    encoder, (height, width, _) = stream.cctx, first.pixels.shape
    encoder.width, encoder.height, encoder.time_base = width, height, TIME_BASE
    encoder.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"  # Subsampling needs even sides.
    encoder.sample_aspect_ratio = first.pixel_aspect
    encoder.colorspace, encoder.color_range = BT709, LIMITED_RANGE
    # The RGB values still have the source's primaries and transfer curve, which matters for HDR.
    encoder.color_primaries, encoder.color_trc = original.cctx.color_primaries, original.cctx.color_trc
    return stream


def _convert_to_encoder_frame(pixels: np.ndarray, pts: int, encoder: Any) -> Any:
    frame = _import_av().VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
    frame = frame.reformat(
        encoder.width, encoder.height, encoder.pix_fmt, dst_colorspace="ITU709", dst_color_range=LIMITED_RANGE
    )
    frame.pts, frame.time_base = pts, TIME_BASE
    return frame
