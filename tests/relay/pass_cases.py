"""`UseVisionOps` against Relay's own operators on the CPU. `tests/test_relay.py` runs this under TVM 0.19."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.relay.frontend.common import StrAttrsDict

import tvm_vision as tv
from tests.relay.graphs import called, module_of, ops, replaced, run, runner
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import clustered_boxes, rpn_outputs, scores


def test_proposal_against_relays_own(rng):
    arrays = rpn_outputs(rng, 1, 6, 9, 7)
    settings = (2.0, 4.0), (0.5, 1.0, 2.0), 16, 0.6, 120, 40, 8, False
    module = module_of(lambda *inputs: relay.vision.proposal(*inputs, *settings), *arrays)
    assert_same(run(replaced(module), *arrays), run(module, *arrays), 1e-5)


def test_roi_align_against_relays_own(rng):
    """Some boxes are flipped, smaller than a cell or partly off the feature map."""

    def body(features, rois):
        channels_last = relay.transpose(features, [0, 2, 3, 1])
        return (
            relay.vision.roi_align(features, rois, (3, 2), 0.25, 2),
            relay.vision.roi_align(features, rois, (2, 2), 0.125, -1),
            relay.vision.roi_align(channels_last, rois, (2, 3), 0.25, 0, layout="NHWC"),
        )

    rois = np.column_stack([rng.integers(2, size=40), rng.uniform(-12, 60, (40, 4))]).astype("float32")
    arrays = scores(rng, 2, 32, 11, 13), rois
    module = module_of(body, *arrays)
    with tvm.target.Target("llvm"):
        ours = replaced(module)
    assert_same(run(ours, *arrays), run(module, *arrays), 1e-5)


@pytest.mark.parametrize(
    ("shape", "layout", "is_replaced"),
    [((1, 32, 5, 5), "NCHW", True), ((1, 31, 5, 5), "NCHW", False), ((1, 5, 5, 64), "NHWC", False)],
)
def test_roi_align_on_cuda_is_replaced_only_where_ours_is_faster(shape, layout, is_replaced):
    inputs = relay.var("features", shape=shape), relay.var("rois", shape=(3, 5))
    module = tvm.IRModule.from_expr(relay.vision.roi_align(*inputs, (2, 2), 1.0, layout=layout))
    with tvm.target.Target("cuda -arch=sm_90"):
        assert ("vision.roi_align" not in called(tv.relay.UseVisionOps(ops)(module))) == is_replaced


@pytest.mark.parametrize(("clip", "keep_background"), [(True, False), (False, True)])
def test_multibox_against_relays_own(rng, clip, keep_background):
    """Rounded scores tie with each other and with the threshold."""

    def body(*inputs):
        variances = 0.1, 0.2, 0.3, 0.4
        return relay.vision.multibox_transform_loc(*inputs, clip, 0.7, variances, keep_background).astuple()

    probabilities = scores(rng, 2, 4, 80).round(1)
    probabilities[0, :, :3] = -2, np.nan, 0
    probabilities[1, 2, :20] = np.nan
    arrays = probabilities, rng.normal(0, 3, (2, 320)).astype("float32"), clustered_boxes(rng, 80, 9)[None] / 300
    module = module_of(body, *arrays)
    found, (rows, counts) = run(replaced(module), *arrays), run(module, *arrays)
    rows[np.arange(80) >= counts[:, None]] = -1  # Relay leaves the padding unwritten.
    assert_same(found, (rows, counts), 1e-5)
    assert 0 < counts.min() < 80 or keep_background
    with tvm.target.Target("llvm"):  # Relay's own is no slower there.
        assert "vision.multibox_transform_loc" in called(tv.relay.UseVisionOps(ops)(module))


def test_sorting_against_relays_own(rng):
    def body(x):
        both = relay.topk(x, 3, axis=0, is_ascend=True, dtype="int64")
        return (
            *(both[0] * both[0], both[1], relay.argsort(x, axis=1), relay.topk(x, 0, ret_type="indices")),
            relay.argsort(relay.reshape(relay.topk(x, 2, ret_type="values"), [-1]), is_ascend=False, dtype="float32"),
            *(relay.sort(x), relay.sort(x, axis=1, is_ascend=False)),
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


def table(rng, columns="csb"):
    """Classes, scores and boxes. Whole numbers make ties, IoUs equal to a threshold, and flipped and empty boxes."""
    parts = {"c": (-1, 3, 1), "s": (-2, 12, 1), "b": (0, 6, 4)}
    data = [rng.integers(low, high, (2, 60, width)) for low, high, width in map(parts.get, columns)]
    return np.concatenate(data, -1, dtype="float32")


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ("csb", {"top_k": 25}),
        ("sb", {"coord_start": 1, "score_index": 0, "id_index": -1, "force_suppress": True}),
        ("csb", {"return_indices": False}),
        (
            "bsc",
            {"coord_start": 0, "score_index": 4, "id_index": 5, "return_indices": False, "invalid_to_bottom": True},
        ),
    ],
)
def test_table_nms_against_relays_own(rng, columns, options):
    def body(*inputs):
        result = relay.vision.non_max_suppression(*inputs, **options)
        return result if "return_indices" in options else result.astuple()

    def inputs(count, limit, iou):
        names = np.int32([rng.permutation(60) for _ in range(2)])
        data = table(rng, columns) - np.float32([name == "b" for name in columns.replace("b", "bbbb")])
        return data, np.int32([60, count]), names, np.array(limit, "int32"), np.array(iou, "float32")

    module = module_of(body, *inputs(0, 0, 0))
    ours, theirs = runner(replaced(module)), runner(module)
    for settings in itertools.product([0, 1, 37], [-1, 0, 3, 20, 99], [-1, 0, 0.25, 1 / 3, 0.5, 1]):
        arrays = inputs(*settings)
        assert_same(ours(*arrays), theirs(*arrays))


def mxnet(operator, inputs, **attributes):
    """The MXNet front end's own translation of one operator."""
    convert = relay.frontend.mxnet._convert_map[f"_contrib_{operator}"]
    return convert(inputs, StrAttrsDict({name: str(value) for name, value in attributes.items()}))


def test_mxnets_box_nms(rng):
    def body(data):
        forms = {"valid_thresh": -1.5}, {"id_index": 0, "topk": 30}, {"id_index": 0, "force_suppress": True}
        return tuple(mxnet("box_nms", [data], **form) for form in forms)

    data = table(rng)
    assert_same(run(replaced(module_of(body, data)), data), run(module_of(body, data), data))


@pytest.mark.parametrize("force", [False, True])
def test_ssd_heads(rng, force):
    """MXNet's, and with `force` the steps that the TFLite front end takes too."""

    def body(*inputs):
        if not force:
            return mxnet("MultiBoxDetection", inputs, nms_topk=40, threshold=0.6)
        rows, count = relay.vision.multibox_transform_loc(*inputs)
        rows = relay.vision.non_max_suppression(rows, count, count, 10, 0.4, True, 80, return_indices=False)
        return relay.vision.get_valid_counts(rows, 0).astuple()

    arrays = scores(rng, 1, 4, 80), scores(rng, 1, 320), clustered_boxes(rng, 80, 9)[None] / 700
    module = module_of(body, *arrays)
    assert_same(run(replaced(module), *arrays), run(module, *arrays), 1e-5)


def test_dynamic_shapes_give_the_results_of_static_ones(rng):
    def body(rows, boxes, class_scores, cube):
        count, valid, indices = relay.vision.get_valid_counts(rows, 3)
        return (
            *relay.vision.non_max_suppression(valid, count, indices, 7, 0.3),
            relay.vision.non_max_suppression(valid, count, count, return_indices=False, invalid_to_bottom=True),
            *relay.vision.all_class_non_max_suppression(boxes, class_scores, 4, 0.4, 0.3),
            relay.argsort(cube, axis=1),
            relay.sort(cube, axis=0),
            *relay.topk(cube, 2),
        )

    def inputs(n):
        return table(rng)[:, :n].copy(), clustered_boxes(rng, n, 9)[None], scores(rng, 1, 3, n), scores(rng, 2, n, 3)

    dynamic = runner(replaced(module_of(body, *inputs(1), dynamic=(1, 1, 2, 1))), "vm")
    for arrays in map(inputs, (50, 0)):
        found = dynamic(*arrays)
        if arrays[0].size:
            assert_same(found, run(replaced(module_of(body, *arrays)), *arrays))
        else:
            assert [result.tolist() for result in found[:2]] == [[[], []], [[0], [0]]]


def test_what_ours_cannot_do_is_left_with_a_warning():
    rows = relay.var("rows", shape=(1, 9, 6))
    count, indices = relay.const([9]), relay.const([list(range(9))])
    dynamic = relay.var("x", shape=(relay.Any(), relay.Any(), 3))
    features, rois = relay.var("features", shape=(1, 32, 5, 5)), relay.var("rois", shape=(3, 5))
    calls = {
        "argsort is left to Relay: expected at most one dynamic size": relay.argsort(dynamic),
        "topk is left to Relay: expected a static size along axis 0": relay.topk(dynamic, axis=0).astuple(),
        "k: expected at most 6": relay.topk(rows, 7).astuple(),
        "add it with tvm-vision compile sort_": relay.sort(relay.cast(rows, "int32")),
        "expected the mode 'avg', got 'max'": relay.vision.roi_align(features, rois, (2, 2), 1.0, mode="max"),
        "compiled for float32, got float64": relay.vision.get_valid_counts(relay.cast(rows, "float64"), 0.5).astuple(),
        "with force_suppress": relay.vision.non_max_suppression(rows, count, indices, force_suppress=True).astuple(),
    }
    module = relay.transform.InferType()(tvm.IRModule.from_expr(relay.Tuple(list(calls.values()))))
    with pytest.warns(UserWarning, match="is left to Relay") as warnings:
        tvm.ir.assert_structural_equal(tv.relay.UseVisionOps(ops)(module), module)
    for reason, warning in zip(calls, warnings, strict=True):
        assert reason in str(warning.message)


def test_a_deep_network(rng):
    def body(x):
        for _ in range(700):
            x = relay.nn.relu(x)
        return relay.argsort(x)

    assert "tvm_vision.argsort" in str(replaced(module_of(body, scores(rng, 2, 3)))["main"].body)


def test_the_pass_leaves_operators_that_the_folder_lacks(rng, tmp_path):
    manifest = json.loads(Path("ops/manifest.json").read_text())
    del manifest["operators"]["topk"]
    shutil.copytree("ops", tmp_path / "ops")
    (tmp_path / "ops/manifest.json").write_text(json.dumps(manifest))
    module = module_of(lambda x: relay.argsort(relay.topk(x, 2, ret_type="values")), scores(rng, 2, 9))
    text = str(tv.relay.UseVisionOps(tv.relay.load(tmp_path / "ops"))(module))
    assert " topk(" in text
    assert "tvm_vision.argsort" in text
