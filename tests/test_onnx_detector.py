"""`OnnxDetector`: a network in onnxruntime, with our steps before and after it."""

# ruff: noqa: F811  (Fixtures are imported.)

import base64
import contextlib
import functools
import gc
import json
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import skimage.data
import torch
import tvm

import tvm_vision as tv
from tests import images
from tests.backends import needs_gpu
from tests.simulated_gpu import gpu, target  # noqa: F401
from tests.yolo_models import BOX, ColorFinder, R, constant_model, export, final, model_for, planted

OnnxDetector = functools.partial(tv.OnnxDetector, channel_order="rgb")


def parsed(path, graph, opset=13, **metadata):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> model {graph}')
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def test_yolox_nano(outside_data, target):
    saved = np.load(outside_data / "yolox_nano.npz")
    expected, settings = saved["dets_per_class_ort"], json.loads(str(saved["params"]))
    expected[:, :4] = expected[:, :4].clip(0, np.tile(saved["image_wh"], 2))
    detector, bgr = (
        OnnxDetector(outside_data / "yolox_nano.onnx", target),
        images.load(outside_data, "street600_full_bgr"),
    )
    thresholds = settings["score_threshold"], settings["nms_threshold"]

    found = detector(bgr[..., ::-1], *thresholds, multi_label=True)
    assert found.labels.tolist() == [str(int(number)) for number in expected[:, 5]]
    np.testing.assert_allclose(found.boxes, expected[:, :4], atol=1, rtol=0)
    np.testing.assert_allclose(found.scores, expected[:, 4], atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings", "labels"),
    [
        ("yolox", {}, ["0", "1"]),
        ("v5", {"names": "['red', 'blue']"}, ["red", "blue"]),
        (
            "v8",
            {"is_dynamic": True, "imgsz": "[128, 192]", "names": "{0: 'red', 1: 'bleu foncé'}"},
            ["red", "bleu foncé"],
        ),
    ],
)
def test_each_family(tmp_path, family, settings, labels, target):
    detector = OnnxDetector(export(ColorFinder(family), tmp_path / "my model.onnx", (192, 128), **settings), target)
    for height, width in ((128, 384), (256, 128)):  # Half the size fits, with a whole number of cells to spare.
        image = np.zeros((height, width, 3), "uint8")
        image[:64, 64:128, 0], image[64:128, :64, 2] = 255, 204
        found = detector(image)
        assert found.labels.tolist() == labels
        np.testing.assert_allclose(found.boxes, [[64, 0, 128, 64], [0, 64, 64, 128]], atol=1e-3)
        np.testing.assert_allclose(found.scores, [1, 0.8], atol=1e-3)
    assert len(detector(image, score_threshold=0.9).boxes) == len(detector(image, max_output=1).boxes) == 1
    for shape in ((0, 5, 3), (1, 1, 3), (1, 900, 3)):
        assert detector(np.zeros(shape, "uint8")).boxes.shape == (0, 4)
    with pytest.raises(ValueError, match=r"image: expected shape .* got \[3, 9, 9\]"):
        detector(np.zeros((3, 9, 9), "uint8"))
    with pytest.raises(TypeError, match="image: expected a NumPy array of uint8, got float64"):
        detector(np.zeros((9, 9, 3)))


def _squares():
    """Images of two sizes, each with one square, and its box and class."""
    wide, tall = np.zeros((128, 384, 3), "uint8"), np.zeros((256, 128, 3), "uint8")
    wide[:64, 64:128, 0] = tall[64:128, :64, 2] = 255
    return (wide, [64, 0, 128, 64], 0), (tall, [0, 64, 64, 128], 1)


def _assert_squares(found, *squares):
    assert [(f.boxes.round(2).tolist(), f.classes.tolist()) for f in found] == [([s[1]], [s[2]]) for s in squares]


@pytest.fixture
def open_batch(tmp_path):
    return export(ColorFinder("v8"), tmp_path / "open.onnx", (192, 128), is_dynamic=True, imgsz="[128, 192]")


def test_batches(open_batch, target):
    detector, (wide, tall) = OnnxDetector(open_batch, target, batch_size=2, names=["red", "blue"]), _squares()
    _assert_squares(detector([wide[0], tall[0], tall[0]]), wide, tall, tall)
    stack = np.stack([wide[0] * 0, wide[0], wide[0]])
    for batch in (stack, torch.from_numpy(stack), tvm.runtime.tensor(stack)):
        nothing, *found = detector(batch)
        _assert_squares(found, wide, wide)
        assert nothing.boxes.shape == (0, 4)
    assert detector([]) == []
    assert [len(f.boxes) for f in detector([wide[0][:0], tall[0]])] == [0, 1]
    for classes in (["blue"], [1], "1"):
        assert [f.labels.tolist() for f in detector([wide[0], tall[0]], classes=classes)] == [[], ["blue"]]
    for classes, message in ((["green"], "no class called 'green'"), ([2], "from 0 to 1, got 2")):
        with pytest.raises(ValueError, match=f"classes: .*{message}"):
            detector(wide[0], classes=classes)


@needs_gpu
@pytest.mark.parametrize("library", ["torch", "cupy", "tvm"])
def test_images_on_the_gpu(open_batch, library):
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    detector, (wide, tall) = OnnxDetector(open_batch, "cuda", batch_size=2), _squares()
    if library == "torch":
        upload, stream = lambda array: torch.from_numpy(array).cuda(), torch.cuda.stream(torch.cuda.Stream())
    elif library == "cupy":
        cupy = pytest.importorskip("cupy")
        upload, stream = cupy.asarray, cupy.cuda.Stream(non_blocking=True)
    else:
        upload, stream = lambda array: tvm.runtime.tensor(array, tvm.cuda()), contextlib.nullcontext()
    with stream:
        _assert_squares([detector(upload(tall[0]))], tall)
        if library != "tvm":
            _assert_squares([detector(upload(np.hstack([tall[0]] * 2))[:, :128])], tall)
        _assert_squares(detector([upload(wide[0]), upload(tall[0])]), wide, tall)
        _assert_squares(detector(upload(np.stack([wide[0]] * 3))), wide, wide, wide)
    _assert_squares([OnnxDetector(open_batch)(upload(wide[0]))], wide)
    assert detector.has_cuda_graph


@pytest.mark.parametrize(
    ("output", "settings"),
    [
        pytest.param(planted((*R, 0.1, 0.8)), {"names": "['a', 'b']"}, id="YOLOv8 transposed"),
        pytest.param(planted((*R, 0.4, 0.8)).mT, {}, id="one box, two labels"),
        pytest.param(planted((*R, 1, 0.1, 0.8)), {}, id="YOLOX with its decoding"),
        pytest.param(final((*BOX, 0.8, 1), count=252), {"input_wh": (96, 128)}, id="NMS-free"),
    ],
)
def test_layouts_that_look_alike(tmp_path, output, settings, target):
    detector = OnnxDetector(constant_model(tmp_path / "model.onnx", output, **settings), target)
    found = detector(np.zeros((*detector.input_wh[::-1], 3), "uint8"))
    assert (found.boxes.tolist(), found.scores.tolist(), found.classes.tolist()) == ([[*BOX]], [np.float32(0.8)], [1])


@pytest.mark.parametrize("is_final", [False, True])
@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_each_task(tmp_path, task, is_final, target):
    metadata = {"segment": {}, "pose": {"kpt_shape": "[2, 3]"}, "obb": {"task": "obb"}}[task]
    detector = OnnxDetector(model_for(task, tmp_path / "model.onnx", is_final, **metadata), target)
    image = np.zeros((96, 128, 3), "uint8")  # Twice the input, less 16 rows above and below.
    found = pickle.loads(pickle.dumps(detector(image)))
    assert (found.scores.tolist(), found.labels.tolist()) == ([np.float32(0.8)], ["1"])
    np.testing.assert_allclose(found.boxes, [[50, 4, 70, 84] if task == "obb" else [40, 24, 80, 64]], atol=1e-3)
    field = {"segment": "masks", "pose": "keypoints", "obb": "rotated_boxes"}[task]
    assert [name for name in ("masks", "keypoints", "rotated_boxes") if getattr(found, name) is not None] == [field]
    if task == "segment":
        expected = np.zeros((1, 96, 128), bool)
        expected[:, 24:64, 40:64] = True
        assert found.masks[expected].mean() > 0.95 > 0.02 > found.masks[~expected].mean()
    else:
        expected = [[[50, 28, 0.9], [70, 60, 0.1]]] if task == "pose" else [[60, 44, 80, 20, 90]]
        np.testing.assert_allclose(getattr(found, field), expected, atol=1e-3)
    assert getattr(detector(image, 0.9), field).shape == (0, *getattr(found, field).shape[1:])


def test_half_precision_with_a_fixed_batch(tmp_path, target):
    output = np.concatenate([planted((*R, 0.75, 0, 1)).mT, planted((*R, 0, 0.5, -1)).mT]).astype("float16")
    model = constant_model(tmp_path / "half.onnx", output, np.ones((2, 1, 16, 16), "float16"))
    found = OnnxDetector(model, target)(np.zeros((3, 64, 64, 3), "uint8"))
    first, second = ([[*BOX]], [0.75], [0], 400), ([[*BOX]], [0.5], [1], 0)
    seen = [(f.boxes.tolist(), f.scores.tolist(), f.classes.tolist(), f.masks.sum()) for f in found]
    assert seen == [first, second, first]


@pytest.mark.parametrize(
    ("graph", "metadata", "message"),
    [
        (
            "(float[1, 3, 32, 32] x) => (float[1, 3072] y) { y = Flatten(x) }",
            {},
            r"\[1, 21, 5\+C\] \(YOLOX\).* got \[1, 3072\]",
        ),
        (
            "(float[1, 32, 32, 3] x) => (float y) { y = Relu(x) }",
            {},
            r"input of floats \[B, 1 or 3, H, W\], got .*1x32x32x3",
        ),
        ("(uint8[1, 3, 32, 32] x) => (uint8 y) { y = Identity(x) }", {}, "input of floats .* got UINT8"),
        ("(float[1, 3, 32, 32] x, float z) => (float y) { y = Add(x, z) }", {}, r"one input, .* got \['x', 'z'\]"),
        ("(float[1, 3, 32, 32] x) => (float y, float z) { y = Relu(x) z = Neg(x) }", {}, "expected one output"),
        (
            "(float[1, 3, 32, 32] x) => (int64 y) { y = NonZero(x) }",
            {},
            r"expected an output of shape .* got \[4, 3072\]",
        ),
        ("(float[1, 3, 32, 32] x) => (float y) { y = Magic(x) }", {}, "onnxruntime reports: .*Magic"),
        ("(float[1, 3, 32, 32] x) => (float y) { y = Relu(x) }", {"task": "classify"}, "obb, got 'classify'"),
        ("(float[1, 3, 32, 32] x) => (float y) { y = Relu(x) }", {"names": "{0: 'a"}, "cannot read 'names'"),
    ],
)
def test_other_models_are_refused(tmp_path, graph, metadata, message, target):
    with pytest.raises(ValueError, match=f"other.onnx: .*{message}"):
        OnnxDetector(parsed(tmp_path / "other.onnx", graph, **metadata), target)


def test_other_files_are_refused(tmp_path):
    whole = export(ColorFinder("yolox"), tmp_path / "model.onnx", (32, 32)).read_bytes()
    for content in (b"", whole[: len(whole) // 2], b"version https://git-lfs.github.com/spec/v1\n", b"PK\x03\x04..."):
        (tmp_path / "model.onnx").write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.onnx: not an ONNX model"):
            OnnxDetector(tmp_path / "model.onnx")
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx"):
        OnnxDetector(tmp_path / "absent.onnx")


def test_arguments(open_batch, tmp_path):
    (wide, _), fixed = _squares(), constant_model(tmp_path / "fixed.onnx", planted((*R, 0.1, 0.8)).mT)
    _assert_squares([tv.OnnxDetector(open_batch, channel_order="bgr")(wide[0][..., ::-1])], wide)
    larger = OnnxDetector(open_batch, input_wh=(384, 128), providers=[("CPUExecutionProvider", {})])
    assert (larger.input_wh, len(larger(wide[0]))) == ((384, 128), 4)
    for error, message, make in (
        (TypeError, "channel_order", lambda: tv.OnnxDetector(open_batch)),
        (ValueError, "its input is fixed at 64 x 64", lambda: OnnxDetector(fixed, input_wh=(32, 32))),
        (
            ValueError,
            "takes three channels",
            lambda: OnnxDetector(fixed, preprocessing=tv.Preprocessing(channel_order="gray")),
        ),
        (ValueError, "for the target 'cuda'", lambda: OnnxDetector(fixed, "cuda", providers=["CPUExecutionProvider"])),
        (tv.BuildError, "no MagicExecutionProvider", lambda: OnnxDetector(fixed, providers=["MagicExecutionProvider"])),
    ):
        with pytest.raises(error, match=message):
            make()


def test_without_onnxruntime_gpu_the_error_says_what_to_install(open_batch, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(tv.BuildError, match=r"no CUDAExecutionProvider: install tvm-vision\[onnx-gpu\]"):
        OnnxDetector(open_batch, "cuda")


def test_threads_share_a_detector(open_batch, target):
    detector, squares = OnnxDetector(open_batch, target), _squares() * 10
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(detector, [square[0] for square in squares])
        own = detector(squares[1][0])
    _assert_squares([own, *found], squares[1], *squares)


def test_a_dropped_detector_frees_its_device_memory(open_batch, gpu):
    detector = OnnxDetector(open_batch, "cuda")
    detector(_squares()[0][0])
    allocated = detector._network._stream._allocated
    first = set(allocated)
    detector(_squares()[0][0])
    assert allocated == first
    stream = weakref.ref(detector._network._stream)
    del detector
    gc.collect()
    assert stream() is None


_UNROLLED_NMS = """
(float[B, 3, 64, 64] images) => (float[B, 1, 6] rows)
<float[1, 1, 4] box = {20, 20, 40, 40}, float[1, 1, 6] row = {20, 20, 40, 40, 0.8, 1}, int64[1] zero = {0},
 int64[1] one = {1}, float[1, 1, 1] score = {0.8}>
{
    brightest = ReduceMax<axes = [2, 3], keepdims = 0>(images)
    first = Slice(brightest, zero, one)
    peak = ReduceMax(first)
    scores = Mul(score, peak)
    kept = NonMaxSuppression(box, scores, one)
    index = Gather<axis = 1>(kept, zero)
    position = Reshape(index, one)
    found = Gather(row, position)
    reduced = ReduceMin<axes = [2, 3], keepdims = 0>(images)
    column = ReduceMin<axes = [1]>(reduced)
    nothing = Sub(column, column)
    blank = Unsqueeze(nothing, one)
    zeros = Mul(blank, row)
    target = Unsqueeze(zero, zero)
    rows = ScatterND(zeros, target, found)
}"""


def test_a_model_with_nms_inside_loses_no_image(tmp_path, target):
    """As in Ultralytics' export with `nms=True, dynamic=True`, only the first image of a batch gets its boxes."""
    detector = OnnxDetector(parsed(tmp_path / "nms.onnx", _UNROLLED_NMS, imgsz="64", batch="1"), target, batch_size=3)
    batch = np.full((3, 64, 64, 3), 200, "uint8")
    assert [found.boxes.tolist() for found in detector(batch)] == [[list(BOX)]] * 3
    for name, value in (("iou_threshold", 0.45), ("multi_label", True), ("class_agnostic", True)):
        with pytest.raises(ValueError, match=f"{name}: it would have no effect"):
            detector(batch, **{name: value})


_QUANTIZED_GRAY = """
(float[1, 1, 32, 32] images) => (float[1, 5, 21] output)
<uint8[1, 1, 1, 1] weight = {1}, int64[3] flat = {1, 1, 1}, int64[3] shape = {1, 1, 21},
 float[1, 4, 1] box = {16, 16, 20, 20}, int64[3] boxes_shape = {1, 4, 21}>
{
    levels, step, zero_point = DynamicQuantizeLinear(images)
    sums = ConvInteger(levels, weight)
    floats = Cast<to = 1>(sums)
    brightest = ReduceMax(floats)
    score = Mul(brightest, step)
    one = Reshape(score, flat)
    scores = Expand(one, shape)
    boxes = Expand(box, boxes_shape)
    output = Concat<axis = 1>(boxes, scores)
}"""


def test_a_quantized_model_with_one_channel(tmp_path, target):
    """Its first node has no CUDA kernel."""
    detector = OnnxDetector(parsed(tmp_path / "gray.onnx", _QUANTIZED_GRAY), target)
    red, gray = np.full((32, 32, 3), (255, 0, 0), "uint8"), np.full((32, 32), 204, "uint8")
    assert [found.scores.tolist() for found in detector([red, gray])] == [[pytest.approx(x / 255)] for x in (76, 204)]


_POSTPROCESSED_RT_DETR = """
(float[N, 3, 64, 64] images, int64[N, 2] orig_target_sizes)
=> (int64[N, 2] labels, float[N, 2, 4] boxes, float[N, 2] scores)
<int64[1, 2] classes = {7, 2}, float[1, 2, 4] corners = {0, 0, 0.5, 0.25, 0.5, 0.5, 1, 1},
 float[1, 2] best = {0.1, 0.75}, int64[2] twice = {1, 2}>
{
    sizes = Cast<to = 1>(orig_target_sizes)
    factors = Tile(sizes, twice)
    boxes = Mul(corners, factors)
    labels = Identity(classes)
    scores = Identity(best)
}"""


def test_the_original_rt_detr_export(tmp_path, target):
    found = OnnxDetector(parsed(tmp_path / "dfine.onnx", _POSTPROCESSED_RT_DETR), target)(
        np.zeros((40, 90, 3), "uint8")
    )
    assert (found.boxes.tolist(), found.scores.tolist(), found.classes.tolist()) == ([[45, 20, 90, 40]], [0.75], [2])


def test_trained_yolos(outside_data, target):
    street = images.load(outside_data, "street600_full_bgr")
    for name in ("yolov5n", "yolov8n_int8"):
        found = tv.OnnxDetector(outside_data / "models" / f"{name}.onnx", target, channel_order="bgr")(street, 0.5)
        assert found.labels.tolist().count("person") >= 5


def test_trained_face_detectors(outside_data, target):
    detector = OnnxDetector(outside_data / "models" / "ultraface-RFB-320.onnx", target, names=["background", "face"])
    found = detector(skimage.data.astronaut(), 0.7)
    assert found.labels.tolist() == ["face"]
    np.testing.assert_allclose(found.boxes, [[180, 60, 270, 175]], atol=15)
    with pytest.raises(ValueError, match=r"yunet_n_320_320\.onnx: expected one output"):
        OnnxDetector(outside_data / "models" / "yunet_n_320_320.onnx", target)


_RELEASED_PICKLE = (
    "gAJjdHZtX3Zpc2lvbi5kZXRlY3Qub25ueF9tb2RlbC5mb3VuZApGb3VuZApxAF1xAV1xAihLAUsCSwNLBGVhXXEDRz/gAAAAAAAAYV1xBFgBAA"
    "AAYXEFYYdxBoFxB31xCChYBwAAAGNsYXNzZXNxCV1xCksHYVgMAAAAdHVybmVkX2JveGVzcQtdcQxdcQ0oSwJLA0sCSwJLAGVhdWIu"
)
"""A `Found` of release 0.1.0, with protocol 2."""


def test_a_released_pickle_opens():
    found = pickle.loads(base64.b64decode(_RELEASED_PICKLE))
    assert type(found) is tv.Found
    assert vars(found) == {
        **{"boxes": [[1, 2, 3, 4]], "scores": [0.5], "classes": [7], "labels": ["a"], "masks": None},
        **{"keypoints": None, "rotated_boxes": [[2, 3, 2, 2, 0]]},
    }
