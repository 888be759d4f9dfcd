"""Networks without weights, with the inputs and outputs of each YOLO family. Some detect pure red and pure blue."""

import io
import warnings

import numpy as np
import onnx
import torch


class ColorFinder(torch.nn.Module):
    """A cell of the coarsest grid scores its mean redness and blueness. Its box is the cell."""

    def __init__(self, family):
        super().__init__()
        self.family = family

    def forward(self, x):
        rgb = x[:, [2, 1, 0]] / 255 if self.family == "yolox" else x
        rows = torch.cat([self.head(rgb, stride) for stride in (8, 16, 32)], 2)
        if self.family == "v8":
            return torch.cat([rows[:, :4], rows[:, 5:]], 1)
        return (torch.cat([rows, rows * 0, rows * 0], 2) if self.family == "v5" else rows).transpose(1, 2)

    def head(self, rgb, stride):
        mean = torch.nn.functional.avg_pool2d(rgb, stride)
        batch, _, height, width = mean.shape
        one = mean[:, :1] * 0 + 1
        if self.family == "yolox":
            box = [one * 0.5, one * 0.5, one * 0, one * 0]
        else:
            y, x = torch.meshgrid(torch.arange(height).float(), torch.arange(width).float(), indexing="ij")
            box = [(x + 0.5) * one * stride, (y + 0.5) * one * stride, one * stride, one * stride]
        colors = [(mean[:, i : i + 1] - mean[:, 1:2]) * float(stride == 32) for i in (0, 2)]
        return torch.cat([*box, one, *colors], 1).view(batch, 7, -1)


def export(network, path, input_wh, is_dynamic=False, **metadata):
    file, axes = io.BytesIO(), {"images": {0: "batch", 2: "height", 3: "width"}} if is_dynamic else None
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(1, 3, *input_wh[::-1]),)
        torch.onnx.export(
            network, example, file, dynamo=False, input_names=["images"], dynamic_axes=axes, opset_version=17
        )
    model = onnx.load_from_string(file.getvalue())
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def planted(*rows, count=84):
    """An output [1, count, C] with a few rows among the weak boxes that a network gives for each cell."""
    rng, width = np.random.default_rng(0), len(rows[0])
    output = np.hstack(
        [rng.uniform(4, 60, (count, 2)), rng.uniform(8, 24, (count, 2)), rng.random((count, width - 4)) / 99]
    )
    output[10 : 10 + len(rows)] = rows
    return output[None].astype("float32")


def final(*rows, count=84):
    """An output [1, count, C] of an NMS-free model."""
    output = planted(*rows, count=count)
    output[0, :, 2:4] += output[0, :, :2]
    output[0, :, 5] = np.arange(count) % 2
    output[0, 10 : 10 + len(rows)] = rows
    return output[:, np.argsort(-output[0, :, 4])]


def constant_model(path, *outputs, input_wh=(64, 64), **metadata):
    """A network that gives the same for any image."""
    kind, names = onnx.helper.np_dtype_to_tensor_dtype(outputs[0].dtype), [f"output{i}" for i in range(len(outputs))]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Identity", [f"{name} values"], [name]) for name in names],
        "constant",
        [onnx.helper.make_tensor_value_info("images", kind, [len(outputs[0]), 3, *input_wh[::-1]])],
        [onnx.helper.make_tensor_value_info(name, kind, None) for name in names],
        [onnx.numpy_helper.from_array(output, f"{name} values") for name, output in zip(names, outputs, strict=True)],
    )
    onnx.helper.set_model_props(model := onnx.helper.make_model(graph), metadata)
    onnx.save(model, path)
    return path


R = 30, 30, 20, 20
BOX = 20, 20, 40, 40
POINTS = 25, 22, 0.9, 35, 38, 0.1


def model_for(task, /, path, is_final=False, **metadata):
    """It finds BOX, of class 1 out of two. Its mask is the box's left half, and its turn is a quarter."""
    extra = {"detect": (), "segment": (1, 0), "pose": POINTS, "obb": (-np.pi / 2,)}[task]
    box = (30, 30, 40, 10) if task == "obb" else BOX if is_final else R
    outputs = [final((*box, 0.8, 1, *extra)) if is_final else planted((*box, 0.4, 0.8, *extra)).mT]
    if task == "segment":
        outputs.append(np.ones((1, 2, 16, 16), "float32"))
        outputs[1][..., 8:] = -1
    return constant_model(path, *outputs, **metadata)
