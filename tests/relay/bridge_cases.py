"""A folder's operators in Relay graphs. `tests/test_relay.py` runs this under TVM 0.19."""

import ctypes
import json
import lzma
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relay, te
from tvm.contrib import graph_executor

import tvm_vision as tv
from tests.relay.graphs import module_of, ops, run, runner
from tvm_vision.relay.bridge import Bridge
from tvm_vision.relay.shapes import TensorType, output_shapes, output_types
from tvm_vision.runtime.manifest import Manifest
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import SAMPLES, clustered_boxes, random_image, scores

TESTS = Path(__file__).parents[1]
RELEASED = TESTS / "data/released"


@pytest.mark.parametrize("operator", ["proposal", "topk", "region", "detr_detect"])
def test_operators_have_the_public_interface(rng, operator):
    arguments, options, tolerance = SAMPLES[operator](rng)
    arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
    module = module_of(lambda *inputs: getattr(ops, operator)(*inputs, *arguments[len(arrays) :], **options), *arrays)
    assert_same(run(module, *arrays), getattr(tv.reference, operator)(*arguments, **options), tolerance)


def test_a_call_takes_only_the_variant_with_its_options(rng):
    """The folder's one `letterbox` antialiases and normalizes. A call that only normalizes has the same arguments."""
    image = random_image(rng, 70, 50, 3)[None]
    options = {"antialias": True, "mean": (0.4, 0.5, 0.6), "std": 0.2}
    found = run(module_of(lambda x: ops.letterbox(x, (32, 32), **options), image), image)
    assert_same(found, tv.reference.letterbox(image, (32, 32), **options), 1e-5)
    with pytest.raises(ValueError, match="lacks this variant of letterbox"):
        module_of(lambda x: ops.letterbox(x, (32, 32), mean=0.5), image)


def test_nms_is_padded_and_an_entry_gives_the_count(rng):
    arrays = clustered_boxes(rng, 300), scores(rng, 300)
    module = module_of(lambda b, s: (ops.nms(b, s * s, 0.5), ops["nms"](b, s * s, 0.5, np.nan, 300)[1]), *arrays)
    (indices, (count,)), expected = run(module, *arrays), tv.reference.nms(arrays[0], arrays[1] ** 2, 0.5)
    assert indices.tolist() == [*expected, *[-1] * (300 - count)]


def test_both_lists_of_soft_nms_are_padded(rng):
    arrays = clustered_boxes(rng, 300), scores(rng, 300)
    found, expected = run(module_of(ops.soft_nms, *arrays), *arrays), tv.reference.soft_nms(*arrays)
    for padded, values, padding in zip(found, expected, (0, -1), strict=True):
        assert padded.tolist() == [*values, *[padding] * (300 - len(values))]


def test_tensors_are_not_copied(rng):
    x = tvm.nd.array(scores(rng, 2, 9))
    library = relay.build(module_of(ops.argsort, x.numpy()), "llvm")
    assert [node["op"] for node in json.loads(library.get_graph_json())["nodes"]] == ["null", "tvm_op"]
    assert "AllocWorkspace" not in library.get_lib().get_source()


def test_scratch_memory_suits_every_target():
    entry = Manifest.read(Path("ops")).entries["argsort"]
    greedy = entry._replace(target="cuda:sm_80", sha256="0", signature=entry.signature._replace(scratch="123456"))
    bridge = Bridge(Manifest({"argsort": [entry, greedy]}), "argsort")
    (indices,) = bridge(relay.var("x", shape=(2, 9)), *[0] * (len(entry.signature.arguments) - 1))
    assert list(relay.transform.InferTypeLocal(indices.tuple_value).fields[-1].shape) == [123456]


def test_shape_functions_agree_with_the_formulas_for_every_target():
    """The formulas for CUDA's scratch memory have the most branches, and only here are they evaluated in a graph."""
    signatures = [entry.signature for entry in Manifest.read(Path("ops")).builds["proposal"]]
    assert len(signatures) == 2
    shapes = [te.placeholder([len(parameter.shape)], "int64") for parameter in signatures[0].arguments[:4]]
    scalars = 16.0, 0.7, 6000, 300, 16.0
    outputs = output_shapes(signatures, [*shapes, *scalars])
    function = tvm.build(te.create_schedule([output.op for output in outputs]), [*shapes, *outputs], "llvm")
    for batch, height, width in [(0, 5, 5), (1, 0, 9), (1, 3, 4), (1, 38, 63), (40, 38, 63), (2, 400, 700)]:
        sizes = (batch, 18, height, width), (batch, 36, height, width), (batch, 3), (9, 4)
        found = [tvm.nd.empty(output.shape, "int64") for output in outputs]
        function(*(tvm.nd.array(np.int64(size)) for size in sizes), *found)
        expected = output_types(signatures, [*(TensorType(size, "float32") for size in sizes), *scalars])
        assert [tuple(shape.numpy()) for shape in found] == [output.shape for output in expected]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the files hold machine code for x86-64")
@pytest.mark.parametrize("files", [RELEASED, RELEASED / "0c02028"], ids=["95cb780", "0c02028"])
def test_folders_and_graphs_of_earlier_releases(tmp_path, files):
    shutil.unpack_archive(files / "operators-x86_64.tar.xz", tmp_path)
    (tmp_path / "graph.so").write_bytes(lzma.decompress((files / "relay-graph-x86_64.so.xz").read_bytes()))
    released = tv.relay.load(tmp_path / "operators")
    arrays = np.float32([[0, 0, 10, 10], [1, 0, 11, 10], [50, 50, 60, 60]]), np.float32([0.8, 0.9, 0.7])
    executor = graph_executor.GraphModule(tvm.runtime.load_module(str(tmp_path / "graph.so"))["default"](tvm.cpu()))
    executor.run(boxes=arrays[0], scores=arrays[1])
    assert executor.get_output(0).numpy().tolist() == [1, 2, -1]
    assert run(module_of(lambda *inputs: released.nms(*inputs, 0.5), *arrays), *arrays).tolist() == [1, 2, -1]

    if "letterbox" in released.operators:  # Its options have been renamed and added to since.
        image = random_image(np.random.default_rng(0), 30, 20, 3)
        found = run(module_of(lambda x: released.letterbox([x], (16, 16)), image), image)
        assert_same(found, tv.reference.letterbox([image], (16, 16)), 1e-6)


def test_a_graph_is_built_with_another_machines_folder_and_refused_when_it_runs(tmp_path):
    manifest = Manifest.read(Path("ops"))
    builds = {"argsort": [entry._replace(sha256="0") for entry in manifest.builds["argsort"]]}
    (tmp_path / "manifest.json").write_bytes(Manifest(builds, "riscv64").encode())
    x = np.zeros((1, 3), "float32")
    function = runner(module_of(tv.relay.load(tmp_path).argsort, x))
    with pytest.raises(ValueError, match="was compiled for riscv64, and this machine is"):
        function(x)


def test_what_is_missing_or_wrong_is_named():
    with pytest.raises(
        ValueError, match=r"tvm-vision compile argsort_\w+=argsort:dtype=float64,index_dtype=int64,rank=2 "
    ):
        ops.argsort(relay.var("x", shape=(2, 3), dtype="float64"))
    with pytest.raises(ValueError, match="expected a static shape"):
        ops.argsort(relay.var("x", shape=(relay.Any(), 3)))
    with pytest.raises(ValueError, match=r"boxes: expected shape \[N, 4\], got \[3, 5\]"):
        ops.nms(relay.var("boxes", shape=(3, 5)), relay.var("scores", shape=(3,)), 0.5)
    with pytest.raises(tvm.TVMError, match="argsort: the number of arguments is wrong"):
        tvm.get_global_func(ops["argsort"].name)(1)
    with pytest.raises(Exception, match=r"argsort was compiled for .*cpu:generic, not for c"):
        relay.build(module_of(ops.argsort, np.zeros((1, 3), "float32")), "c")


def test_cuda_takes_the_devices_library_and_the_runtimes_stream(tmp_path, monkeypatch, capfd):
    """With no GPU, the driver and the stream are stand-ins, and the graph's one call is made by hand."""
    grey = tv.relay.load("gpus")["grey"]
    image = np.zeros((2, 2, 3), "uint8")
    library = relay.build(module_of(lambda x: grey(x)[0], image), tvm.target.Target("cuda -arch=sm_80", host="llvm"))
    assert grey.name in library.get_lib().get_source()

    flags = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"
    subprocess.run(["gcc", *flags, TESTS / "c/driver.c", "-o", tmp_path / "driver.so"], check=True)
    driver = ctypes.CDLL(tmp_path / "driver.so")
    monkeypatch.setenv("STAND_IN_GPU", "90 227 13")
    tvm.register_func("runtime.get_cuda_stream", lambda: ctypes.c_void_p(7), override=True)
    arrays = [tvm.nd.array(array) for array in (image, image[..., 0], np.zeros(1, "int64"))]
    tensors = [type(array.handle.contents).from_buffer_copy(array.handle.contents) for array in arrays]
    for tensor in tensors:
        tensor.device = tvm.cuda()
    tvm.get_global_func(grey.name)(*(tvm.nd._make_array(ctypes.pointer(tensor), True, False) for tensor in tensors))
    driver.fflush(None)
    assert capfd.readouterr().out.endswith("gpus/cuda-sm_90/grey.so on stream 7\n")
