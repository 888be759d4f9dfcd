"""Reading tuning logs, and the settings that builds take from them."""

import re
from types import SimpleNamespace

import attrs
import numpy as np
import pytest
import torch
import tvm

import tvm_vision as tv
from tests.backends import Backend
from tests.mutations import mutations, resavings
from tests.test_hog import GEOMETRIES
from tvm_vision.api import call
from tvm_vision.compiler import logs as records
from tvm_vision.compiler import settings as choice
from tvm_vision.compiler.logs import Record
from tvm_vision.compiler.lower import interface, lower
from tvm_vision.compiler.targets import Cuda, parse_target
from tvm_vision.compiler.variant import Variant
from tvm_vision.runtime.places import place_of
from tvm_vision.selfcheck.samples import SAMPLES, linear_svm, random_image

FORMAT_1 = (
    '{"format": 1, "operator": "nms", "size": "small", "workload": "nms 1000", "config": {}, "us": 30.5, '
    '"device": "a card", "tvm": "0.27.0.post1"}\n'
    '{"format": 1, "operator": "nms", "size": "small", "workload": "nms 1000", '
    '"config": {"SuppressConfig": {"parts": 4}}, "us": null, "error": "TimeoutError", '
    '"device": "a card", "tvm": "0"}\n'
)


def record(threads_per_box, us, workload="a", **fields):
    config = {"NmsConfig": {"threads_per_box": threads_per_box}} if threads_per_box else {}
    usual = {"operator": "nms", "size": "small", "device": "a card", "tvm": "0"}
    return Record(**usual | fields, workload=workload, config=config, us=us)


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "cuda-sm_90.jsonl"
    path.write_text(FORMAT_1)
    return path


def test_format_1_opens_whole_however_it_was_saved(log):
    expected = [record(None, 30.5, "nms 1000", tvm="0.27.0.post1"), record(4, None, "nms 1000", error="TimeoutError")]
    for data in [FORMAT_1.encode(), *resavings(FORMAT_1)]:
        log.write_bytes(data)
        records.append(log, record(1, 2.0))
        assert records.read(log) == [*expected, record(1, 2.0)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 4', "line 1: the record has format 4"),
        ('"us": null', '"us": -3', "line 2: 'us' must be > 0"),
        ('"0"}', '"0', "line 2: "),
    ],
)
def test_a_bad_line_is_named(log, old, new, message):
    log.write_text(FORMAT_1.replace(old, new))
    with pytest.raises(ValueError, match=re.escape(f"{log}: {message}")):
        records.read(log)


def test_a_log_that_was_cut_off_stops_no_build(monkeypatch, log):
    monkeypatch.setenv("TVM_VISION_TUNING_LOGS", str(log.parent))
    log.unlink()
    for entry in (record(None, 9), record(4, 5), record(1, 2)):
        records.append(log, entry)
    log.write_bytes(log.read_bytes()[:-20])
    with pytest.warns(UserWarning, match=re.escape(f"{log}: line 3")):
        assert choice.tuned(Variant("nms"), "cuda:sm_90", "small").settings == record(4, 5).config


def test_a_damaged_log_is_refused_or_harmless(log, rng):
    outcomes = set()
    for data in mutations(FORMAT_1, rng, 2000):
        log.write_bytes(data)
        try:
            outcomes.add(type(choice.best(records.read(log))))
        except ValueError as error:
            outcomes.add(str(log) in str(error))
    assert outcomes == {dict, True}


@pytest.mark.parametrize(
    ("others", "threads_per_box"),
    [
        ([record(4, 5), record(4, 11, "b"), record(1, 9), record(1, 9, "b")], 4),
        ([record(4, 5), record(4, None, "b"), record(1, 9), record(1, 9, "b")], 1),
        ([record(4, 5)], None),
        ([record(4, 9.9), record(4, 9.9, "b")], None),
        ([record(4, 5), record(4, 5, "b"), record(None, 1, device="a newer card")], None),
    ],
    ids=["the best mean", "not one that failed", "not one half measured", "not noise", "one device"],
)
def test_which_record_wins(others, threads_per_box):
    assert choice.best([record(None, 10), record(None, 10, "b"), *others]) == record(threads_per_box, 1).config


@pytest.mark.parametrize(("us", "wins"), [(7.9, False), (7.7, True)])
def test_a_further_change_has_to_earn_its_place(us, wins):
    further = attrs.evolve(record(4, us), config={"NmsConfig": {"threads_per_box": 4, "chunk": 2048}})
    assert choice.best([record(None, 10), record(4, 8), further]) == (further if wins else record(4, 8)).config


def test_the_users_logs_come_first_where_they_have_something(monkeypatch, tmp_path):
    monkeypatch.setattr(choice, "SHIPPED_LOGS", tmp_path / "shipped")
    monkeypatch.setenv("TVM_VISION_TUNING_LOGS", str(tmp_path / "own"))
    for folder, threads_per_box, size in [("shipped", 1, "small"), ("shipped", 1, "medium"), ("own", 4, "small")]:
        for entry in (record(None, 9, size=size), record(threads_per_box, 5, size=size)):
            records.append(tmp_path / folder / "cuda-sm_90.jsonl", entry)
    chosen = [choice.tuned(Variant("nms"), "cuda:sm_90", size).settings for size in records.SIZE_CLASSES]
    assert chosen == [record(4, 1).config, record(1, 1).config, {}]
    assert choice.tuned(Variant("nms"), "cuda:sm_80", "small").settings == {}


@pytest.fixture
def write(monkeypatch, tmp_path):
    """`write(folder, threads_per_box, elements)` logs a workload at which `threads_per_box` beats the default."""
    monkeypatch.setattr(choice, "SHIPPED_LOGS", tmp_path / "shipped")
    monkeypatch.setenv("TVM_VISION_TUNING_LOGS", str(tmp_path / "own"))

    def add(folder, threads_per_box, elements, **fields):
        fields |= {"size": records.size_class(elements), "elements": elements}
        for entry in (record(None, 9, repr(fields), **fields), record(threads_per_box, 5, repr(fields), **fields)):
            records.append(tmp_path / folder / "cuda-sm_90.jsonl", entry)

    return add


def threads_for(size, operator="nms", **options):
    return (
        choice.tuned(Variant(operator, options), "cuda:sm_90", size)
        .settings.get("NmsConfig", {})
        .get("threads_per_box")
    )


@pytest.mark.parametrize("operator", ["nms", "batched_nms"])
def test_a_users_record_stands_for_sizes_near_its_own(write, operator):
    write("shipped", 1, 50_000)
    write("own", None, 100)
    write("own", 4, 10_000)
    write("own", 4, 4_000_000)
    expected = {0: 1, 100: None, 2_500: 1, 5_000: 4, 20_000: 4, 40_000: 1, 200_000: 4, 8_000_000: 4, 10**8: None}
    assert {size: threads_for(size, operator) for size in expected} == expected


def test_a_users_record_does_not_hide_a_siblings_far_away(write):
    write("shipped", 1, 50_000)
    write("own", 4, 100, operator="batched_nms")
    assert [threads_for(size, "batched_nms") for size in (100, 50_000)] == [4, 1]


def test_of_equal_sizes_the_same_options_win_and_then_the_newest(write):
    write("own", 4, 1000, options={"box_dtype": "float16"})
    write("own", 1, 1000, options={"box_dtype": "float32"})
    assert [threads_for(1000, box_dtype=dtype) for dtype in ("float16", "float32", "float64")] == [4, 1, 1]


@pytest.mark.parametrize(
    ("operator", "sibling"),
    [("sort", "argsort"), ("batched_nms", "nms"), ("yolox_detect", "yolov8_detect"), ("hog", "hog_scores")],
)
def test_an_operator_with_no_shipped_records_takes_its_siblings(operator, sibling, monkeypatch, tmp_path):
    lines = (choice.SHIPPED_LOGS / "cuda-sm_90.jsonl").read_text().splitlines(keepends=True)
    kept = [line for line in lines if f'"operator": "{operator}"' not in line]
    (tmp_path / "cuda-sm_90.jsonl").write_text("".join(kept))
    monkeypatch.setattr(choice, "SHIPPED_LOGS", tmp_path)
    found, expected = (choice.choose(Variant(name), "cuda:sm_90", "medium") for name in (operator, sibling))
    assert found.source == expected.source != "the defaults"
    assert found.settings == {kind: fields for kind, fields in expected.settings.items() if kind != "HogScoresConfig"}


@pytest.mark.parametrize("library", [np.asarray, torch.as_tensor, tvm.runtime.tensor], ids=["numpy", "torch", "tvm"])
def test_a_warm_call_picks_its_module_by_size(monkeypatch, library):
    def load(variant, *_):
        module = SimpleNamespace(run=lambda arguments: variant.settings["bits"], run_trimmed=None, run_counted=None)
        return SimpleNamespace(signature=interface(Variant("region")), runner=lambda place: module)

    monkeypatch.setattr(call, "load_or_build", load)
    monkeypatch.setattr(call, "tuned", lambda v, _, size: attrs.evolve(v, settings={"bits": size.bit_length()}))
    runner = call._Tuned(place_of(library(np.zeros(1)), "x"), Variant("region"))
    for n in (9, 10, 0, 9, 10, 5000):
        x, anchors = library(np.zeros((1, 1, 1, n), "float32")), np.zeros((3, 2), "float32")
        scalars = [0] * (len(interface(Variant("region")).arguments) - 2)
        assert runner.run((x, anchors, *scalars)) == (n + 6).bit_length()


def test_a_setting_that_is_no_candidate_is_ignored():
    default = lower(Variant("nms"), Cuda("sm_90").schedule())
    with pytest.warns(UserWarning, match="NmsConfig.threads_per_box = 3 is unknown"):
        found = lower(Variant("nms", settings=record(3, 1).config), Cuda("sm_90").schedule())
    assert found.function.script() == default.function.script()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("path", sorted(choice.SHIPPED_LOGS.glob("*.jsonl")), ids=lambda path: path.name)
def test_shipped_logs_name_real_settings(path):
    target, found = parse_target(path.stem.replace("-", ":", 1)), records.read(path)
    assert found
    for operator, size in {(entry.operator, entry.size) for entry in found}:
        variant = choice.tuned(Variant(operator), str(target), size)
        assert not variant.settings or lower(variant, target.schedule())


@pytest.mark.parametrize("name", GEOMETRIES)
def test_shipped_hog_settings_suit_other_geometries(emulate, monkeypatch, rng, name):
    emulate("shuffled")
    monkeypatch.setattr(call, "tuned", lambda variant, *_: choice.tuned(variant, "cuda:sm_90"))
    params, stride, channels = GEOMETRIES[name]
    image, svm = random_image(rng, 150, 200, channels), linear_svm(rng, params.descriptor_size)
    Backend("emulator").check("hog_scores", image, svm, params, win_stride=stride, tolerance=1e-5)


@pytest.mark.parametrize("operator", ["hog", "hog_detect", "sort", "yolov8_detect"])
def test_borrowed_settings_give_the_right_result(emulate, monkeypatch, rng, operator):
    emulate("shuffled")
    monkeypatch.setattr(call, "tuned", lambda variant, *_: choice.tuned(variant, "cuda:sm_90", "medium"))
    arguments, options, tolerance = SAMPLES[operator](rng)
    Backend("emulator").check(operator, *arguments, tolerance=tolerance, **options)


@pytest.mark.parametrize("end", [0, -1], ids=["first", "last"])
@pytest.mark.parametrize("operator", ["proposal", "multiclass_nms", "integral_image", "haar_features"])
def test_candidates_give_the_right_result(emulate, monkeypatch, operator, end):
    schedule, settings = Cuda("sm_90").schedule(), {}
    lower(Variant(operator), schedule)
    for kind, field, value in schedule.changes()[:: end or 1]:
        settings.setdefault(kind, {}).setdefault(field, value)
    emulate("shuffled")
    monkeypatch.setattr(call, "tuned", lambda variant, *_: attrs.evolve(variant, settings=settings))
    arguments, options, tolerance = SAMPLES[operator](np.random.default_rng(0))
    Backend("emulator").check(operator, *arguments, tolerance=tolerance, **options)
    if operator == "proposal":
        arguments = [np.concatenate([array] * 7) for array in arguments]
        assert tv.proposal(*arguments).count.tolist() == tv.reference.proposal(*arguments).count.tolist()
