"""`tvm_vision.onnx.session`, against ONNX's node tests and stock onnxruntime."""

import importlib
import io
import itertools
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.rpn import AnchorGenerator

import tvm_vision as tv
from tests import emulator
from tests.backends import to_numpy
from tests.sessions import (
    CPU,
    CUDA,
    HAS_CUDA_PROVIDER,
    NMS,
    check,
    detections,
    onnxruntime,
    operators_of,
    parse,
    run,
    save_with_external_data,
    stock,
)
from tests.test_onnx_export import export
from tests.test_torch_tracing import Call
from tvm_vision.api import OPERATORS
from tvm_vision.compiler.cache import cache_folder
from tvm_vision.compiler.variant import Variant
from tvm_vision.onnx import domain, replacements, rewrite, sessions
from tvm_vision.runtime.fit import Needs
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import clustered_boxes, scores

needs_cuda_provider = pytest.mark.skipif(not HAS_CUDA_PROVIDER, reason="needs onnxruntime-gpu and a GPU")

ANY_NMS = """
    suppress (float[] boxes, float[] scores, int64[] limit, float[] iou, float[] threshold) => (int64[M, 3] selected) {
        selected = NonMaxSuppression<center_point_box = %d>(boxes, scores, limit, iou, threshold)
    }
"""
TOP_K = "top (float[B, C, N] x, int64[1] k) => (float[] v, int64[] i) { v, i = TopK<axis = -1, %s>(x, k) }"
ROI_ALIGN = """
    pool (float[B, C, H, W] x, float[K, 4] rois, int64[K] images) => (float[] y) {
        y = RoiAlign<output_height = 3, output_width = 5, spatial_scale = 0.25, %s>(x, rois, images)
    }
"""


class EmulatedOnTheHost(emulator.EmulatedCuda):
    """The adapter takes it for code that the CPU provider can run."""

    def needs(self):
        return Needs()


@pytest.fixture(params=[CPU, *[CUDA] * HAS_CUDA_PROVIDER])
def providers(request):
    return [request.param]


@pytest.fixture
def replacing_all(providers, monkeypatch):
    """As `providers`, with TopK and RoiAlign replaced on all of them."""
    monkeypatch.setattr(sessions, "standard_operators", lambda *_: replacements.standard_operators(True, True))
    return providers


def nms_arguments(boxes, values, limit=100, iou=0.5, threshold=0.0):
    return boxes, values, np.int64([limit]), np.float32([iou]), np.float32([threshold])


def node_cases(operator):
    importlib.import_module(f"onnx.backend.test.case.node.{operator.lower()}")
    return [case for case in onnx.backend.test.case.node._NodeTestCases if case.model.graph.node[0].op_type == operator]


@pytest.mark.parametrize(
    ("operator", "replaced", "tolerance"), [("NonMaxSuppression", 10, 0), ("TopK", 3, 0), ("RoiAlign", 2, 1e-3)]
)
def test_onnxs_node_tests(replacing_all, operator, replaced, tolerance):
    """onnxruntime has no TopK of uint64, and its RoiAlign with mode="max" differs from ONNX's."""
    count = 0
    for case in node_cases(operator):
        if not case.name.endswith(("uint64", "mode_max")):
            model, (inputs, expected) = onnx.ModelProto(), case.data_sets[0]
            model.CopyFrom(case.model)
            model.ir_version, model.opset_import[0].version = 9, 17
            session = tv.onnx.session(model, replacing_all)
            assert_same(run(session, *inputs), tuple(expected), tolerance)
            count += operator not in operators_of(session)
    assert count >= replaced


@pytest.mark.parametrize("kernels", ["cpu", "gpu" if HAS_CUDA_PROVIDER else "emulator"])
def test_nms_equals_onnxruntimes(rng, kernels, monkeypatch):
    if kernels == "emulator":
        emulator.set_order("shuffled")
        monkeypatch.setattr(sessions, "parse_target", lambda _: EmulatedOnTheHost("sm_90"))
    shapes = (1, 1, 200), (2, 1, 700), (3, 5, 333), (0, 3, 9), (2, 0, 9), (2, 3, 0), (1, 1, 0), (1, 1, 1)
    settings = (2**63 - 1, 0.5, 0), (3, 0.01, -np.inf), (0, 0.5, 0), (-5, 0.5, 0), (40, 0, 0.1), (9, 1, np.nan)
    cases = [nms_arguments(*detections(rng, *shape), *own) for shape, own in itertools.product(shapes, settings)]
    for centered in (0, 1):
        model, own_cases = parse(ANY_NMS % centered), cases[centered :: 1 + 6 * centered]
        session = check(model, [CUDA if kernels == "gpu" else CPU], *own_cases)
        assert "NonMaxSuppression" not in operators_of(session)


def test_a_low_limit_that_takes_most_candidates_to_reach(rng, providers):
    """The CPU's kernel sorts more of them at each of several attempts."""
    boxes = np.float32([[[0, 0, 9, 9]] * 5000])
    values = scores(rng, 1, 2, 5000)
    boxes[0, values[0].argmin(1)] += [[20], [40]]
    session = check(parse(ANY_NMS % 0), providers, nms_arguments(boxes, values, 3, 0.5, -1))
    assert len(run(session, *nms_arguments(boxes, values, 3, 0.5, -1))[0]) == 6


@pytest.mark.parametrize("inputs", ["", ", limit", ", limit, iou", ', limit, "", threshold'])
def test_optional_inputs_of_nms(rng, providers, inputs):
    model = parse((ANY_NMS % 0).replace(", limit, iou, threshold)", f"{inputs})"))
    boxes, values = detections(rng, 2, 2, 50)
    values[0, 0, :5] = -np.inf
    check(model, providers, nms_arguments(boxes, values))


def test_nms_in_subgraphs_and_functions(rng, providers):
    model = parse("""
        nested (float[B, N, 4] boxes, float[B, C, N] scores, bool flag) => (int64[] a, int64[] b, int64[] c)
            <int64[1] limit = {7}, float[1] iou = {0.3}, int64 turns = {2}, bool always = {1}> {
            a = If(flag) <
                then_branch = yes () => (int64[M, 3] x) { x = NonMaxSuppression(boxes, scores, limit, iou) },
                else_branch = no () => (int64[M, 3] x) { x = local.outer(boxes, scores, limit, iou) }>
            b = Loop(turns, always) <body = turn (int64 i, bool go) => (bool again, int64[M, 3] y) {
                again = Identity(go)
                y = local.inner<centered = 0>(boxes, scores, limit, iou)
            }>
            c = local.inner(boxes, scores, limit, iou)
        }
        <domain: "local", opset_import: ["": 17]>
        inner <centered: int = 1> (p, q, r, s) => (t) {
            t = NonMaxSuppression<center_point_box: int = @centered>(p, q, r, s)
        }
        <domain: "local", opset_import: ["": 17, "local": 1]>
        outer (p, q, r, s) => (t) { t = local.inner<centered = 1>(p, q, r, s) }
    """)
    before = model.SerializeToString()
    session = check(model, providers, *((*detections(rng, 2, 3, 90), flag) for flag in (True, False)))
    assert operators_of(session).count("onnx_nms") == 4
    assert model.SerializeToString() == before


def test_top_k(rng, replacing_all):
    x = scores(rng, 2, 3, 5000).round(2)
    for options in ("largest = 1", "largest = 0"):
        session = check(parse(TOP_K % options), replacing_all, *((x, [k]) for k in (0, 1, 300, 5000)))
        assert "onnx_topk" in operators_of(session)
    assert run(session, x[:0], [1])[1].shape == (0, 3, 1)  # onnxruntime 1.30 crashes on this.
    with pytest.raises(InvalidArgument, match="K: expected at most 5000, the length of axis 2, got 5001"):
        run(session, x, [5001])
    first_form = parse("top (float[B, C, N] x) => (float[] v, int64[] i) { v, i = TopK<k = 4>(x) }", opset=9)
    assert "onnx_topk" in operators_of(check(first_form, replacing_all, [x]))
    assert "TopK" in operators_of(tv.onnx.session(parse(TOP_K % "sorted = 0"), replacing_all))


@pytest.mark.parametrize(
    ("options", "opset"),
    [
        ("sampling_ratio = 2", 10),
        ("sampling_ratio = 0", 16),
        ('coordinate_transformation_mode = "output_half_pixel"', 16),
    ],
)
def test_roi_align(rng, replacing_all, options, opset):
    x, rois, images = scores(rng, 2, 6, 20, 30), clustered_boxes(rng, 50) / 5 - 10, rng.integers(0, 2, 50)
    cases = (x, rois, images), (x, rois[:0], images[:0])
    session = check(parse(ROI_ALIGN % options, opset), replacing_all, *cases, tolerance=1e-5)
    assert "onnx_roi_align" in operators_of(session)
    assert "RoiAlign" in operators_of(tv.onnx.session(parse(ROI_ALIGN % 'mode = "max"', opset), replacing_all))


def test_what_is_replaced_depends_on_the_provider(providers):
    model = parse(ROI_ALIGN % "sampling_ratio = 2")
    assert operators_of(tv.onnx.session(model, providers)) == ["RoiAlign"]
    asked = operators_of(tv.onnx.session(model, providers, replace_roi_align=True))
    assert asked[-1] == ("onnx_roi_align" if providers == [CUDA] else "RoiAlign")
    assert operators_of(tv.onnx.session(parse(TOP_K % "largest = 1"), [CPU])) == ["TopK"]


@pytest.mark.filterwarnings("ignore")
def test_torchvisions_faster_rcnn(rng, providers):
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    anchors = AnchorGenerator(((16, 32),), ((0.5, 1.0),))
    limits = {"rpn_pre_nms_top_n_test": 200, "rpn_post_nms_top_n_test": 50}
    model = FasterRCNN(backbone, 4, 96, 128, rpn_anchor_generator=anchors, **limits).eval()
    images, file = [scores(rng, 3, 96, 128) for _ in range(3)], io.BytesIO()
    torch.onnx.export(model, ([torch.from_numpy(images[0])],), file, dynamo=False, opset_version=17)
    ours, theirs = tv.onnx.session(file.getvalue(), providers), stock(file.getvalue(), providers)
    left = {"NonMaxSuppression", "TopK", "RoiAlign"} & set(operators_of(ours))
    assert left == ({"RoiAlign"} if providers == [CUDA] else {"RoiAlign", "TopK"})
    for image in images[1:]:
        assert len(run(ours, image)[0]) > 10
        assert_same(run(ours, image), run(theirs, image))


def test_a_trained_yolox_with_nms_appended(outside_data, providers):
    head = np.load(outside_data / "yolox_nano.npz")["head"].astype("float32")
    values = np.ascontiguousarray((head[..., 4:5] * head[..., 5:]).transpose(0, 2, 1))
    boxes = np.concatenate([head[..., :2], np.exp(head[..., 2:4])], 2)
    check(parse(ANY_NMS % 1), providers, *(nms_arguments(boxes, values, 300, 0.45, t) for t in (0.25, 0.001)))


def our_nms_model(iou_threshold=0.5):
    """With a computed scalar, and constant ones."""
    call = domain.Call(Variant("nms"), ["boxes", "scores", iou_threshold, float("nan"), "limit"])
    model = parse("ours (float[N, 4] boxes, float[M] scores, int64 limit) => (int64[] indices, int32[1] count) {}")
    model.graph.node.append(domain.make_node(call, ["indices", "count"], "suppress"))
    model.opset_import.append(helper.make_opsetid(domain.DOMAIN, domain.VERSION))
    return model


def test_a_node_of_our_domain(rng, providers):
    assert replacements.OUR_DOMAIN == domain.DOMAIN
    session = tv.onnx.session(our_nms_model(), providers)
    for n, limit in ((500, 2**63 - 1), (90, 7), (0, 5)):
        boxes, values = clustered_boxes(rng, n), scores(rng, n)
        indices, (count,) = run(session, boxes, values, limit)
        assert indices.shape == (1, min(n, limit))
        assert_same(indices[0, :count], tv.reference.nms(boxes, values, 0.5, max_output=min(n, limit)))


def test_the_nodes_that_follow_know_the_shapes_of_our_results():
    """Also in a model that does not declare them, such as one that `onnx.compose` has joined."""
    model = parse("ours (float[90, 4] boxes, float[M] scores) => (int64[2] shape) { shape = Shape(indices) }")
    call = domain.Call(Variant("nms"), ["boxes", "scores", 0.5, 0.0, 20])
    model.graph.node.insert(0, domain.make_node(call, ["indices", "count"]))
    rewrite.rewrite(model, [], standard=())
    declared = {value.name: helper.printable_type(value.type) for value in model.graph.value_info}
    assert declared == {"indices": "INT64, 1x20", "count": "INT32, 1"}


def test_a_bad_call_is_an_onnxruntime_error_with_our_message(rng, providers):
    standard, ours = (tv.onnx.session(model, providers) for model in (parse(ANY_NMS % 0), our_nms_model()))
    boxes, values = detections(rng, 1, 2, 9)
    cases = {
        "scores: expected 9 along axis 2, got 8": (standard, *nms_arguments(boxes, values[..., 1:])),
        "boxes: expected rank 3, got 2": (standard, *nms_arguments(boxes[0], values)),
        "iou_threshold: expected at most 1, got 1.5": (standard, *nms_arguments(boxes, values, iou=1.5)),
        "iou_threshold: expected one number, got 0": (standard, boxes, values, [1], values[0, 0, :0], values[0, 0, :1]),
        "scores: expected 9 along axis 0, got 3": (ours, boxes[0], values[0, 0, :3], 5),
        "max_output: expected at least 0, got -1": (ours, boxes[0], values[0, 0], -1),
    }
    for message, call in cases.items():
        with pytest.raises(InvalidArgument, match=re.escape(message)):
            run(*call)
    assert len(run(standard, *nms_arguments(boxes, values))[0])


def test_a_bad_model_or_argument_is_refused(tmp_path):
    (tmp_path / "notes.onnx").write_text("not a model")
    damaged, later = our_nms_model(), our_nms_model()
    del damaged.graph.node[0].input[-1]
    later.opset_import[-1].version += 1
    cases = {
        "notes.onnx: expected an ONNX model": [tmp_path / "notes.onnx"],
        "model: expected an ONNX model, got something with no graph": [b""],
        "model: expected a path, bytes or an onnx.ModelProto, got int": [3],
        "providers: expected a list of names or (name, options) pairs, got 'cpu'": [parse(NMS), "cpu"],
        "the nms node 'suppress': expected the 3 inputs": [damaged],
        "upgrade tvm-vision": [later],
    }
    for message, arguments in cases.items():
        with pytest.raises((ValueError, TypeError), match=re.escape(message)):
            tv.onnx.session(*arguments)


def test_threads_share_a_session(rng, providers):
    ours, theirs = tv.onnx.session(parse(NMS), providers), stock(parse(NMS))
    cases = [detections(rng, 1 + i % 3, 1 + i % 4, 100 + 37 * i) for i in range(24)]
    with ThreadPoolExecutor(6) as pool:
        found = tuple(pool.map(lambda case: run(ours, *case), cases * 4))
    assert_same(found, tuple(run(theirs, *case) for case in cases) * 4)


def test_options_serve_several_sessions(rng, providers):
    options, case = onnxruntime.SessionOptions(), detections(rng, 1, 2, 50)
    options.intra_op_num_threads = 3
    made = [tv.onnx.session(model, providers, options) for model in (parse(NMS), our_nms_model(), parse(NMS))]
    assert made[2].get_session_options().intra_op_num_threads == 3
    made[2].set_providers([CPU])
    for session in made[::2]:
        assert_same(run(session, *case), run(stock(parse(NMS)), *case))


@pytest.mark.parametrize("most_bytes", [0, sessions._MOST_MODEL_BYTES], ids=["too large to embed", "embedded"])
def test_external_data(rng, providers, tmp_path, monkeypatch, most_bytes):
    """The same options for models in two folders, and symbolic links as in Hugging Face's cache."""
    monkeypatch.setattr(sessions, "_MOST_MODEL_BYTES", most_bytes)
    paths = [save_with_external_data(tmp_path / name / "model.onnx", scores(rng, 400)) for name in ("a", "b")]
    options, case = onnxruntime.SessionOptions(), detections(rng, 1, 2, 400)
    expected = [run(stock(path), *case) for path in paths]
    for path, wanted in zip(paths, expected, strict=True):
        assert_same(run(tv.onnx.session(path, providers, options), *case), wanted)
    assert_same(run(onnxruntime.InferenceSession(paths[0], options, [CPU]), *case), expected[0])

    (tmp_path / "links").mkdir()
    (tmp_path / "a" / "weights.bin").rename(tmp_path / "a" / "blob")
    for name, target in (("model.onnx", "model.onnx"), ("weights.bin", "blob")):
        (tmp_path / "links" / name).symlink_to(tmp_path / "a" / target)
    assert_same(run(tv.onnx.session(tmp_path / "links" / "model.onnx", providers), *case), expected[0])
    with pytest.raises(FileNotFoundError, match=r"its external data 'weights\.bin' is missing"):
        tv.onnx.session(paths[0], providers)


def test_a_cached_session_needs_no_tvm_and_turns_telemetry_off(tmp_path, monkeypatch):
    onnx.save(parse(NMS), tmp_path / "model.onnx")
    tv.onnx.session(tmp_path / "model.onnx", [CPU])
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    code = f"""
import os, sys, tvm_vision
del os.environ["ORT_DISABLE_TELEMETRY"]
class Watch:
    def find_spec(name, *_):
        assert name != "onnxruntime" or os.environ.get("ORT_DISABLE_TELEMETRY") == "1"
        assert name != "tvm"
sys.meta_path.insert(0, Watch)
tvm_vision.onnx.session({str(tmp_path / "model.onnx")!r}, [{CPU!r}])
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_damaged_library_is_built_again(tmp_path, monkeypatch):
    links = []
    monkeypatch.setattr(sessions, "link", lambda library, modules, output, host: links.append(output.write_text("x")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    library = rewrite.Library("empty", {})
    path = sessions._cached_library(library, [])
    assert path.parent == cache_folder()
    assert (sessions._cached_library(library, []), len(links)) == (path, 1)
    path.write_text("")
    assert (sessions._cached_library(library, []).read_text(), len(links)) == ("x", 2)


@needs_cuda_provider
def test_a_cuda_graph_captures_our_node_on_the_users_stream(rng):
    stream, model = torch.cuda.Stream(), our_nms_model()
    del model.graph.input[-1]
    model.graph.initializer.append(numpy_helper.from_array(np.array(500), "limit"))
    session = tv.onnx.session(model, [(CUDA, {"enable_cuda_graph": 1, "user_compute_stream": str(stream.cuda_stream)})])
    arrays = {"boxes": np.zeros((500, 4), "f"), "scores": np.zeros(500, "f")}
    arrays |= {"indices": np.zeros((1, 500), "int64"), "count": np.zeros(1, "int32")}
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda") for name, array in arrays.items()}
    binding = session.io_binding()
    for name, value in values.items():
        (binding.bind_ortvalue_input if name in ("boxes", "scores") else binding.bind_ortvalue_output)(name, value)
    for _ in range(5):
        boxes, confidences = clustered_boxes(rng, 500), scores(rng, 500)
        values["boxes"].update_inplace(boxes)
        values["scores"].update_inplace(confidences)
        torch.cuda.synchronize()
        session.run_with_iobinding(binding)
        kept = values["indices"].numpy()[0, : values["count"].numpy()[0]]
        assert_same(kept, tv.reference.nms(boxes, confidences, 0.5))


@needs_cuda_provider
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("operator", sorted(OPERATORS))
def test_every_exported_operator_runs_on_cuda(operator):
    call = Call(operator)
    inputs = call.inputs(0)
    arrays = [to_numpy(tensor) for tensor in inputs]
    expected = tuple(map(to_numpy, call(*(tensor.cuda() for tensor in inputs))))
    assert_same(run(tv.onnx.session(export(call, arrays), [CUDA], replace_roi_align=True), *arrays), expected, 1e-5)
