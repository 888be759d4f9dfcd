"""The steps that the detectors share: identifying a layout, and moving images and results."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvm_vision as tv
from tests.simulated_gpu import gpu  # noqa: F401
from tests.yolo_models import BOX, POINTS, R, final, planted
from tvm_vision.detect.onnx_model.device_arrays import Stream
from tvm_vision.families import Claims, cuda, identify, preprocess, rows_read, staging, to_host, to_place
from tvm_vision.families.preprocessing import Rows
from tvm_vision.families.yolo_layouts import rows_of


def _with(output, column, values):
    output[..., column] = values
    return output


_EIGHTY = (0.9, *[0] * 79)
_RAW = planted((0.5, 0.5, 1, 1, 0.9, 0.9)) / np.float32([30, 30, 12, 12, 1, 1])
_QUERIES = planted((*R, 0.9, 0.1), count=300) / np.float32([64] * 4 + [1, 1])


@pytest.mark.parametrize(
    ("output", "claims", "expected"),
    [
        (_RAW, {}, ("yolox", 1)),
        (planted((*R, 0.9, 0.9)), {}, ("yolox-decoded", 1)),
        (planted((*R, 0.9, 0)), {"classes": 1}, ("yolox-decoded", 1)),
        (_with(planted((*R, 0, 0, 0)), 6, 0.4), {}, ("yolox-decoded", 2)),
        (_with(planted((*R, 1, 0.9, 0)), 4, 1), {}, ("yolov6", 2)),
        (planted((*R, 0.9, 0.9), count=252), {}, ("yolov5", 1)),
        (planted((*R, 0.9, 0.9), count=255), {}, ("yolov5", 1)),
        (_with(planted((*R, 0.9, 0)), 5, 0), {"classes": 2}, ("yolov8", 2)),
        (planted((*R, 0, 1)) * (np.arange(84) == 10)[:, None], {"classes": 2}, ("yolov8", 2)),
        (planted((*R, 0.9, 0)), {"family": "yolov8"}, ("yolov8", 2)),
        (planted((*R, 0.9), count=340).mT, {}, ("yolov8", 1)),
        (planted((*R, 0.9), count=99).mT, {"family": "yolov8"}, ("yolov8", 1)),
        (planted((*R, *_EIGHTY)).mT, {}, ("yolov8", 80)),
        (planted((*R, *_EIGHTY)), {"classes": 80}, ("yolov8", 80)),
        (planted((*R, *_EIGHTY, 2.16)).mT, {"task": "obb"}, ("yolov8", 80)),
        (planted((*R, 0.9, *[30, 30, 1] * 17)).mT, {"task": "pose"}, ("yolov8", 1)),
        (final((*BOX, 0.9, 0)), {"classes": 2}, ("nms-free", None)),
        (final((*BOX, 0.9, 0), count=252), {}, ("nms-free", None)),
        (np.zeros((1, 300, 6)), {}, ("nms-free", None)),
        (np.zeros((1, 84, 6)), {"is_final": True}, ("nms-free", None)),
        (planted((*R, *_EIGHTY), count=11).mT, {"family": "yolov8"}, ("yolov8", 80)),
        (_QUERIES, {}, ("rt-detr", 2)),
        (_with(_QUERIES.copy(), 5, 7), {}, ("rt-detr", None)),
        (final((*BOX, 0.9, 0), count=300) / np.float32([99] * 4 + [1, 1]), {}, "not centers and sizes"),
        (planted((*R, 0.9, 0.9)), {"family": "yolox"}, "the family for that is yolox-decoded"),
        (planted((*R, 0.9, 0.9), count=252), {"family": "yolov8"}, r"got \[1, 252, 6\] for yolov8"),
        (planted((*R, 0.9, *POINTS)).mT, {"family": "yolov8", "task": "detect"}, "scores would run from"),
        (planted((*R, 0.9, 0.9)), {"family": "rt-detr"}, "boxes are not fractions"),
        (planted((*R, 0.9, 0)), {}, "may be that of yolox-decoded or yolov8; say which with --family"),
        (np.zeros((1, 84, 6)), {}, "may be that of yolox or nms-free"),
        (planted((*R, *_EIGHTY, 2.16)).mT, {}, "scores would run from 0 to 2.16.* --task"),
        (planted((*R, *_EIGHTY, 2.16)).mT, {"family": "yolov8"}, "scores would run from 0 to 2.16.* --task"),
        (_with(planted((*R, 0.9, 0)), 5, 0.7).mT, {}, "looks like an angle.* --task"),
        (planted((*R, 0.9, 0.3)).mT, {"classes": 1}, "2 values for the 1 classes.* --task"),
        (planted((*R, 0.9, *POINTS)).mT, {}, "scores would run from .* to 38.* --task"),
        (planted((*R, *_EIGHTY, *POINTS)).mT, {"task": "pose"}, "--keypoints"),
        (planted((*R, 0.9, 0)).mT, {"task": "segment"}, "gives no mask prototypes"),
        (final((*R, 0.9, 0, 1), count=300), {}, "--task"),
        (planted((*R, 0.9, 0)).mT / 64, {}, "boxes are not in pixels"),
        (planted((*R, 0.9, 0.5), count=300), {}, "classes are not whole numbers"),
        (_with(planted((*R, 0.9, 0), count=300), 5, 0), {}, "boxes are not corners"),
    ],
)
def test_a_layout_is_right_or_refused(output, claims, expected):
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            identify([output], (64, 64), Claims(**claims))
    else:
        layout = identify([output], (64, 64), Claims(**claims))
        assert (layout.family, layout.classes) == expected
        assert rows_of(layout, output[0])[10, :4].tolist() == list(R) or layout.family in (
            "yolox",
            "nms-free",
            "rt-detr",
        )


_FRACTIONS = _QUERIES[..., :4]
_CORNERS = final((*BOX, 0.9, 0), count=300)[..., :4]
_LOGITS = np.full((1, 300, 3), -4, "float32")
_SOFTMAX = np.tile(np.float32([0.98, 0.02]), (1, 300, 1))


@pytest.mark.parametrize(
    ("outputs", "claims", "expected"),
    [
        ((_LOGITS, _FRACTIONS), {}, {"family": "rt-detr", "classes": 3, "is_swapped": False}),
        ((_FRACTIONS, _with(_LOGITS.copy(), 2, 5)), {}, {"family": "detr", "classes": 2, "is_swapped": True}),
        ((_FRACTIONS, _FRACTIONS - 9), {}, {"family": "rt-detr", "classes": 4, "is_swapped": True}),
        ((_CORNERS, _SOFTMAX / 2), {}, {"family": "boxes-scores", "are_fractions": False, "has_background": False}),
        ((_SOFTMAX, _CORNERS / 99), {}, {"is_swapped": True, "are_fractions": True, "has_background": True}),
        ((_CORNERS, _SOFTMAX), {"has_background": False}, {"has_background": False}),
        ((-_LOGITS, _FRACTIONS), {}, "it finds objects all over a blank image.* --family"),
        ((_SOFTMAX, _FRACTIONS), {}, "as boxes-scores, its boxes are not corners"),
        ((_LOGITS, _CORNERS), {"family": "detr"}, "its boxes are not fractions"),
        ((_LOGITS, _FRACTIONS), {"family": "yolov8"}, "not those of yolov8"),
        ((_LOGITS,), {"family": "detr"}, "expected two outputs"),
    ],
)
def test_a_pair_of_outputs_is_right_or_refused(outputs, claims, expected):
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            identify(outputs, (64, 64), Claims(**claims))
    else:
        assert expected.items() <= identify(outputs, (64, 64), Claims(**claims))._asdict().items()


@pytest.mark.parametrize("convention", ["ultralytics", "top_left", "darknet", "stretch"])
def test_no_other_rows_are_read(rng, convention):
    how = tv.Preprocessing(convention)
    periods = set()
    for factor, size, input_wh in zip(
        range(1, 61), rng.integers(1, 50, (60, 2)), [(49, 49), (49, 30)] * 30, strict=True
    ):
        size[factor % 3 % 2] = input_wh[factor % 3 % 2]
        width, height = size * (factor % 7 + 1) + (factor % 5 == 0)
        image = rng.integers(256, size=(height, width), dtype="uint8")
        first, length, period = rows_read(input_wh, how, (int(width), int(height)))
        is_read = np.isin(np.arange(height) % period, range(first, first + length))
        damaged = np.where(is_read[:, None], image, ~image)
        np.testing.assert_array_equal(
            *(tv.reference.letterbox(x, input_wh, letterbox=convention) for x in (image, damaged))
        )
        periods.add(period)
    assert periods >= {1, 3, 4}
    assert rows_read((640, 640), tv.Preprocessing(antialias=True), (1920, 1080)) == Rows()


def test_frames_go_through_pinned_memory(gpu, rng):  # noqa: F811
    frames = [rng.integers(256, size=(height, height * 16 // 9, 3), dtype="uint8") for height in (1080, 1440, 900, 9)]
    frames += frames[0][::-1], frames[1][100:1180, 33:1953], np.broadcast_to(frames[0][0], frames[0].shape)
    frames[2] = frames[2][::-1, :, ::-1]
    long_rows = rng.integers(256, size=(2, cuda.BUFFER_BYTES + 5), dtype="uint8")
    how, stream = tv.Preprocessing(), Stream(0)
    with stream.current():
        for _ in range(3):  # Every buffer is used again.
            moved = to_place(frames, stream.place, lambda size: rows_read((640, 640), how, size))
            (found,) = to_host([preprocess(moved, (640, 640), how, "bgr")])
        whole = to_host(to_place([frames[3], long_rows], stream.place))
    np.testing.assert_array_equal(found, tv.letterbox(frames, (640, 640)))
    np.testing.assert_equal(whole, [frames[3], long_rows])


@pytest.mark.parametrize("can_compile", [True, False])
def test_threads_upload_at_once(gpu, rng, monkeypatch, tmp_path, can_compile):  # noqa: F811
    if not can_compile:
        monkeypatch.setattr(staging, "_helpers", functools.cache(staging._helpers.__wrapped__))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setenv("CXX", "no-such-compiler")
    assert bool(staging._helpers()) == can_compile
    pixels = rng.integers(256, size=(1000, 1000, 3), dtype="uint8")

    def send_crops(first):
        stream = Stream(0)
        for side in range(first, 1000, 24):
            with stream.current():
                (found,) = to_host(to_place([pixels[-side:, :side]], stream.place))
            assert np.array_equal(found, pixels[-side:, :side])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(send_crops, (1, 8, 15)))
