"""The operators inside Relax graphs, and the pass that replaces Relax's own."""

import functools
import re
import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm import relax, tirx

import tvm_vision as tv
from tests.backends import map_arrays
from tests.emulator import EmulatedCuda
from tests.graphs import CPU, CUDA, RUNNABLE, module_of, runner, tensor
from tvm_vision.api.call import call
from tvm_vision.compiler import codegen, nvrtc
from tvm_vision.compiler.cache import load_or_build
from tvm_vision.compiler.cuda_source import CudaSource
from tvm_vision.compiler.logs import size_of
from tvm_vision.compiler.lower import lower
from tvm_vision.compiler.settings import tuned
from tvm_vision.compiler.targets import Cuda
from tvm_vision.compiler.variant import Variant
from tvm_vision.relax import calls
from tvm_vision.relax.sizes import Sizes
from tvm_vision.runtime.places import place_of
from tvm_vision.runtime.signature import MAX_ELEMENTS, evaluate
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import SAMPLES, clustered_boxes, scores

N = tirx.Var("n", "int64")


def sample_module(operator, is_symbolic):
    """A graph of an operator's sample call, its input arrays, and what the reference gives."""
    arguments, options, tolerance = SAMPLES[operator](np.random.default_rng(0))
    arrays, parameters, symbols = [], [], {}

    def parameter(array):
        """Equal sizes share a symbol. The smallest ones are structure, such as the four corners of a box."""
        shape = [symbols.setdefault(n, tirx.Var(f"n{n}", "int64")) if is_symbolic and n > 4 else n for n in array.shape]
        arrays.append(array)
        parameters.append(tensor(f"x{len(arrays)}", shape, array.dtype))
        return parameters[-1]

    expressions = map_arrays(parameter, arguments)
    module = module_of(parameters, lambda builder, *_: getattr(tv.relax, operator)(builder, *expressions, **options))
    return module, arrays, getattr(tv.reference, operator)(*arguments, **options), tolerance


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("operator", tv.relax.OPERATORS)
def test_every_operator_with_symbolic_shapes(operator, target):
    module, arrays, expected, tolerance = sample_module(operator, is_symbolic=not operator.endswith("_detect_batch"))
    assert_same(runner(module, target)(*arrays), expected, tolerance)


@pytest.mark.parametrize("operator", ["cascade_detect_batch", "hog_detect_batch"])
def test_a_pyramid_needs_the_frames_size_but_not_their_number(operator, rng):
    with pytest.raises(ValueError, match="frames: expected known sizes on every axis but the first"):
        sample_module(operator, is_symbolic=True)
    (frames, detector), options, _ = SAMPLES[operator](rng)
    parameters, emit = [tensor("frames", [N, *frames.shape[1:]], "uint8")], getattr(tv.relax, operator)
    module = module_of(parameters, lambda builder, x: emit(builder, x, detector, **options))
    assert [kind.ndim for kind in module["main"].ret_ty.fields] == [3, 2, 1]


@pytest.mark.parametrize("operator", sorted(set(tv.relax.OPERATORS) - {"nms", "batched_nms", "soft_nms"}))
def test_static_shapes_give_static_types(operator):
    module, _, expected, _ = sample_module(operator, is_symbolic=False)
    kind = module["main"].ret_ty
    kinds, expected = (kind.fields, expected) if isinstance(expected, tuple) else ([kind], [expected])
    found = [(tuple(map(int, kind.shape.values)), str(kind.dtype)) for kind in kinds]
    assert found == [(array.shape, array.dtype.name) for array in expected]


@pytest.mark.parametrize("operator", ["argsort", "topk", "nms", "proposal", "multiclass_nms"])
def test_a_graph_for_cuda_allocates_what_a_direct_call_does(operator):
    lowered = lower(Variant(operator), Cuda(CUDA.attrs["arch"]).schedule())
    signature, results = lowered.signature, lowered.function.params[len(lowered.signature.arguments) :]
    for size in (0, 1, 12, 700, 5000):
        given = [size if p.shape is None else [min(size, 4), *[size] * (len(p.shape) - 1)] for p in signature.arguments]
        if operator == "proposal":
            given[0] = given[1] = [min(size, 4), 12, 40, size]
        names = {name: given[i] if axis is None else given[i][axis] for name, (i, axis) in signature.symbols().items()}
        formulas = [*(n for result in signature.results for n in result.shape), signature.scratch]
        sizes = Sizes(lowered.function, given)
        assert [int(sizes(n)) for result in results for n in result.ty.shape] == [
            evaluate(formula, names) for formula in formulas
        ]


@pytest.mark.parametrize("target", RUNNABLE)
def test_one_module_serves_every_size_and_threshold(rng, target):
    def body(builder, boxes, table, threshold):
        best = tv.relax.topk(builder, relax.op.negative(table), N // 2, axis=1, largest=False)
        found = tv.relax.multiclass_nms(builder, boxes, table, threshold, max_output=N + 1)
        return [best, found, relax.op.add(found[1], found[1])]

    parameters = tensor("boxes", [2, N, 4]), tensor("table", [2, N, 3]), relax.Var("iou", tvm.ir.PrimType("float32"))
    run = runner(module_of(parameters, body), target)
    for n, threshold in ((300, 0.3), (41, 0.6), (1, 0.5), (0, 0.5)):
        boxes, table = np.stack([clustered_boxes(rng, n)] * 2), scores(rng, 2, n, 3)
        expected = tv.reference.multiclass_nms(boxes, table, threshold, max_output=n + 1)
        best = tv.reference.topk(-table, n // 2, axis=1, largest=False)
        assert_same(run(boxes, table, threshold), (best, expected, 2 * expected.scores))


@pytest.mark.parametrize("target", RUNNABLE)
def test_an_exported_library_runs_in_a_process_without_us(target, tmp_path):
    module, arrays, expected, tolerance = sample_module("proposal", is_symbolic=False)
    tvm.compile(module, target).export_library(str(tmp_path / "graph.so"))
    np.savez(tmp_path / "inputs.npz", *arrays)
    script = f"""
import sys; sys.modules["torch"] = None  # TVM imports it otherwise, which takes seconds.
import numpy as np, tvm
folder, device = sys.argv[1], tvm.{"cuda" if target is CUDA else "cpu"}()
main = tvm.relax.VirtualMachine(tvm.runtime.load_module(folder + "/graph.so"), device)["main"]
results = main(*(tvm.runtime.tensor(array, device) for array in np.load(folder + "/inputs.npz").values()))
np.savez(folder + "/results.npz", *(result.numpy() for result in results))
assert "tvm_vision" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=120)
    assert_same(tuple(np.load(tmp_path / "results.npz").values()), expected, tolerance)


def cuda_source(executable):
    modules = executable.mod._collect_from_import_tree(lambda module: module.kind == "cuda")
    return "".join(module.inspect_source("cuda") for module in modules)


def test_a_graph_has_the_kernels_of_a_direct_call():
    def kernels(source):
        return re.sub(r"cse_v\d+|\w+_kernel", "_", source[source.rindex('extern "C" __global__') :]).strip()

    module = sample_module("unletterbox", is_symbolic=True)[0]
    gpu = Cuda(CUDA.attrs["arch"])
    direct = CudaSource.generate(lower(Variant("unletterbox"), gpu.schedule()).function, gpu.arch).device_code
    with tvm.transform.PassContext(disabled_pass=codegen._IDLE_PASSES):
        assert kernels(cuda_source(tvm.compile(module, CUDA))) == kernels(direct)


@pytest.mark.parametrize("operator", ["letterbox", "unletterbox", "multiclass_nms"])
def test_kernels_take_only_scalars_that_tvms_runtime_can_pass(operator):
    """It refuses any other type, but only when a GPU first launches the kernel."""
    source = cuda_source(tvm.compile(sample_module(operator, is_symbolic=True)[0], CUDA))
    parameters = ", ".join(re.findall(r"_kernel\w*\((.*)\) {", source)).split(", ")
    types = {parameter.rsplit(" ", 1)[0] for parameter in parameters if "*" not in parameter}
    assert {"int"} <= types <= {"int", "uint", "int64_t", "float", "double"}


def test_sizes_past_the_limit_are_refused():
    def body(builder, boxes, table):
        return tv.relax.multiclass_nms(builder, boxes, table, 0.5, max_output=MAX_ELEMENTS)

    with pytest.raises(ValueError, match="at most 2,000,000,000 elements"):
        module_of([tensor("boxes", [1, 5, 4]), tensor("table", [1, 5, 2])], body)


def test_a_requirement_on_symbolic_sizes_is_checked_when_the_graph_runs(rng):
    run = runner(
        module_of([tensor("x", [1, N, 2, 2])], lambda builder, x: tv.relax.region(builder, x, [[1, 1]] * 2)), CPU
    )
    assert run(scores(rng, 1, 12, 2, 2)).shape == (1, 8, 6)
    with pytest.raises(ValueError, match=r"region: x: expected . anchors x \(5 \+ classes\) channels"):
        run(scores(rng, 1, 7, 2, 2))


def test_symbolic_sizes_past_the_limit_are_refused_when_the_graph_runs(rng, monkeypatch):
    monkeypatch.setattr(calls, "MAX_ELEMENTS", 100)
    monkeypatch.setattr(calls, "_lowered", calls._lowered.__wrapped__)
    run = runner(module_of([tensor("x", [N])], tv.relax.argsort), CPU)
    assert run(np.float32([2, 1])).tolist() == [1, 0]
    with pytest.raises(ValueError, match="argsort: expected arrays of at most 100 elements"):
        run(scores(rng, 101))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((tensor("boxes", [1, N, 5]), tensor("s", [1, N, 2])), ValueError, r"boxes: expected shape \[B, N, 4\]"),
        ((tensor("boxes", [1, N, 4]), tensor("s", [1, N, 2], "int32")), TypeError, "scores: expected one of float32"),
        ((tensor("boxes", [1, 3, 4]), np.zeros((1, 3, 2))), TypeError, "scores: expected a Relax tensor, got ndarray"),
        ((np.zeros((1, 3, 4)), np.zeros((1, 3, 2))), TypeError, "boxes: expected a Relax tensor"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        tv.relax.multiclass_nms(relax.BlockBuilder(), *arguments, 0.5)


def test_the_target_is_never_guessed():
    module = sample_module("sort", is_symbolic=False)[0]
    with pytest.raises(ValueError, match="sort needs a target"):
        relax.transform.LegalizeOps()(module)
    with pytest.raises(ValueError, match="expected a cuda or llvm target, got opencl"):
        tv.relax.UseVisionOps(tvm.target.Target("opencl"))(module)


# Relax's own operators. Their implementations for the CPU say what the replacements have to give.


def sorting_calls(builder, x):
    return [
        relax.op.sort(x, axis=1, descending=True),
        relax.op.argsort(x, axis=1),
        relax.op.argsort(x, dtype="int64"),
        relax.op.topk(x, 3),
        relax.op.topk(x, 2, largest=False, ret_type="values"),
        relax.op.topk(x, 0, ret_type="indices"),
    ]


def all_class_calls(builder, boxes, table):
    settings = relax.const(6, "int64"), relax.const(0.4), relax.const(0.3)
    forms = (relax.op.all_class_non_max_suppression(boxes, table, *settings, form) for form in ("onnx", "tensorflow"))
    return list(map(builder.emit, forms))


TABLE_OPTIONS = [
    {"max_output_size": 9},
    {"top_k": 25, "return_indices": False},
    {"force_suppress": True, "return_indices": False, "invalid_to_bottom": True},
]


def table_calls(builder, data):
    valid = builder.emit(relax.op.get_valid_counts(data, 0.2))
    return [valid, *(relax.op.non_max_suppression(valid[1], valid[0], valid[2], **o) for o in TABLE_OPTIONS)]


@functools.cache
def stock(body):
    """A graph of Relax's own operators, inputs for it, and what TVM makes of them."""
    rng = np.random.default_rng(0)
    boxes = np.stack([clustered_boxes(rng, 70, 7) for _ in range(2)])
    boxes[:, ::3] = boxes[:, ::3, [2, 1, 0, 3]]
    data = np.concatenate([rng.integers(-1, 3, (2, 70, 1)), scores(rng, 2, 70, 1), boxes], -1, dtype="float32")
    arrays = {
        sorting_calls: [scores(rng, 2, 50, 7).round(1)],
        all_class_calls: [boxes, scores(rng, 2, 3, 70) * np.float32([[1], [0.2], [0.33]])],
        table_calls: [data],
    }[body]
    module = module_of([tensor(f"x{i}", array.shape) for i, array in enumerate(arrays)], body)
    return module, arrays, runner(module, CPU)(*arrays)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("body", [sorting_calls, all_class_calls, table_calls])
def test_the_pass_keeps_a_graphs_results(body, target):
    module, arrays, expected = stock(body)
    replaced = tv.relax.UseVisionOps(target)(module)
    assert relax.analysis.well_formed(replaced) is not False
    assert not {"R.sort", "R.argsort", "R.topk", "R.vision"} & set(re.findall(r"R\.\w+", replaced["main"].script()))
    assert_same(runner(replaced, target)(*arrays), expected)


def test_the_pass_makes_nms_build_for_cuda():
    module = stock(all_class_calls)[0]
    source = cuda_source(tvm.compile(tv.relax.UseVisionOps(CUDA)(module), CUDA))
    assert b"vision_all_class_nms_kernel" in nvrtc.find().compile(source, "sm_90")


@pytest.mark.parametrize(
    ("operator", "is_symbolic"),
    [("argsort", False), ("argsort", True), ("nms", False), ("nms", True), ("proposal", True)],
)
def test_a_graph_drives_the_cuda_schedules(operator, is_symbolic, emulate, monkeypatch):
    """Their scratch sizes have branches, which Relax computes. The emulator stands in for the `call_tir`."""
    emulate("shuffled")
    make_call = calls.make_call

    def emulated_call(builder, variant, arguments, target):
        node = make_call(relax.BlockBuilder(), variant, arguments, CUDA)
        size = size_of(list(map(calls._described, arguments)))
        module = load_or_build(tuned(variant, f"cuda:{CUDA.attrs['arch']}", size), EmulatedCuda("sm_90"))
        tvm.register_global_func("emulated", module.function, override=True)
        return relax.call_dps_packed("emulated", node.args[1], list(node.ty_args[0].fields))

    monkeypatch.setattr(calls, "make_call", emulated_call)
    module, arrays, expected, tolerance = sample_module(operator, is_symbolic)
    assert_same(runner(module, CPU)(*arrays), expected, tolerance)


def test_the_cuda_schedules_of_the_table_operators(emulate):
    _, (data,), (valid, _, ranked, _) = stock(table_calls)
    emulate("shuffled")
    place = place_of(data, "data")
    assert_same(tuple(call(place, "valid_rows", data, 0.2)), valid)
    assert_same(call(place, "table_nms", valid[1], valid[0], valid[2], 0.5, 0.0, 25, 70, result="ranked")[0], ranked)


def test_soft_nms_is_left_to_the_cpu():
    def body(builder, *inputs):
        return relax.op.non_max_suppression(*inputs, soft_nms_sigma=0.5)

    module = module_of([tensor("data", [1, 9, 6]), tensor("count", [1], "int32"), tensor("i", [1, 9], "int32")], body)
    tvm.ir.assert_structural_equal(tv.relax.UseVisionOps(CPU)(module), module)
    with pytest.raises(ValueError, match="soft NMS runs only on the CPU"):
        tv.relax.UseVisionOps(CUDA)(module)
