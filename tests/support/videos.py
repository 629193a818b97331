from fractions import Fraction

import numpy as np
import pytest


def write_test_video(path, frames, rate=10, rotation=0, hflip=False, audio=False, times=None, aspect=1):
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as container:
        container.metadata["location"] = "+48.8577+002.2950/"
        stream = container.add_stream(container.default_video_codec, rate)
        stream.cctx.height, stream.cctx.width, _ = frames[0].shape
        stream.cctx.bit_rate, stream.cctx.sample_aspect_ratio = 4_000_000, Fraction(aspect)
        if frames[0].shape[0] % 2:
            stream.cctx.pix_fmt = "yuv444p"
        if rotation or hflip:
            stream.set_display_rotation(rotation, hflip)
        sound = container.add_stream("aac", 8000, layout="mono") if audio else None
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = index if times is None else times[index], Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if sound:
            samples = np.sin(np.arange(8000 * len(frames) // rate, dtype=np.float32))[None]
            frame = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
            frame.sample_rate, frame.pts = 8000, 0
            container.mux([*sound.encode(frame), *sound.encode()])
    return path
