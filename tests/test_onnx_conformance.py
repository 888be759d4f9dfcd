"""`from_onnx` is right or it refuses: old opsets, and where TVM's converters are wrong, against onnxruntime."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch.nn import functional

import tvm_vision as tv
from tests.graphs import CPU, RUNNABLE, runner
from tests.onnx_models import check, check_and_build_for_cuda, exported, onnxruntime_gives, parse
from tvm_vision.selfcheck.samples import scores

RAMP = np.arange(9, dtype="float32").reshape(1, 1, 3, 3)


def model_of(inputs, constants, nodes, opset=19):
    """Each node's first result is an output, under the name `y0`, `y1`, ..."""
    text = "\n".join(f"y{i}{node}" if node.startswith(",") else f"y{i} = {node}" for i, node in enumerate(nodes))
    model = parse(f"model ({inputs}) => () {f'<{constants}>' if constants else ''} {{ {text} }}", opset)
    model.graph.output.extend(onnx.ValueInfoProto(name=f"y{i}") for i in range(len(nodes)))
    return model


@pytest.mark.parametrize(
    ("opset", "node", "first_row"),
    [
        (7, "Upsample<scales = [1.0, 1.0, 2.0, 2.0]>(x)", [0, 0, 1, 1, 2, 2]),
        (9, "Upsample(x, double)", [0, 0, 1, 1, 2, 2]),
        (9, 'Upsample<mode = "linear">(x, double)', [0, 0.5, 1, 1.5, 2, 2]),
        (9, "Slice<starts = [1], ends = [9], axes = [3]>(x)", [1, 2]),
        (10, "Resize(x, double)", [0, 0, 1, 1, 2, 2]),
        (10, "Resize(x, less)", [0, 2]),
        (13, "Resize(x, , more)", [0, 0, 1, 2]),
    ],
)
def test_old_forms_of_an_operator(opset, node, first_row):
    scales = "float[4] double = {1, 1, 2, 2}, float[4] more = {1, 1, 1.5, 1.5}, float[4] less = {1, 1, 0.7, 0.7}"
    run = check(model_of("float[1, 1, 3, 3] x", scales, [node], opset), CPU, [RAMP])
    assert run(RAMP)[0, 0, 0].tolist() == first_row


def test_constants_fold_by_the_models_opset():
    nodes = ["Squeeze<axes = [0]>(c)", "Softmax(c)", "Unsqueeze<axes = [1]>(c)", "Hardmax(c)", "Hardmax(x)"]
    model = model_of("float[1, 3, 3] x", "float[1, 1, 3] c = {1, 2, 4}", nodes, 11)
    check(model, CPU, [RAMP[0]], tolerance=1e-6)


def detector_layers(self, x):
    y = functional.max_pool2d(functional.pad(x, (1, 0, 0, 1)), 2, ceil_mode=True)
    y = functional.interpolate(y, scale_factor=1.5)[:, :, 1:].clamp(0.1, 0.9)
    return y.softmax(1).view(x.size(0), -1), torch.cat(x.split(2, 1)[::-1], 1).mean((2, 3)).unsqueeze(1)


@pytest.mark.parametrize("opset", range(9, 19))
def test_pytorch_exports(rng, opset):
    model = exported(detector_layers, scores(rng, 2, 3, 5, 7), dynamic="n", opset=opset)
    check(model, CPU, [scores(rng, 3, 3, 5, 7)], tolerance=1e-6)


@pytest.mark.parametrize("target", RUNNABLE)
def test_resize_with_symbolic_sizes(rng, target):
    mode = "coordinate_transformation_mode"
    nodes = [
        f'Resize<{mode} = "asymmetric", nearest_mode = "floor", axes = [2, 3]>(x, , , sizes)',
        f'Resize<{mode} = "pytorch_half_pixel", mode = "linear", axes = [3, 2]>(x, , , sizes)',
        f'Resize<{mode} = "align_corners", mode = "cubic", exclude_outside = 1>(x, , scales)',
    ]
    model = model_of("float[1, 2, H, W] x, int64[2] sizes", "float[4] scales = {1, 1, 1, 1.7}", nodes)
    cases = [(scores(rng, 1, 2, *given), np.int64(wanted)) for given, wanted in (((6, 10), (9, 15)), ((7, 3), (1, 5)))]
    check_and_build_for_cuda(model, target, *cases, tolerance=1e-5)


@pytest.mark.parametrize("target", RUNNABLE)
def test_where_tvms_converters_are_wrong(rng, target):
    nodes = [
        'MaxPool<auto_pad = "SAME_LOWER", kernel_shape = [2, 2], strides = [2, 2]>(x)',
        "RoiAlign<output_height = 2, output_width = 2, spatial_scale = 0.5>(x, rois, first)",
        "Expand(x, ones)",
        "Pow(x, three)",
        "ScatterElements<axis = 1>(rois, indices, half)",
        "ReduceSum(many)",
        "ReduceSum(maybe_empty)",
        "ReduceMax<keepdims = 0>(maybe_empty)",
        "ReduceMean(maybe_empty)",
        "MatMul(maybe_empty, tall)",
        "Gemm<transA = 1>(tall, tall, half)",
        'Einsum<equation = "i...,i">(tall, maybe_empty)',
        "ReduceMax(masked)",
        ", scale, zero = DynamicQuantizeLinear(maybe_zero)",
        ", rest = Split<num_outputs = 2>(masked)",
    ]
    inputs = """float[1, 2, 5, 5] x, int64[4] ones, float16[5000] many, float[N] maybe_empty, float[N, 2] tall,
        float[M] masked, float[3] maybe_zero, int64[1, 1] indices, float[1, 4] rois"""
    constants = "int64[1] first = {0}, int64 three = {3}, float[1, 1] half = {0.5}"
    fixed = scores(rng, 1, 2, 5, 5) - 0.5, np.int64([1, 1, 1, 1]), np.ones(5000, "float16")
    last = np.int64([[-1]]), np.float32([[1, 2, 8, 7]])
    cases = [
        (scores(rng, 9), scores(rng, 9, 2), scores(rng, 5), scores(rng, 3)),
        (scores(rng, 0), scores(rng, 0, 2), np.full(4, -np.inf, "f"), np.zeros(3, "f")),
    ]
    model = model_of(inputs, constants, nodes)
    check_and_build_for_cuda(model, target, *((*fixed, *case, *last) for case in cases), tolerance=1e-6)


def test_values_out_of_range_are_errors_on_the_cpu(rng):
    model = parse("""
        bad (float[3, 4] x, int64[1] row, int64[1, 1] column, int64[1, 2] cell, int64[1, 2] target, int64[1] k)
        => (float[1, 4] a, float[1, 1] b, float[1] c, float[3, 4] d, float[3, ?] e, int64[3, ?] f) {
            [rows] a = Gather(x, row)
            [columns] b = GatherElements<axis = 1>(x, column)
            [cells] c = GatherND(x, cell)
            [write] d = ScatterND(x, target, c)
            [best] e, f = TopK(x, k)
        }""")
    x = scores(rng, 3, 4)
    good = {"rows": [-3], "columns": [[3]], "cells": [[2, -4]], "write": [[-1, 3]], "best": [4]}
    run = check(model, CPU, (x, *map(np.int64, good.values())))
    bad = [("rows", [3]), ("rows", [-4]), ("columns", [[4]]), ("cells", [[3, 0]]), ("write", [[0, 4]])]
    for name, value in [*bad, ("best", [5]), ("best", [-1])]:
        arrays = x, *map(np.int64, (good | {name: value}).values())
        with pytest.raises(ValueError, match=f"node '{name}': .*(out of range|past the length)"):
            run(*arrays)
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            onnxruntime_gives(model, *arrays)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ('RoiAlign<mode = "max">(x, box, nine)', "only the mode avg"),
        ('Resize<mode = "linear", antialias = 1>(x, , box)', "its attribute antialias is not supported"),
        ("ConvTranspose<output_shape = [5, 5]>(x, x)", "its attribute output_shape is not supported"),
        ("IsInf<detect_negative = 0>(x)", "its attribute detect_negative is not supported"),
        ("Gather(x, nine)", r"an index is out of range for the sizes \[1\]"),
        ("BatchNormalization<training_mode = 1>(x, one, one, one, one)", "training mode"),
        (", mean = LayerNormalization<axis = 2>(x, one)", "a scale that is broadcast"),
        ("com.example.Relu(x)", "this operator of the domain com.example is not supported"),
    ],
)
def test_what_would_be_wrong_is_refused_by_name(node, cause):
    constants = "float[4] box = {1, 1, 0.5, 0.5}, int64[1] nine = {9}, float[1] one = {1}"
    with pytest.raises(ValueError, match=f"cannot import the .* node that gives 'y0': {cause}"):
        tv.relax.from_onnx(model_of("float[1, 1, 3, 3] x", constants, [node]), CPU)


def test_an_output_of_another_type_than_onnxs_is_refused():
    model = model_of("float[3] x", "", [", mask = Dropout(x)"])
    model.graph.output.append(helper.make_tensor_value_info("mask", onnx.TensorProto.BOOL, [3]))
    with pytest.raises(ValueError, match=r"Dropout node .* TVM would give 'mask' as FLOAT"):
        tv.relax.from_onnx(model, CPU)


def test_a_trained_model_of_opset_9(rng, outside_data):
    model = onnx.load(outside_data / "models" / "ultraface-RFB-320.onnx")
    image = scores(rng, 1, 3, 240, 320) * 2 - 1
    found = runner(tv.relax.from_onnx(model, CPU), CPU)(image)
    for result, expected in zip(found, onnxruntime_gives(model, image), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-4)
