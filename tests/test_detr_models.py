"""Whole DETRs against transformers' own image processors. DETR's weights are downloaded from Hugging Face."""

import copy
import warnings

import numpy as np
import onnxruntime
import pytest
import skimage.data
import torch
import transformers

import tvm_vision as tv
from tests.backends import HAS_GPU
from tests.examples import example
from tests.torchvision_models import full_precision  # noqa: F401
from tvm_vision.families import preprocess

NAME = "facebook/detr-resnet-50"
DEVICES = ["cpu", "cuda"] if HAS_GPU else ["cpu"]
ONNX_TARGETS = DEVICES if "CUDAExecutionProvider" in onnxruntime.get_available_providers() else ["cpu"]


@pytest.fixture(scope="module")
def detr():
    try:
        return transformers.DetrForObjectDetection.from_pretrained(NAME).eval()
    except OSError as error:
        pytest.skip(f"cannot download {NAME}: {error}")


def their_detections(model, processor, image, threshold):
    """The input, and a table of boxes, scores and classes, best first."""
    inputs = processor(images=image, return_tensors="pt")
    with torch.no_grad():
        outputs = model(**{name: tensor.to(model.device) for name, tensor in inputs.items()})
        (found,) = processor.post_process_object_detection(outputs, threshold, [image.shape[:2]])
    table = np.column_stack([found[name].cpu() for name in ("boxes", "scores", "labels")])
    return inputs["pixel_values"].numpy(), table[np.argsort(-table[:, 4], kind="stable")]


def assert_same_detections(found, expected, pixels, score):
    assert found.classes.tolist() == expected[:, 5].tolist()
    np.testing.assert_allclose(found.boxes, expected[:, :4], atol=pixels)
    np.testing.assert_allclose(found.scores, expected[:, 4], atol=score)


class Exported(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixel_values, pixel_mask):
        result = self.model(pixel_values, pixel_mask)
        return result.logits, result.pred_boxes


def test_trained_detr_as_a_module_and_as_an_export(detr, tmp_path):
    image = skimage.data.coffee()
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 320, "longest_edge": 1333})
    pixels, expected = their_detections(detr, processor, image, 0.9)
    assert len(expected) >= 3
    for device in DEVICES:
        model = detr if device == "cpu" else copy.deepcopy(detr).to(device)
        detector = tv.Detector(model, "detr", pixels.shape[:1:-1], channel_order="rgb", names=detr.config.id2label)
        frame = torch.tensor(image, device=device)
        ours = preprocess(frame, detector.input_wh, detector.preprocessing, "rgb").cpu().numpy()
        assert np.abs(ours - pixels).max() < 1.01 / 255 / min(processor.image_std)
        for found in (detector(image, 0.9), detector(frame, 0.9)):
            assert_same_detections(found, expected, pixels=1, score=0.01)
            assert "cup" in found.labels

    inputs = torch.from_numpy(pixels), torch.ones(1, *pixels.shape[2:], dtype=torch.int64)
    names = {"input_names": ["pixel_values", "pixel_mask"], "output_names": ["logits", "pred_boxes"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Exported(detr).eval(), inputs, tmp_path / "detr.onnx", dynamo=False, **names)
    for target in ONNX_TARGETS:
        exported = tv.OnnxDetector(tmp_path / "detr.onnx", target, channel_order="bgr")
        assert exported.family == "detr"
        assert_same_detections(exported(image[..., ::-1], 0.9), expected, pixels=1, score=0.01)


def test_the_manuals_example(detr):
    exec(example("models.md", "DETR"), {})


@pytest.mark.parametrize("device", DEVICES)
def test_rt_detr_from_its_config(rng, device):
    """Untrained scores lie close together, so the image has the input's size, where both inputs are the same."""
    torch.manual_seed(0)
    backbone = transformers.RTDetrResNetConfig(depths=[1] * 4, hidden_sizes=[16, 32, 64, 64], out_indices=[2, 3, 4])
    sizes = {"encoder_in_channels": [32, 64, 64], "decoder_layers": 1, "num_queries": 50, "num_labels": 7}
    model = transformers.RTDetrForObjectDetection(transformers.RTDetrConfig(backbone_config=backbone, **sizes))
    model.eval().to(device)
    processor = transformers.RTDetrImageProcessor(size={"height": 96, "width": 128})
    image = rng.integers(256, size=(96, 128, 3), dtype="uint8")
    detector = tv.Detector(model, "rt-detr", (128, 96), channel_order="rgb")
    _, every = their_detections(model, processor, image, 0.0)
    assert len(every) == 50
    for threshold in (0.0, every[20:22, 4].mean()):
        assert_same_detections(detector(image, threshold), every[every[:, 4] > threshold], pixels=1e-3, score=1e-5)
    pixels = processor(images=skimage.data.coffee(), return_tensors="np")["pixel_values"]
    ours = preprocess(torch.tensor(skimage.data.coffee(), device=device), (128, 96), detector.preprocessing, "rgb")
    assert np.abs(ours.cpu().numpy() - pixels).max() < 1.01 / 255
