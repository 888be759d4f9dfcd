"""Small videos, in which a white square moves one step to the right in each frame."""

import itertools
from fractions import Fraction

import av
import numpy as np

FRAMES = 30
BOXES = [[2 * i, 8, 2 * i + 16, 24] for i in range(FRAMES)]


def pixels(number, size):
    image = np.random.default_rng(number).integers(48, size=(*size[::-1], 3), dtype="uint8")
    image[8:24, 2 * number : 2 * number + 16] = 255
    return image


def make(path, codec, *, times=range(FRAMES), rate=25, size=(96, 48), pix_fmt="yuv420p", **more):
    """`times` count in 1 / `rate`. `options` go to the encoder, `muxer` to the container, `prepare` gets the stream."""
    with av.open(f"file:{path}", "w", options=more.get("muxer")) as container:
        options = {"g": "10", "b": "300k"} | more.get("options", {})
        stream = container.add_stream(codec, rate, options, width=size[0], height=size[1], pix_fmt=pix_fmt)
        more.get("prepare", id)(stream)
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(pixels(number, size), "rgb24")
            frame.pts, frame.time_base = time, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def remux(source, path, first_packet, first_shown=0):
    """As `ffmpeg -ss ... -c copy`: an edit list hides the frames between the keyframe and the first one shown."""
    with av.open(source) as old, av.open(path, "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in itertools.islice(old.demux(), first_packet, FRAMES):
            shift = round(first_shown / old.streams.video[0].average_rate / packet.time_base)
            packet.stream, packet.pts, packet.dts = stream, packet.pts - shift, packet.dts - shift
            new.mux(packet)
    return path


def packet_starts(path):
    with av.open(path) as container:
        return [packet.pos for packet in container.demux() if packet.size and packet.pos is not None]


def shown(path):
    """The frames, the times at which they start and the last one ends, and the shape of a pixel."""
    with av.open(f"file:{path}") as container:
        frames = list(container.decode(video=0))
        starts = [(frame.pts - frames[0].pts) * frame.time_base for frame in frames]
        times = [*starts, starts[-1] + frames[-1].duration * frames[-1].time_base]
        ratio = container.streams.video[0].sample_aspect_ratio or 1
        return [frame.to_ndarray(format="rgb24") for frame in frames], times, ratio
