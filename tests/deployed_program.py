"""A program for `test_precompiled.py`, which records it on the CPU and runs it with no compiler."""

import numpy as np
import torch

import tvm_vision as tv
from tests.torchvision_models import build, random_images
from tvm_vision.pytorch import accelerate


def run(device, family):
    """The boxes of a `Detector`, and the labels of an accelerated torchvision model."""
    output = torch.zeros(1, 6, 84, device=device)  # Two classes, for an input of 64 x 64.
    output[0, :, 3] = torch.tensor([32, 32, 16, 8, 0.1, 0.9])
    detector = tv.Detector(lambda pixels: output, "yolov8", (64, 64), channel_order="bgr")
    found = detector(torch.zeros(64, 128, 3, dtype=torch.uint8, device=device))

    model = accelerate(build(family).to(device), cuda_graph=device == "cuda")
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        (fields,) = model([image.to(device) for image in random_images((64, 96))])
    return np.round(found.boxes).tolist(), fields["labels"].tolist()
