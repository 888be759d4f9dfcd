"""Whole DETRs against transformers' own image processors. DETR's weights are downloaded from Hugging Face."""

import warnings

import numpy as np
import pytest
import skimage.data
import torch
import transformers

import tvm_vision as tv
from tests.examples import example
from tvm_vision.families import preprocess

NAME = "facebook/detr-resnet-50"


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
        (found,) = processor.post_process_object_detection(model(**inputs), threshold, [image.shape[:2]])
    table = np.column_stack([found["boxes"], found["scores"], found["labels"]])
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
    detector = tv.Detector(detr, "detr", pixels.shape[:1:-1], channel_order="rgb", names=detr.config.id2label)
    ours = preprocess(image, detector.input_wh, detector.preprocessing, "rgb")
    assert np.abs(ours - pixels).max() < 1.01 / 255 / min(processor.image_std)
    found = detector(image, 0.9)
    assert_same_detections(found, expected, pixels=1, score=0.01)
    assert "cup" in found.labels

    inputs = torch.from_numpy(pixels), torch.ones(1, *pixels.shape[2:], dtype=torch.int64)
    names = {"input_names": ["pixel_values", "pixel_mask"], "output_names": ["logits", "pred_boxes"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Exported(detr).eval(), inputs, tmp_path / "detr.onnx", dynamo=False, **names)
    exported = tv.OnnxDetector(tmp_path / "detr.onnx", channel_order="bgr")
    assert exported.family == "detr"
    assert_same_detections(exported(image[..., ::-1], 0.9), expected, pixels=1, score=0.01)


def test_the_manuals_example(detr):
    exec(example("models.md", "DETR"), {})


def test_rt_detr_from_its_config(rng):
    """Untrained scores lie close together, so the image has the input's size, where both inputs are the same."""
    torch.manual_seed(0)
    backbone = transformers.RTDetrResNetConfig(depths=[1] * 4, hidden_sizes=[16, 32, 64, 64], out_indices=[2, 3, 4])
    sizes = {"encoder_in_channels": [32, 64, 64], "decoder_layers": 1, "num_queries": 50, "num_labels": 7}
    model = transformers.RTDetrForObjectDetection(transformers.RTDetrConfig(backbone_config=backbone, **sizes)).eval()
    processor = transformers.RTDetrImageProcessor(size={"height": 96, "width": 128})
    image = rng.integers(256, size=(96, 128, 3), dtype="uint8")
    detector = tv.Detector(model, "rt-detr", (128, 96), channel_order="rgb")
    _, every = their_detections(model, processor, image, 0.0)
    assert len(every) == 50
    for threshold in (0.0, every[20:22, 4].mean()):
        assert_same_detections(detector(image, threshold), every[every[:, 4] > threshold], pixels=1e-3, score=1e-5)
    pixels = processor(images=skimage.data.coffee(), return_tensors="np")["pixel_values"]
    ours = preprocess(skimage.data.coffee(), (128, 96), detector.preprocessing, "rgb")
    assert np.abs(ours - pixels).max() < 1.01 / 255
