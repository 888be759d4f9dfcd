"""`tvm-vision detect` on videos."""

import io
import signal
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

from tests.commands import bright_part, contents, strict_json
from tests.disks import full_disk
from tests.videos import BOXES, FRAMES, make, packet_starts, remux, shown
from tvm_vision.cli import search
from tvm_vision.cli.video import Video

pytest_plugins = ["tests.commands"]

INDEX_FIRST = {"movflags": "faststart"}
OPEN_GOP = {"x264-params": "open-gop=1:scenecut=0:b-adapt=0"}
KINDS = {
    "h264.mp4": ("libx264", {"muxer": INDEX_FIRST}),
    "fragments.mp4": ("libx264", {"muxer": {"movflags": "frag_keyframe+empty_moov"}}),
    "h265.mov": ("libx265", {"muxer": INDEX_FIRST, "options": {"x265-params": "log-level=0", "preset": "ultrafast"}}),
    "h264.mkv": ("libx264", {}),
    "vp8.webm": ("libvpx", {"options": {"deadline": "realtime"}}),
    "live.webm": ("libvpx-vp9", {"options": {"deadline": "realtime"}, "muxer": {"live": "1"}}),
    "h264.flv": ("libx264", {}),
    "mjpeg.avi": ("mjpeg", {"pix_fmt": "yuvj420p"}),
    "h264.avi": ("libx264", {}),
    "h264.ts": ("libx264", {}),
    "h264.m2ts": ("libx264", {}),
    "mpeg2.mpg": ("mpeg2video", {}),
    "wmv2.wmv": ("wmv2", {}),
    "vp8.ogv": ("libvpx", {"options": {"deadline": "realtime"}, "muxer": {"page_duration": "1"}}),
}
WITHOUT_A_LENGTH = "live.webm", "h264.ts", "h264.m2ts", "mpeg2.mpg"
"""Cut between two packets, these are whole videos that are shorter."""


@pytest.fixture(scope="module", params=KINDS)
def clip(request, tmp_path_factory):
    codec, settings = KINDS[request.param]
    return make(tmp_path_factory.mktemp("clips") / request.param, codec, **settings)


def boxes(lines):
    return [line["detections"][0]["box"] for line in lines]


def test_a_whole_video_gives_every_frame_and_a_copy_with_its_timing(detect_with, clip, tmp_path):
    status, lines, errors = detect_with(clip, "-o", tmp_path)
    assert (status, errors, boxes(lines)) == (0, [], BOXES)
    assert [line["frame"] for line in lines] == list(range(FRAMES))
    frames, times, _ = shown(tmp_path / f"{clip.stem}.detections.mp4")
    assert times == [Fraction(i, 25) for i in range(FRAMES + 1)]
    assert all((frame[..., 1] - frame[..., 0].astype(int)).max() > 100 for frame in frames)


@pytest.mark.parametrize("kind", ["half", "cut between packets", "zeros to the end", "a hole near the end"])
def test_a_damaged_video_gives_the_frames_so_far_and_one_line(detect_with, clip, tmp_path, kind):
    if kind == "cut between packets" and clip.name in WITHOUT_A_LENGTH:
        kind = "half"
    data = clip.read_bytes()
    starts = packet_starts(clip)
    late = starts[-3]
    (path := tmp_path / clip.name).write_bytes(
        {
            "half": data[: len(data) // 2 | 1],
            "cut between packets": data[:late],
            "zeros to the end": data[:late].ljust(len(data), b"\0"),
            "a hole near the end": data[: late - 64] + bytes(512) + data[late + 448 :],
        }[kind]
    )
    status, lines, errors = detect_with(path, "-o", tmp_path)
    assert (status, errors) == (
        1,
        [f"tvm-vision: {path}: damaged or cut off: {len(lines)} of its frames could be read"],
    )
    assert boxes(lines[:5]) == BOXES[:5]
    assert len(shown(tmp_path / f"{clip.stem}.detections.mp4")[0]) == len(lines)


def test_one_changed_bit_shows_in_a_checksum(detect_with, tmp_path):
    path = make(tmp_path / "a.mkv", "rawvideo", times=range(5))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    assert detect_with(path)[0] == 1


def _joined(folder):
    parts = [make(folder / "part.ts", "libx264", size=size).read_bytes() for size in ((96, 48), (80, 64))]
    (folder / "joined.ts").write_bytes(b"".join(parts))
    return folder / "joined.ts"


def _begun_midway(folder):
    path = make(folder / "midway.ts", "libx264", options={"x264-params": "scenecut=0"})
    path.write_bytes(path.read_bytes()[packet_starts(path)[4] :])
    return path


def _with_a_trailer(folder):
    path = make(folder / "phone.mp4", "libx264")
    path.write_bytes(path.read_bytes() + b"Data that a phone appends")
    return path


def _latin1_title(folder):
    path = make(folder / "old.avi", "mpeg4", prepare=lambda stream: stream.container.metadata.update(title="cafe"))
    path.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    return path


def _cut_at_an_open_gop(folder):
    source = make(folder / "a.mp4", "libx264", options=OPEN_GOP)
    with av.open(source) as container:
        keyframes = [i for i, packet in enumerate(container.demux()) if packet.is_keyframe]
    return remux(source, folder / "cut.mp4", keyframes[1], 14)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda folder: remux(make(folder / "a.mp4", "libx264"), folder / "cut.mp4", 0, 9), BOXES[9:]),
        (_cut_at_an_open_gop, BOXES[14:]),
        (lambda folder: make(folder / "dropped.avi", "mpeg4", times=range(0, 90, 3)), BOXES),
        (lambda folder: make(folder / "tcp:é %d.MP4", "libx264", times=[0]), BOXES[:1]),
        (_joined, BOXES * 2),
        (_begun_midway, BOXES[10:]),
        (_with_a_trailer, BOXES),
        (_latin1_title, BOXES),
    ],
)
def test_an_unusual_video_is_not_called_damaged(detect_with, tmp_path, monkeypatch, build, expected):
    monkeypatch.chdir(tmp_path)
    path = build(tmp_path)
    status, lines, errors = detect_with(path.name, "-o", ".")
    assert (status, errors, boxes(lines)) == (0, [], expected)
    assert len(shown(tmp_path / f"{path.stem}.detections.mp4")[0]) == len(expected)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("variable.mp4", {"times": [0, 1, 2, 30, 31, 500, 505], "rate": 100, "options": {"bf": "0"}}),
        ("variable.mkv", {"times": [0, 1, 2, 30, 31, 500, 505], "rate": 100}),
        ("fast.mp4", {"rate": Fraction(119_873, 1000)}),
        ("time-lapse.mp4", {"rate": Fraction(1, 60)}),
        ("odd.mp4", {"size": (65, 49), "pix_fmt": "yuv444p", "times": range(9)}),
        ("anamorphic.mp4", {"prepare": lambda s: setattr(s.codec_context, "sample_aspect_ratio", Fraction(4, 3))}),
    ],
)
def test_the_copy_has_the_timing_size_and_colors_of_the_input(detect_with, tmp_path, name, settings):
    path = make(tmp_path / name, "libx264", **settings)
    assert detect_with(path, "-o", tmp_path, find=lambda _: [])[0] == 0
    (frames, *timing), (expected_frames, *expected) = shown(tmp_path / f"{path.stem}.detections.mp4"), shown(path)
    assert timing == expected
    assert np.abs(np.array(frames, int) - expected_frames).mean() < 8


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_video_is_rotated_as_a_player_does(detect_with, tmp_path, degrees, mirrored):
    def prepare(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    path = make(tmp_path / "phone.mp4", "libx264", times=range(2), prepare=prepare)
    expected = np.rot90(shown(path)[0][1], degrees // 90)[:, :: -1 if mirrored else 1]
    box = bright_part(expected)[0].box
    assert boxes(detect_with(path, "-o", tmp_path)[1])[1] == box
    assert shown(tmp_path / "phone.detections.mp4")[0][1].shape == expected.shape


@pytest.mark.parametrize("standard", ["bt709", "bt470bg"])
def test_colors_follow_the_matrix_that_a_video_names(detect_with, tmp_path, standard):
    color, space = [200, 40, 90], {"bt709": "ITU709", "bt470bg": "ITU601"}[standard]
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, {"colorspace": standard}, width=32, height=32)
        frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), color, "uint8"), "rgb24")
        container.mux([*stream.encode(frame.reformat(format="yuv420p", dst_colorspace=space)), *stream.encode(None)])
    detect_with(tmp_path / "a.mp4", "-o", tmp_path)
    for name in ("a.mp4", "a.detections.mp4"):
        with Video(tmp_path / name, 32 * 32 * 4) as video:
            np.testing.assert_allclose(next(iter(video)).pixels[9, 9], color, atol=5)


def test_a_failed_run_leaves_the_earlier_copy(detect_with, tmp_path):
    def terminated_midway(image):
        if bright_part(image)[0].box == BOXES[-2]:
            signal.raise_signal(signal.SIGTERM)
        return []

    path, out = make(tmp_path / "a.mkv", "libx264"), tmp_path / "out"
    arguments = path, "-o", out, "--coco", out / "r.json"
    assert detect_with(*arguments)[0] == 0
    before = contents(out)
    assert [result["image_id"] for result in strict_json(before["r.json"])][:2] == ["a.mkv#0", "a.mkv#1"]
    assert (detect_with(*arguments, find=terminated_midway)[0], contents(out)) == (143, before)
    for capacity in (10, 2000, len(before["a.detections.mp4"]) - 500):  # The last fails in the index, at the end.
        with full_disk(capacity):
            status, _, errors = detect_with(*arguments[:3])
        assert (status, errors) == (1, [f"tvm-vision: {path}: cannot write its copy to {out}: File too large"])
        assert contents(out) == before
    assert detect_with(*arguments[:3], find=lambda _: [])[0] == 0
    after = contents(out)
    assert (after.keys() == before.keys(), after == before) == (True, False)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert (detect_with(*arguments[:3])[0], contents(out)) == (1, after)


def test_other_files_are_named(detect_with, tmp_path, monkeypatch):
    (tmp_path / "text.mp4").write_text("no video")
    (tmp_path / "empty.avi").touch()
    with av.open(tmp_path / "sound.mkv", "w") as container:
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 800), "int16"), layout="mono")
        frame.rate = 8000
        container.mux(container.add_stream("pcm_s16le", 8000, layout="mono").encode(frame))
    make(tmp_path / "large.mp4", "libx264")
    monkeypatch.setattr(search, "MAX_PIXELS", 1000)
    causes = {
        "text.mp4": "not a video",
        "empty.avi": "not a video",
        "sound.mkv": "not a video: it has no video stream",
        "missing.mov": "No such file",
        "large.mp4": "its frames are larger than the limit of 1,000 pixels",
    }
    status, lines, errors = detect_with(*(tmp_path / name for name in causes), "-o", tmp_path / "out")
    assert (status, lines, contents(tmp_path / "out")) == (1, [], {})
    for (name, cause), error in zip(causes.items(), errors, strict=True):
        assert f"{name}: {cause}" in error


def test_a_video_needs_the_extra(detect_with, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "tvm_vision.cli.video")
    assert detect_with("a.mp4")[2] == ["tvm-vision: a.mp4: reading a video needs the video extra: pip install av"]


def test_a_terminal_shows_the_progress_through_a_video(detect_with, tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    detect_with(make(tmp_path / "a.mp4", "libx264"))
    assert ("0/1 " in terminal.getvalue(), f"0/{FRAMES} " in terminal.getvalue()) == (True, True)
