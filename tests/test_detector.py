"""`Detector`: any network, with our steps before and after it."""

import dataclasses
import subprocess
import sys
import types

import numpy as np
import pytest
import torch

import tvm_vision as tv
from tests.backends import HAS_GPU, needs_gpu
from tests.yolo_models import BOX, ColorFinder, R, export, final, planted

DEVICES = ["cpu", *["cuda"] * HAS_GPU]
BLANK = np.zeros((64, 64, 3), "uint8")
SQUARE = [[64, 0, 128, 64]]


def red_square(height=128, width=384):
    image = np.zeros((height, width, 3), "uint8")
    image[:64, 64:128, 0] = 255
    return image


def constant(family, result, **options):
    """A detector whose network gives the same for any one image."""
    return tv.Detector(lambda x: result, family, (64, 64), channel_order="rgb", **options)


class Weighted(ColorFinder):
    """It records how it is called."""

    def __init__(self):
        super().__init__("v8")
        self.gain = torch.nn.Parameter(torch.ones(()))
        self.calls = []

    def forward(self, x):
        self.calls.append((x.device.type, x.dtype, len(x), self.training, torch.is_grad_enabled()))
        return super().forward((x * self.gain).float().cpu()).to(x), {"features": [x]}


@pytest.mark.parametrize("device", DEVICES)
def test_a_module_gets_its_own_device_and_type(device):
    module = Weighted().to(device)
    detector = tv.Detector(module, "yolov8", (192, 128), channel_order="rgb", names=["red", "blue"])
    for image in (red_square(), *(torch.from_numpy(red_square()).to(source) for source in DEVICES)):
        found = detector(image)
        assert (found.boxes.tolist(), found.labels.tolist()) == (SQUARE, ["red"])
    assert set(module.calls) == {(device, torch.float32, 1, False, False)}
    assert module.training
    module.bfloat16()
    found = tv.Detector(module, "yolov8", (192, 128), channel_order="bgr")(red_square()[..., ::-1])
    assert (found.boxes.tolist(), found.classes.tolist(), module.calls[-1][1]) == (SQUARE, [0], torch.bfloat16)


def test_a_callable_gets_the_images_kind_of_array():
    kinds = []

    def network(x):
        kinds.append((type(x), len(x)))
        return ColorFinder("yolox")(torch.as_tensor(x)).numpy()

    detector = tv.Detector(network, "yolox", (192, 128), channel_order="rgb")
    assert detector(red_square()).boxes.tolist() == detector(torch.from_numpy(red_square())).boxes.tolist() == SQUARE
    fixed = tv.Detector(network, "yolox", (192, 128), channel_order="rgb", batch_size=2)
    assert [f.boxes.tolist() for f in fixed([red_square(), red_square(256, 128), red_square()])] == [SQUARE] * 3
    assert kinds == [(np.ndarray, 1), (torch.Tensor, 1), (np.ndarray, 2), (np.ndarray, 2)]


@needs_gpu
def test_cupy_frames_into_a_module_on_another_stream():
    cupy = pytest.importorskip("cupy")
    detector = tv.Detector(Weighted().cuda(), "yolov8", (192, 128), channel_order="bgr")
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        assert detector(cupy.asarray(red_square())[..., ::-1]).boxes.tolist() == SQUARE


def test_a_list_may_mix_channels():
    detector = tv.Detector(ColorFinder("v8"), "yolov8", (192, 128), channel_order="rgb")
    rgba = np.dstack([red_square(), red_square()[..., :1]])
    assert [len(found) for found in detector([rgba, red_square()[..., 0], red_square()])] == [1, 0, 1]


def test_preprocessing_replaces_the_familys():
    inputs = []
    output = planted((*R, 0.1, 0.8)).mT
    how = tv.Preprocessing("stretch", channel_order="bgr", mean=[0.5, 0, 0], std=0.5, antialias=True)
    detector = tv.Detector(
        lambda x: inputs.append(x) or output, "yolov8", (64, 64), channel_order="rgb", preprocessing=how
    )
    found = detector(np.full((32, 128, 3), (255, 51, 0), "uint8"))
    np.testing.assert_allclose(inputs[0][0, :, 0, 0], [-1, 0.4, 2], atol=1e-6)
    assert found.boxes.tolist() == [[40, 10, 80, 20]]
    detector.preprocessing = tv.Preprocessing()
    assert detector(np.zeros((32, 128, 3), "uint8")).boxes.tolist() == [[40, 0, 80, 32]]


@pytest.mark.parametrize("objects", [300, 400, 2500])
def test_nothing_is_capped(objects):
    y, x = np.divmod(np.arange(objects), 50)
    output = np.zeros((1, 5, 8400), "float32")
    output[0, :, :objects] = np.broadcast_arrays(x * 12 + 6, y * 12 + 6, 10, 10, 0.9)
    detector = tv.Detector(lambda x: output, "yolov8", (640, 640), channel_order="rgb")
    assert [len(detector(BLANK, max_output=limit)) for limit in (None, None, 301, 10**12, 0)] == [
        *(objects, objects, min(objects, 301), objects, 0)
    ]


def test_nms_options():
    detector = constant("yolov8", planted((*R, 0.4, 0.8), (32, 30, 20, 20, 0.7, 0)).mT)
    options = {}, {"multi_label": True, "iou_threshold": 0.9}, {"class_agnostic": True}
    assert [detector(BLANK, **given).classes.tolist() for given in options] == [[1, 0], [1, 0, 0], [1]]


def test_masks_among_a_modules_other_outputs():
    output, prototypes = planted((*R, 0.4, 0.8, 1)).mT, np.ones((1, 1, 16, 16), "float32")
    for result in (((output, prototypes), {"raw": -prototypes}), (output, ([-prototypes], output, prototypes))):
        found = constant("yolov8", result, task="segment")(BLANK)
        assert found.masks.sum((1, 2)).tolist() == [400]


def test_found_is_a_plain_class():
    detector = constant("nms-free", (final((*BOX, 0.8, 1, 1)), np.ones((1, 1, 16, 16), "float32")), task="segment")
    found = detector(BLANK)
    assert (len(found), bool(found), bool(detector(BLANK, 0.9))) == (1, True, False)
    for changed in (found._replace(scores=found.scores / 2), dataclasses.replace(found, scores=found.scores / 2)):
        assert (changed.masks is found.masks, changed.scores.tolist()) == (True, [np.float32(0.4)])
    with pytest.raises(TypeError, match="cannot unpack"):
        _, _, _ = found


_LOGITS = np.float32([[[-9, 2, 1], [-9, -9, 9]]])
_CENTERS = np.float32([[[0.5, 0.5, 0.5, 0.25], [0.25, 0.25, 0.125, 0.125]]])


@pytest.mark.parametrize(
    ("family", "result", "classes"),
    [
        ("detr", types.SimpleNamespace(loss=None, logits=_LOGITS, pred_boxes=_CENTERS), [1]),
        ("detr", (_LOGITS, _CENTERS, _LOGITS), [1]),
        ("rt-detr", {"pred_boxes": _CENTERS, "pred_logits": _LOGITS}, [2, 1]),
        ("rt-detr", np.dstack([_CENTERS, 1 / (1 + np.exp(-_LOGITS))]), [2, 1]),
        ("rt-detr", (np.dstack([_CENTERS, np.float32([[[0.8, 1], [0.9, 2]]])]), (_LOGITS, _CENTERS)), [2, 1]),
    ],
)
def test_the_forms_of_detr(family, result, classes):
    found = constant(family, result)(np.zeros((80, 200, 3), "uint8"))
    assert (found.classes.tolist(), found.boxes[-1].tolist()) == (classes, [50, 30, 150, 50])


def test_a_detr_on_padded_images():
    detector = constant("rt-detr", (_LOGITS, _CENTERS), preprocessing=tv.Preprocessing())
    found = detector(np.zeros((64, 128, 3), "uint8"), max_output=9, multi_label=True)
    assert (found.classes.tolist(), found.boxes[-1].tolist()) == ([2, 1, 2], [32, 16, 96, 48])


def test_boxes_and_scores():
    boxes = final((*BOX, 0.9, 0), count=200)[..., :4]
    scores = np.tile(np.float32([1, 0]), (1, 200, 1))
    scores[0, 0] = 0.6, 0.4
    image = np.zeros((64, 128, 3), "uint8")
    found = constant("boxes-scores", (scores, boxes / 64))(image)
    assert (found.boxes.tolist(), found.classes.tolist()) == ([[40, 20, 80, 40]], [1])
    found = constant("boxes-scores", (boxes[:, :1], scores[:, :1]))(image)
    assert (found.boxes.tolist(), found.classes.tolist()) == ([[40, 8, 80, 48]], [0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tv.Detector(abs, "yolov8", (64, 64)), "channel_order"),
        (lambda: tv.Detector(abs, "yolov8", (64, 64), channel_order="RGBA"), "channel_order: expected one of"),
        (lambda: tv.Detector("model.pt", "yolov8", (64, 64), channel_order="rgb"), "network: expected a callable"),
        (lambda: constant("yolo", None), "family: expected one of"),
        (lambda: constant("detr", None, task="pose"), "task: expected one of 'detect', got"),
        (lambda: constant("detr", None, preprocessing={}), "preprocessing: expected a Preprocessing"),
        (lambda: tv.Preprocessing(mean=(1, 2, 3), channel_order="gray"), "mean: expected one number"),
        (lambda: constant("detr", None)(BLANK, iou_threshold=0.5), "iou_threshold: it would have no effect"),
        (lambda: constant("yolov8", None)(BLANK), "network: expected it to return arrays, got NoneType"),
        (lambda: constant("yolov8", None)("street.jpg"), "image: expected a NumPy, PyTorch, CuPy or TVM array"),
        (lambda: constant("yolov8", planted((*R, 0.9)).mT)([BLANK] * 2), "expected outputs for a batch of 2"),
        (lambda: constant("yolov8", planted((*R, 0.9)).mT, names=["a", "b"])(BLANK), "1 classes, but 2 names"),
        (lambda: constant("yolov8", planted((*R, 0.9)).mT)(BLANK, classes=[1]), "classes: .* from 0 to 0, got 1"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_cached_modules_need_no_tvm(tmp_path):
    program = """
import sys, numpy as np, tvm_vision as tv
image = np.zeros((64, 64, 3), "uint8")
assert not tv.Detector(lambda x: np.zeros((1, 84, 8400), "float32"), "yolov8", (640, 640), channel_order="bgr")(image)
assert "onnxruntime" not in sys.modules
assert not tv.OnnxDetector(sys.argv[1], channel_order="bgr")(image)
print(sorted({"tvm", "tvm_ffi", "torch"} & set(sys.modules)))
"""
    path = export(ColorFinder("v8"), tmp_path / "model.onnx", (192, 128))
    tv.OnnxDetector(path, channel_order="bgr")(BLANK)
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True) == "[]\n"
