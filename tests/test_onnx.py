"""`from_onnx`, against ONNX's node tests and onnxruntime."""

import contextlib
import importlib

import numpy as np
import onnx
import pytest
import torch
import torchvision
import tvm
from onnx import helper
from tvm.relax.frontend.onnx import onnx_frontend

import tvm_vision as tv
from tests.graphs import CPU, RUNNABLE, runner, tensor
from tests.onnx_models import check, check_and_build_for_cuda, exported, onnxruntime_gives, parse
from tests.sessions import detections
from tvm_vision.api.call import call
from tvm_vision.relax.preparation import NodeError
from tvm_vision.runtime.places import place_of
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import clustered_boxes, scores


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(
    ("operator", "count"),
    [("nonmaxsuppression", 10), ("topk", 7), ("roialign", 2), ("resize", 27), ("gathernd", 3), ("slice", 8)],
)
def test_onnxs_node_cases_are_right_or_refused(operator, count, target):
    """Those that import are joined into one model, to be compiled once. At least `count` have to."""
    importlib.import_module(f"onnx.backend.test.case.node.{operator}")
    cases = onnx.backend.test.case.node._NodeTestCases
    cases = [case for case in cases if [node.op_type.lower() for node in case.model.graph.node] == [operator]]
    graphs, given, expected = [], [], []
    for case in cases:
        inputs, outputs = (list(map(np.asarray, arrays)) for arrays in case.data_sets[0])
        variables = 1 if operator in ("resize", "slice") else len(inputs)
        graph = onnx.compose.add_prefix_graph(case.model.graph, case.name)
        for value, array in list(zip(graph.input, inputs, strict=True))[variables:]:
            graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
        with contextlib.suppress(NodeError):
            tv.relax.from_onnx(helper.make_model(graph), target)
            graphs.append(graph)
            given += inputs[:variables]
            expected += outputs
    assert len(graphs) >= count
    parts = ([x for g in graphs for x in getattr(g, part)] for part in ("node", "input", "output", "initializer"))
    model = helper.make_model(helper.make_graph(next(parts), "all", *parts))
    # ONNX gives RoiAlign's results to four digits.
    assert_same(runner(tv.relax.from_onnx(model, target), target)(*given), tuple(expected), 2e-4)


@pytest.mark.parametrize("target", RUNNABLE)
def test_nms_as_models_use_it(rng, target):
    model = parse("""
        nms (float[B, N, 4] boxes, float[B, C, N] scores, int64[1] limit, float iou, float[1] least) => (
            int64[?, 3] given, int64[?, 3] unlimited, int64[?, 3] nothing, int64[?, 3] centered,
            int64[2] shape, int64[?] flat, int64 count, float[B, ?, 4] picked
        ) <int64[1] most = {9223372036854775807}, float[1] half = {0.5}, int64[1] all = {-1}, int64 zero = {0},
           int64 two = {2}>
        {
            given = NonMaxSuppression(boxes, scores, limit, iou, least)
            unlimited = NonMaxSuppression(boxes, scores, most, half)
            nothing = NonMaxSuppression(boxes, scores)
            centered = NonMaxSuppression<center_point_box = 1>(boxes, scores, limit, , least)
            shape = Shape(given)
            flat = Reshape(given, all)
            count = Gather(shape, zero)
            kept = Gather<axis = 1>(given, two)
            picked = Gather<axis = 1>(boxes, kept)
        }""")
    cases = [(2, 3, 200, 7, 0.3, 0.1), (1, 1, 1500, 2**62, 0.6, -0.2), (3, 2, 30, 5, 0, 9), (1, 2, 9, -4, 0.5, 0)]
    check(
        model,
        target,
        *(
            (*detections(rng, *sizes), np.int64([limit]), np.array(iou, "float32"), np.float32([least]))
            for *sizes, limit, iou, least in [*cases, (2, 2, 0, 5, 0.5, 0)]
        ),
    )


@pytest.mark.parametrize("sizes", [(3, 4, 300), (2, 1100, 20)])
def test_the_cuda_schedule_of_nms(rng, emulate, sizes):
    model = parse("""
        nms (float[B, N, 4] boxes, float[B, C, N] scores, int64[1] limit, float[1] iou, float[1] least)
        => (int64[?, 3] kept) { kept = NonMaxSuppression(boxes, scores, limit, iou, least) }""")
    arrays = *detections(rng, *sizes), np.int64([9]), np.float32([0.4]), np.float32([0.47])
    emulate("shuffled")
    rows, (count,) = call(place_of(arrays[0], "boxes"), "all_class_nms", *arrays, 20)
    assert_same(rows[:count], onnxruntime_gives(model, *arrays))
    assert not rows[count:].any()


@pytest.mark.parametrize("target", RUNNABLE)
def test_topk_as_models_use_it(rng, target):
    model = parse("""
        topk (float[?, ?] x, int64[1] k) => (
            float[?, ?] a, int64[?, ?] i, float[?, ?] b, int64[?, ?] j, float[?, ?] c, int64[?, ?] l, float[?, 1] sum
        ) <int64[1] one = {1}, int64[1] two = {2}, int64[1] ten = {10}>
        {
            a, i = TopK<axis = 0, largest = 0>(x, k)
            shape = Shape(x)
            length = Slice(shape, one, two)
            b, j = TopK(x, length)
            few = Min(length, ten)
            c, l = TopK(x, few)
            unsorted, m = TopK<sorted = 0>(x, two)
            sum = ReduceSum(unsorted, one)
        }""")
    check(model, target, *((scores(rng, 5, n).round(1), np.int64([k])) for n, k in ((40, 3), (6, 5))))


@pytest.mark.parametrize("target", RUNNABLE)
def test_k_from_a_static_shape(rng, target):
    model = parse("""
        topk (float[2, 30] x) => (float[2, 10] v, int64[2, 10] i) <int64 one = {1}, int64 three = {3}, int64[1] z = {0}>
        {
            shape = Shape(x)
            length = Gather(shape, one)
            third = Div(length, three)
            k = Unsqueeze(third, z)
            v, i = TopK(x, k)
        }""")
    check(model, target, [scores(rng, 2, 30)])


def test_tvms_own_importer_is_left_as_it_was():
    model = parse("topk (float[9] x) => (float[2] v, int64[2] i) <int64[1] k = {2}> { v, i = TopK(x, k) }")
    before = onnx_frontend._get_convert_map(), onnx_frontend.from_onnx(model).script()
    assert "vision_topk" in tv.relax.from_onnx(model, CPU).script()
    assert (onnx_frontend._get_convert_map(), onnx_frontend.from_onnx(model).script()) == before


def test_post_processing_may_be_added_to_an_imported_model():
    network = tv.relax.from_onnx(parse("negate (float[3] x) => (float[3] y) { y = Neg(x) }"), CPU)
    builder, x = tvm.relax.BlockBuilder(network), tensor("x", [3])
    with builder.function("order", [x]):
        builder.emit_func_output(tv.relax.argsort(builder, builder.emit(network.get_global_var("main")(x))))
    order = tvm.relax.VirtualMachine(tvm.compile(builder.get(), CPU), tvm.cpu())["order"]
    assert order(tvm.runtime.tensor(np.float32([1, 3, 2]))).numpy().tolist() == [1, 2, 0]


def test_shapes_may_be_fixed_on_import():
    model = parse("topk (float[N, 9] x) => (float[N, 2] v, int64[N, 2] i) <int64[1] k = {2}> { v, i = TopK(x, k) }")
    assert list(tv.relax.from_onnx(model, CPU, {"x": [7, 9]})["main"].ret_ty.fields[0].shape.values) == [7, 2]
    with pytest.raises(ValueError, match="shapes: the model has no input called 'y'"):
        tv.relax.from_onnx(model, CPU, {"y": [7, 9]})
    with pytest.raises(ValueError, match="k: expected at most 1, the length of axis 1, got 2"):
        tv.relax.from_onnx(model, CPU, {"x": [7, 1]})


def test_nodes_in_any_order(rng):
    model = parse("""
        half (float[2, 3] x, bool flip) => (float[2, 3] y) {
            y = Cast<to = 1>(chosen)
            chosen = If(flip) <
                then_branch = yes () => (float16[2, 3] c) { c = Relu(b) b = Neg(half_in) },
                else_branch = no () => (float16[2, 3] d) { d = Relu(half_in) }
            >
            unused = Det(x)
            half_in = Cast<to = 10>(x)
        }""")
    x, run = rng.integers(-9, 9, (2, 3)).astype("float32"), runner(tv.relax.from_onnx(model, CPU), CPU)
    assert_same((run(x, np.array(True)), run(x, np.array(False))), ((-x).clip(0), x.clip(0)))
    assert model.graph.node[0].op_type == "Cast"


@pytest.mark.parametrize("dynamic", [None, "n"])
def test_shapes_left_unfolded(rng, dynamic):
    def forward(self, x):
        y = x.relu()
        y[..., :2] = y[..., :2] * 2
        return y.view(y.shape[0], -1)[-2:] + torch.arange(y.shape[1] * y.shape[2])

    cases = [[scores(rng, n, 4, 5)] for n in ((3, 1, 6) if dynamic else (3,))]
    check(exported(forward, *cases[0], dynamic=dynamic), CPU, *cases)


@pytest.mark.parametrize("target", RUNNABLE)
def test_batched_nms_as_torchvision_exports_it(rng, target):
    def forward(self, boxes, values, labels):
        kept = torchvision.ops.batched_nms(boxes, values, labels, 0.5)
        return kept, boxes[kept]

    cases = [(clustered_boxes(rng, n), scores(rng, n), rng.integers(3, size=n)) for n in (100, 333, 1, 0)]
    run = check(exported(forward, *cases[0], dynamic="nmk"), target, *cases)
    with pytest.raises((ValueError, RuntimeError), match="shape"):
        run(*cases[1][:2], cases[0][2])


@pytest.mark.parametrize("target", RUNNABLE)
def test_nms_between_a_filter_and_padding(rng, target):
    def forward(self, boxes, values):
        best, label = values.max(1)
        passes = best > 0.9
        nothing = values[:, 3:][passes]  # Where other tasks have their extra columns.
        boxes, best, label = boxes[passes], best[passes], label[passes].view(-1, 1).float()
        kept = torchvision.ops.nms(boxes + label.expand(boxes.shape[0], 4) * 1024, best, 0.5)[:8]
        rows, result = torch.cat([boxes[kept], best[kept, None], label[kept], nothing[kept]], 1), torch.zeros(2, 8, 6)
        result[1] = torch.nn.functional.pad(rows, (0, 0, 0, 8 - rows.shape[0]))
        return result

    cases = [(clustered_boxes(rng, 90), scores(rng, 90, 3) * most) for most in (1, 0.91, 0.5)]
    check_and_build_for_cuda(model := exported(forward, *cases[0]), target, *cases)
    assert [np.count_nonzero(onnxruntime_gives(model, *case)[1, :, 4]) // 8 for case in cases] == [1, 0, 0]


def test_operators_on_symbolic_sizes(rng):
    model = parse("""
        sizes (float[N, 3, M] x, bool[N] mask) => (
            int64[3, ?] places, float[?, 3, M] rows, float[?, 3, ?] back, float[?, 3, ?] padded, float[N, M] ones,
            int64[?] steps, float[N, ?] flat
        ) <int64[2] starts = {-2, 7}, int64[2] ends = {-9223372036854775807, 0}, int64[2] axes = {0, -1},
           int64[2] by = {-2, -1}, int64[3] before = {-1, 0, 2}, int64[3] only = {1, 0, 0}, int64[2] outer = {0, 2},
           float fill = {7}, int64 two = {2}, int64 down = {-3}, int64[2] keep = {0, -1}>
        {
            places = NonZero(x)
            rows = Compress<axis = 0>(x, mask)
            back = Slice(x, starts, ends, axes, by)
            shape = Shape(x)
            after = Mul(shape, only)
            pads = Concat<axis = 0>(before, after)
            padded = Pad(x, pads, fill)
            sides = Gather(shape, outer)
            ones = ConstantOfShape<value = float[1] {1}>(sides)
            size = Size(x)
            steps = Range(size, two, down)
            flat = Reshape(x, keep)
        }""")
    cases = [(scores(rng, n, 3, m).round(), rng.random(n) < 0.6) for n, m in ((5, 9), (2, 1), (4, 3))]
    check(model, CPU, *cases)


def test_a_size_has_to_agree_with_a_formula_of_itself(rng):
    """TVM's canonicalization of such a cast overflowed the stack."""
    model = parse("""
        sum (float[N] x, int64[1] end) => (float[N] y) <int64[1] zero = {0}>
        { first = Slice(x, zero, end) y = Add(x, first) }""")
    check(model, CPU, (scores(rng, 5), np.int64([2**63 - 1])))


def test_sizes_from_the_values_of_tensors(rng):
    model = parse("""
        sizes (float[2, 6] x, int64[2] shape, int64[2] sides, int64[4] pads) => (
            float[?, ?] sum, float[?, ?] zeros, float[?, ?] padded
        ) {
            y = Reshape(x, shape)
            sum = Add(y, y)
            zeros = ConstantOfShape(sides)
            padded = Pad(x, pads)
        }""")
    cases = ((3, 4), (2, 5), (1, 0, 0, 2)), ((-1, 2), (0, 1), (0, -2, 1, -1)), ((0, -1), (1, 1), (0, 0, 0, 0))
    check(model, CPU, *((scores(rng, 2, 6), *map(np.int64, case)) for case in cases))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[head] y = Magic(x)", "the Magic node 'head': opset 13 has no such operator"),
        ("y = Relu(absent)", "the Relu node that gives 'y': nothing gives 'absent'"),
        ("m = NonZero(x) k = Squeeze(m) y = Reshape(x, k)", "the Reshape node .* of known rank"),
        ("[cut] y = Slice(x, n, n, n)", "the Slice node 'cut': its axes are known only at run time"),
    ],
)
def test_a_node_that_cannot_be_imported_is_named(nodes, message, capsys):
    with pytest.raises(ValueError, match=f"cannot import {message}"):
        tv.relax.from_onnx(parse(f"bad (float[4] x, int64[2] n) => (float[?] y) {{ {nodes} }}"), CPU)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("target", RUNNABLE)
def test_empty_tensors(rng, target):
    model = parse("""
        empty (float[4, 3] x, float[N, 3] z) => (float[4, 0] y, float[N, 0] none, float[N, 3] same, float[N, 1] sum)
        <int64[1] past = {9}, int64[1] axis = {1}> {
            y = Slice(x, past, past, axis)
            cut = Slice(z, past, past, axis)
            none = Relu(cut)
            same = Concat<axis = 1>(none, z)
            sum = ReduceSum(none, axis)
        }""")
    check_and_build_for_cuda(model, target, (scores(rng, 4, 3), scores(rng, 5, 3)))
