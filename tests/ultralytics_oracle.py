"""Run by a Python that has Ultralytics: `ultralytics_oracle.py FOLDER MODEL...`.

It builds each model from its yaml file with random weights, predicts on FOLDER/image.npy, and writes what went in and
what came out to FOLDER/MODEL.npz.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from ultralytics import YOLO, settings


def arrays_in(value):
    if isinstance(value, torch.Tensor):
        return [value.numpy().copy()]
    return [array for item in value for array in arrays_in(item)] if isinstance(value, list | tuple) else []


def record(name, image):
    torch.manual_seed(0)
    model, seen = YOLO(f"{name}.yaml"), {}
    # Untrained layers fade to a constant, which would tie all scores, unless their statistics are set.
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    small = torch.nn.functional.interpolate(torch.tensor(image).permute(2, 0, 1).flip(0)[None] / 255, (120, 160))
    fitted = torch.nn.functional.pad(small, (0, 0, 20, 20), value=114 / 255)
    with torch.no_grad():
        model.model.train()(torch.cat([fitted, fitted.flip(2), fitted.flip(3), torch.rand_like(fitted)]))
    options = {"imgsz": 160, "rect": False, "retina_masks": True, "verbose": False, "max_det": 40, "conf": 1e-7}
    options |= {"nms": False} if name.startswith(("yolov10", "yolo26")) else {}
    model.predict(image, **options)
    model.predictor.model.register_forward_hook(
        lambda _, given, made: seen.update(input=given[0].numpy(), **dict(zip("ab", arrays_in(made), strict=False)))
    )
    (result,) = model.predict(image, **options)
    parts = {part: getattr(result, part) for part in ("boxes", "masks", "keypoints", "obb")}
    return seen | {part: value.data.numpy() for part, value in parts.items() if value is not None}


if __name__ == "__main__":
    settings.update(sync=False)
    folder = Path(sys.argv[1])
    for name in sys.argv[2:]:
        np.savez(folder / f"{name}.npz", **record(name, np.load(folder / "image.npy")))
