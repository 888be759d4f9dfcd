"""Whole detectors: a YOLO network, with our steps before and after it."""

import contextlib
import json
import pickle

import numpy as np
import onnx
import pytest
import torch
import tvm

from tests import images
from tests.backends import HAS_GPU, needs_gpu
from tests.yolo_models import BOX, POINTS, ColourFinder, R, constant_model, export, final, model_for, planted
from tvm_vision.compiler.cache import cache_folder
from tvm_vision.detect.onnx_model import OnnxDetector
from tvm_vision.detect.onnx_model import build as onnx_build
from tvm_vision.detect.onnx_model.family import Claims, identify
from tvm_vision.detect.onnx_model.names import read_names

TARGETS = ["cpu", *["cuda"] * HAS_GPU]


@pytest.mark.parametrize("target", TARGETS)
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


@pytest.mark.parametrize("target", TARGETS)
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
    detector = OnnxDetector(export(ColourFinder(family), tmp_path / "my model.onnx", (192, 128), **settings), target)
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
    with pytest.raises(ValueError, match=r"image: expected shape \[H, W, 3\], got \[9, 9\]"):
        detector(np.zeros((9, 9), "uint8"))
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
    return export(ColourFinder("v8"), tmp_path / "open.onnx", (192, 128), is_dynamic=True, imgsz="[128, 192]")


@pytest.mark.parametrize("target", TARGETS)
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
        _assert_squares(detector([upload(wide[0]), upload(tall[0])]), wide, tall)
        _assert_squares(detector(upload(np.stack([wide[0]] * 3))), wide, wide, wide)
    with pytest.raises(ValueError, match="image: expected one on the host, got a"):
        OnnxDetector(open_batch)(upload(wide[0]))


@pytest.mark.parametrize("target", TARGETS)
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


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("is_final", [False, True])
@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_each_task(tmp_path, task, is_final, target):
    metadata = {"segment": {}, "pose": {"kpt_shape": "[2, 3]"}, "obb": {"task": "obb"}}[task]
    detector = OnnxDetector(model_for(task, tmp_path / "model.onnx", is_final, **metadata), target)
    image = np.zeros((96, 128, 3), "uint8")  # Twice the input, less 16 rows above and below.
    boxes, scores, labels = found = pickle.loads(pickle.dumps(detector(image)))
    assert (scores.tolist(), labels.tolist()) == ([np.float32(0.8)], ["1"])
    np.testing.assert_allclose(boxes, [[50, 4, 70, 84] if task == "obb" else [40, 24, 80, 64]], atol=1e-3)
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


@pytest.mark.parametrize("target", TARGETS)
def test_half_precision_with_a_fixed_batch(tmp_path, target):
    output = np.concatenate([planted((*R, 0.75, 0, 1)).mT, planted((*R, 0, 0.5, -1)).mT]).astype("float16")
    model = constant_model(tmp_path / "half.onnx", output, np.ones((2, 1, 16, 16), "float16"))
    found = OnnxDetector(model, target)(np.zeros((3, 64, 64, 3), "uint8"))
    first, second = ([[*BOX]], [0.75], [0], 400), ([[*BOX]], [0.5], [1], 0)
    seen = [(f.boxes.tolist(), f.scores.tolist(), f.classes.tolist(), f.masks.sum()) for f in found]
    assert seen == [first, second, first]


def _with(output, column, values):
    output[..., column] = values
    return output


_EIGHTY = (0.9, *[0] * 79)
_RAW = planted((0.5, 0.5, 1, 1, 0.9, 0.9)) / np.float32([30, 30, 12, 12, 1, 1])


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
        (planted((*R, 0.9, 0)), {}, "may be that of yolox-decoded or yolov8; say which with --family"),
        (np.zeros((1, 84, 6)), {}, "may be that of yolox or nms-free"),
        (planted((*R, *_EIGHTY, 2.16)).mT, {}, "scores would run from 0 to 2.16.* --task"),
        (planted((*R, *_EIGHTY, 2.16)).mT, {"family": "yolov8"}, "scores would run from 0 to 2.16.* --task"),
        (_with(planted((*R, 0.9, 0)), 5, 0.7).mT, {}, "looks like an angle.* --task"),
        (planted((*R, 0.9, 0.3)).mT, {"classes": 1}, "2 values for the 1 classes.* --task"),
        (planted((*R, 0.9, *POINTS)).mT, {}, "scores would run from .* to 38.* --task"),
        (planted((*R, *_EIGHTY, *POINTS)).mT, {"task": "pose"}, "--keypoints"),
        (planted((*R, 0.9, 0)).mT, {"task": "segment"}, "gives no prototypes"),
        (final((*R, 0.9, 0, 1), count=300), {}, "--task"),
        (planted((*R, 0.9, 0)).mT / 64, {}, "boxes are not in pixels"),
        (planted((*R, 0.9, 0.5), count=300), {}, "classes are not whole numbers"),
        (_with(planted((*R, 0.9, 0), count=300), 5, 0), {}, "boxes are not corners"),
    ],
)
def test_a_reading_is_right_or_refused(output, claims, expected):
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            identify([output], (64, 64), Claims(**claims))
    else:
        family = identify([output], (64, 64), Claims(**claims))
        assert (family.name, family.classes) == expected
        assert family.rows(output[0])[10, :4].tolist() == list(R) or family.name in ("yolox", "nms-free")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("coco.names", "no\r\n café au lait \r\n\r\n".encode("utf-8-sig"), None),
        ("names.txt", "no\ncafé au lait".encode("utf-16"), None),
        ("data.YAML", "nc: 2\nnames:\n  1: café au lait\n  0: no  # none\n".encode(), None),
        ("data.yml", "names: [no, café au lait]".encode(), None),
        ("names.json", b'{"0": "no", "1": "caf\\u00e9 au lait"}', None),
        ("names.txt", "no\ncafé".encode("cp1252"), "save the file as UTF-8"),
        ("names.txt", b"no\n\ntea", "the line after 'no' is blank"),
        ("names.txt", b"\n", "empty"),
        ("data.yaml", b"path: here", "expected a list of names"),
        ("data.yaml", b"names: [no", "line 1"),
    ],
)
def test_files_of_names(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    if expected is None:
        assert read_names(tmp_path / name) == {0: "no", 1: "café au lait"}
    else:
        with pytest.raises(ValueError, match=f"{name}: .*{expected}"):
            read_names(tmp_path / name)


def test_a_model_is_compiled_once_unless_its_entry_is_damaged(tmp_path, monkeypatch):
    path, builds = export(ColourFinder("v5"), tmp_path / "v5.onnx", (192, 128), names="['red', 'blue']"), []
    OnnxDetector(path)
    kept = {library.name: library.read_bytes() for library in cache_folder().glob("model-*.so")}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(onnx_build, "build", lambda *a: builds.append(a[2]) or a[2].write_bytes(kept[a[2].name]))
    OnnxDetector(path)
    OnnxDetector(path.rename(tmp_path / "renamed.onnx"))
    (library,) = builds
    library.unlink()
    library.write_bytes(b"damaged")
    assert OnnxDetector(tmp_path / "renamed.onnx").names.tolist() == ["red", "blue"]
    assert len(builds) == 2


@pytest.mark.parametrize(
    ("graph", "metadata", "message"),
    [
        ("(float[1, 3, 32, 32] x) => (float y) { y = Flatten(x) }", {}, r"\[1, 21, 5\+C\] \(YOLOX\).* got \[1, 3072\]"),
        (
            "(float[1, 32, 32, 3] x) => (float y) { y = Relu(x) }",
            {},
            r"input of floats \[B, 3, H, W\], got .*1x32x32x3",
        ),
        ("(uint8[1, 3, 32, 32] x) => (uint8 y) { y = Identity(x) }", {}, "input of floats .* got UINT8"),
        ("(float[1, 3, 32, 32] x, float z) => (float y) { y = Add(x, z) }", {}, r"one input, .* got \['x', 'z'\]"),
        ("(float[1, 3, 32, 32] x) => (float y, float z) { y = Relu(x) z = Neg(x) }", {}, "expected one output"),
        ("(float[1, 3, 32, 32] x) => (int64 y) { y = NonZero(x) }", {}, "an output of a fixed shape"),
        ("(float[1, 3, 32, 32] x) => (float y) { y = Magic(x) }", {}, "cannot import the Magic node"),
        ("(float[1, 3, 32, 32] x) => (float y) { y = Relu(x) }", {"task": "classify"}, "obb, got 'classify'"),
        ("(float[1, 3, 32, 32] x) => (float y) { y = Relu(x) }", {"names": "{0: 'a"}, "cannot read 'names'"),
    ],
)
def test_other_models_are_refused(tmp_path, graph, metadata, message):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> other {graph}')
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, tmp_path / "other.onnx")
    with pytest.raises(ValueError, match=f"other.onnx: .*{message}"):
        OnnxDetector(tmp_path / "other.onnx")


def test_other_files_are_refused(tmp_path):
    whole = export(ColourFinder("yolox"), tmp_path / "model.onnx", (32, 32)).read_bytes()
    for content in (b"", whole[: len(whole) // 2], b"version https://git-lfs.github.com/spec/v1\n", b"PK\x03\x04..."):
        (tmp_path / "model.onnx").write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.onnx: not an? (whole )?ONNX model"):
            OnnxDetector(tmp_path / "model.onnx")
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx"):
        OnnxDetector(tmp_path / "absent.onnx")
