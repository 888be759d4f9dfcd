"""The operators in PyTorch's dispatcher: schemas, export, saved programs and the tracers."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import tvm_vision as tv
from tests.backends import map_arrays
from tests.test_arrays import parts
from tests.test_torch_compile import DEVICE, same, tensors
from tvm_vision.api import OPERATORS
from tvm_vision.api.graph import map_leaves
from tvm_vision.selfcheck.samples import SAMPLES, clustered_boxes, scores

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|legacy)")


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Call(torch.nn.Module):
    """An operator's sample, as a function of its tensors alone."""

    def __init__(self, operator):
        super().__init__()
        self.function, self.operator = getattr(tv, operator), operator
        self.arguments, self.options, _ = SAMPLES[operator](np.random.default_rng(0))
        self.arguments = [mark(argument) for argument in self.arguments]

    def inputs(self, seed):
        flat = []
        map_arrays(flat.append, tensors(*SAMPLES[self.operator](np.random.default_rng(seed)).arguments))
        return tuple(flat)

    def forward(self, *flat):
        rest = list(flat)
        return tuple(parts(self.function(*[fill(argument, rest) for argument in self.arguments], **self.options)))


def mark(value):
    return map_arrays(lambda _: "array", value)


def fill(value, rest):
    return map_leaves(lambda leaf: rest.pop(0) if leaf == "array" else leaf, value)


def exported(module, inputs, strict):
    saved = io.BytesIO()
    torch.export.save(torch.export.export(module, inputs, strict=strict), saved)
    saved.seek(0)
    return torch.export.load(saved).module()


TRACERS = {
    "export": lambda module, inputs: exported(module, inputs, strict=False),
    "strict export": lambda module, inputs: exported(module, inputs, strict=True),
    "make_fx": lambda module, inputs: make_fx(module)(*inputs),
    "make_fx, symbolic": lambda module, inputs: make_fx(module, tracing_mode="symbolic")(*inputs),
    "jit.trace": lambda module, inputs: torch.jit.trace(module, inputs),
}


@pytest.mark.filterwarnings("ignore:torch.tensor results are registered as constants")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("operator", OPERATORS)
def test_a_trace_is_right_on_other_data(operator, tracer):
    module = Call(operator)
    traced, others = TRACERS[tracer](module, module.inputs(0)), module.inputs(1)
    same(tuple(traced(*others)), module(*others))


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_whole_detector_refuses_to_be_traced(tracer):
    module = Call("hog_detect")
    with pytest.raises(Exception, match=r"part of its work on the host|compiler\.disable"):
        TRACERS[tracer](module, module.inputs(0))


class Suppress(torch.nn.Module):
    def forward(self, boxes, values):
        return boxes[tv.nms(boxes, values, 0.5)]


def test_a_saved_program_with_dynamic_sizes_needs_one_import(rng, tmp_path):
    n, inputs = torch.export.Dim("n"), tensors(clustered_boxes(rng, 50), scores(rng, 50))
    torch.export.save(torch.export.export(Suppress(), inputs, dynamic_shapes=({0: n}, {0: n})), tmp_path / "p.pt2")
    code = f"""import torch, tvm_vision.pytorch
boxes, values = torch.tensor([[0.0, 0, 9, 9], [1, 0, 9, 9]]).to("{DEVICE}"), torch.tensor([0.1, 0.2]).to("{DEVICE}")
assert torch.export.load("{tmp_path}/p.pt2").module()(boxes, values).tolist() == [[1, 0, 9, 9]]"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)


@pytest.mark.parametrize("tracer", ["jit.trace", "make_fx, symbolic"])
def test_traced_sizes_in_an_array_argument_stay_dynamic(rng, tracer):
    def function(image, boxes):
        height, width = image.shape
        one_size = tv.unletterbox(boxes, (64, 64), (width, height))
        return one_size, tv.unletterbox(boxes, (64, 64), [[width, 50], [width * 2, height]])

    boxes = clustered_boxes(rng, 6).reshape(2, 3, 4) / 2
    traced, others = TRACERS[tracer](function, tensors(scores(rng, 30, 40), boxes)), tensors(scores(rng, 90, 20), boxes)
    same(tuple(traced(*others)), function(*others))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("k", lambda x: tv.topk(x, x.shape[1] // 2)),
        ("input_wh", lambda x: tv.unletterbox(x, (x.shape[1], 9), (9, 9))),
        ("max_output", lambda x: tv.nms(x[0], x[0, :, 0], 0.5, max_output=x.shape[1])),
        ("iou_threshold", lambda x: tv.nms(x[0], x[0, :, 0], x.max())),
        ("descending", lambda x: tv.argsort(x, descending=x.shape[1] > 2)),
        ("output_size", lambda x: tv.roi_align(x[None], x, x.shape[1:])),
        ("win_size", lambda x: tv.hog(x[0].byte(), tv.HogParams(win_size=(x.shape[1] * 4, 16)))),
        ("scales", lambda x: tv.multiscale_roi_align([x[None]], x, 2, [1 / x.shape[1]])),
    ],
)
def test_jit_trace_refuses_a_size_that_it_would_freeze(rng, name, function):
    with pytest.raises(TypeError, match=f"{name}: torch.jit.trace would freeze"):
        torch.jit.trace(function, tensors(scores(rng, 1, 4, 4)))


def test_schemas_are_real(rng):
    import tvm_vision.pytorch  # noqa: F401

    schema = str(torch.ops.tvm_vision.nms.default._schema)
    assert schema.startswith("tvm_vision::nms(Tensor boxes, Tensor scores, Scalar iou_threshold, Scalar? score_thr")
    boxes, values = tensors(clustered_boxes(rng, 50), scores(rng, 50))
    same(torch.ops.tvm_vision.nms(boxes, values, 0.5, max_output=2), tv.nms(boxes, values, 0.5, max_output=2))
    torch.library.opcheck(torch.ops.tvm_vision.nms.default, (boxes, values, 0.5))
    torch.library.opcheck(torch.ops.tvm_vision.topk.default, (boxes.requires_grad_(), 2, 0))


def test_vmap(rng):
    (x,) = tensors(scores(rng, 3, 9))
    same(torch.vmap(tv.argsort)(x), tv.argsort(x))
