"""The Relay bridge. `tests/test_relay.py` runs this under TVM 0.19, beside a folder `ops` of compiled operators."""

import ctypes
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.contrib import graph_executor

import tvm_vision as tv
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import SAMPLES, clustered_boxes, rpn_outputs, scores

ops = tv.relay.load("ops")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def module_of(body, *arrays):
    inputs = [relay.var(f"x{i}", shape=array.shape, dtype=array.dtype.name) for i, array in enumerate(arrays)]
    result = body(*inputs)
    return tvm.IRModule.from_expr(relay.Function(inputs, relay.Tuple(result) if isinstance(result, tuple) else result))


def run(module, *arrays):
    executor = graph_executor.GraphModule(relay.build(module, "llvm")["default"](tvm.cpu()))
    executor.run(**{f"x{i}": array for i, array in enumerate(arrays)})
    results = tuple(executor.get_output(i).numpy() for i in range(executor.get_num_outputs()))
    return results[0] if len(results) == 1 else results


def replaced(module):
    result = tv.relay.UseVisionOps(ops)(module)
    called = set()
    relay.analysis.post_order_visit(result["main"], lambda e: isinstance(e, tvm.ir.Op) and called.add(e.name))
    assert not called & {"vision.proposal", "argsort", "topk", "vision.all_class_non_max_suppression"}
    tvm.ir.assert_structural_equal(*(relay.transform.InferType()(m)["main"].ret_type for m in (result, module)))
    return result


@pytest.mark.parametrize("operator", ["proposal", "argsort", "topk", "region"])
def test_operators_have_the_public_interface(rng, operator):
    arguments, options, tolerance = SAMPLES[operator](rng)
    arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
    module = module_of(lambda *inputs: getattr(ops, operator)(*inputs, *arguments[len(arrays) :], **options), *arrays)
    assert_same(run(module, *arrays), getattr(tv.reference, operator)(*arguments, **options), tolerance)


def test_nms_is_padded_and_an_entry_gives_the_count(rng):
    arrays = clustered_boxes(rng, 300), scores(rng, 300)
    module = module_of(lambda b, s: (ops.nms(b, s * s, 0.5), ops["nms"](b, s * s, 0.5, np.nan, 300)[1]), *arrays)
    (indices, (count,)), expected = run(module, *arrays), tv.reference.nms(arrays[0], arrays[1] ** 2, 0.5)
    assert indices.tolist() == [*expected, *[-1] * (300 - count)]


def test_tensors_are_not_copied(rng, monkeypatch):
    x, seen = tvm.nd.array(scores(rng, 2, 9)), []
    library = relay.build(module_of(ops.argsort, x.numpy()), "llvm")
    assert [node["op"] for node in json.loads(library.get_graph_json())["nodes"]] == ["null", "tvm_op"]
    # A DLPack description starts with the address of the data.
    monkeypatch.setattr(
        ops["argsort"], "_function", lambda x, *_: seen.append(ctypes.c_uint64.from_address(x.value).value)
    )
    executor = graph_executor.GraphModule(library["default"](tvm.cpu()))
    executor.set_input_zero_copy("x0", x)
    executor.run()
    assert seen == [x.handle.contents.data]


def test_proposal_against_relays_own(rng):
    arrays = rpn_outputs(rng, 1, 6, 9, 7)
    settings = (2.0, 4.0), (0.5, 1.0, 2.0), 16, 0.6, 120, 40, 8, False
    module = module_of(lambda *inputs: relay.vision.proposal(*inputs, *settings), *arrays)
    # This build of TVM gives LLVM invalid debugging records for the floats that this pass names.
    with tvm.transform.PassContext(disabled_pass=["tir.CommonSubexprElimTIR"]):
        expected = run(module, *arrays)
    assert_same(run(replaced(module), *arrays), expected, 1e-5)


def test_sorting_against_relays_own(rng):
    def body(x):
        both = relay.topk(x, 3, axis=0, is_ascend=True, dtype="int64")
        return (
            *(both[0] * both[0], both[1], relay.argsort(x, axis=1), relay.topk(x, 0, ret_type="indices")),
            relay.argsort(relay.reshape(relay.topk(x, 2, ret_type="values"), [-1]), is_ascend=False, dtype="float32"),
        )

    x = scores(rng, 5, 40, 6).round(1)
    assert_same(run(replaced(module_of(body, x)), x), run(module_of(body, x), x))


@pytest.mark.parametrize(("form", "limit"), [("onnx", 5), ("onnx", -1), ("onnx", None), ("tensorflow", 5)])
def test_nms_against_relays_own(rng, form, limit):
    def body(boxes, table, given):
        most = given if limit is None else limit
        return relay.vision.all_class_non_max_suppression(boxes, table, most, 0.4, 0.3, form).astuple()

    arrays = np.stack([clustered_boxes(rng, 90, 9) for _ in range(2)]), scores(rng, 2, 3, 90), np.array(4, "int32")
    module = module_of(body, *arrays)
    found, expected = run(replaced(module), *arrays), run(module, *arrays)
    if form == "onnx":  # Relay leaves the padding unwritten.
        expected[0][expected[1][0] :] = 0
    assert_same(found, expected)


def test_a_deep_network(rng):
    def body(x):
        for _ in range(700):
            x = relay.nn.relu(x)
        return relay.argsort(x)

    assert "tvm_vision.argsort" in str(replaced(module_of(body, scores(rng, 2, 3)))["main"].body)


def test_an_exported_graph_runs_in_a_new_process(tmp_path):
    relay.build(module_of(ops.argsort, np.zeros((1, 3), "float32")), "llvm").export_library(str(tmp_path / "graph.so"))
    script = """
import sys, numpy as np, tvm, tvm_vision.relay
from tvm.contrib import graph_executor
tvm_vision.relay.load("ops")
executor = graph_executor.GraphModule(tvm.runtime.load_module(sys.argv[1])["default"](tvm.cpu()))
executor.run(x0=np.float32([[3, 1, 2]]))
assert executor.get_output(0).numpy().tolist() == [[1, 2, 0]]
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "graph.so"], check=True)


def test_what_is_missing_or_wrong_is_named():
    with pytest.raises(
        ValueError, match=r"tvm-vision compile 'argsort_7=argsort:dtype=float64,index_dtype=int64,rank=2'"
    ):
        ops.argsort(relay.var("x", shape=(2, 3), dtype="float64"))
    with pytest.raises(ValueError, match="expected a static shape"):
        ops.argsort(relay.var("x", shape=(relay.Any(), 3)))
    with pytest.raises(ValueError, match=r"boxes: expected shape \[N, 4\], got \[3, 5\]"):
        ops.nms(relay.var("boxes", shape=(3, 5)), relay.var("scores", shape=(3,)), 0.5)
    with pytest.raises(Exception, match="argsort was compiled for cpu:generic, not for c"):
        relay.build(module_of(ops.argsort, np.zeros((1, 3), "float32")), "c")


def test_the_pass_leaves_operators_that_the_folder_lacks(rng, tmp_path):
    manifest = json.loads(Path("ops/manifest.json").read_text())
    del manifest["operators"]["topk"]
    shutil.copytree("ops", tmp_path / "ops")
    (tmp_path / "ops/manifest.json").write_text(json.dumps(manifest))
    module = module_of(lambda x: relay.argsort(relay.topk(x, 2, ret_type="values")), scores(rng, 2, 9))
    text = str(tv.relay.UseVisionOps(tv.relay.load(tmp_path / "ops"))(module))
    assert " topk(" in text
    assert "tvm_vision.argsort" in text
