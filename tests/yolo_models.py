"""Networks without weights that have the inputs and outputs of each YOLO family. They detect pure red and pure blue."""

import io
import warnings

import onnx
import torch


class ColourFinder(torch.nn.Module):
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
        colours = [(mean[:, i : i + 1] - mean[:, 1:2]) * float(stride == 32) for i in (0, 2)]
        return torch.cat([*box, one, *colours], 1).view(batch, 7, -1)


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
