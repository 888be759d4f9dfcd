"""`tv.tune` on the user's own arrays, and who takes its result."""

import numpy as np
import pytest
import torch
import tvm
from tvm import relax

import tvm_vision as tv
from tests.backends import needs_gpu
from tests.emulator import EmulatedCuda
from tests.examples import example
from tvm_vision.api.call import choose_again
from tvm_vision.cli import main
from tvm_vision.compiler import export, logs
from tvm_vision.compiler.cache import entry_folder
from tvm_vision.compiler.settings import tuned
from tvm_vision.relax import calls
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples import SAMPLES, clustered_boxes, scores
from tvm_vision.tuning import capture, search, trial

WINNER = {"IntegralConfig": {"tasks": 4}}


@pytest.fixture(autouse=True)
def own_logs(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv("TVM_VISION_TUNING_LOGS", str(tmp_path / "logs"))
        choose_again()
        yield
    choose_again()


def settings_of(function):
    return [used.settings for used in tv.settings_used(function)]


def test_calls_graphs_and_compile_take_the_result(monkeypatch, rng, tmp_path):
    def measure(workload, module, *rest):
        """It is checked and run, but its time is decided here."""
        return trial.measure(workload, module, *rest) and (10 if module == workload.witness else 5)

    def in_a_graph(*shape):
        builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(shape, "uint8"))
        with builder.function("main", [x]):
            builder.emit_func_output(tv.relax.integral_image(builder, x, target=tvm.target.Target("llvm")))
        return lowered[-1].settings

    def compiled(*flags):
        assert main(["compile", "integral_image", "--target", "cpu", "-o", str(tmp_path / "out"), *flags]) == 1
        return lowered[-1].settings

    def note_and_stop(*arguments):
        lowered.append(tuned(*arguments))
        raise ValueError("far enough")

    monkeypatch.setattr(search, "_proposals", lambda *_: [[WINNER]])
    monkeypatch.setattr(search, "trial", type("Jobs", (), {"build": trial.build, "measure": measure}))
    image = torch.from_numpy(rng.integers(256, size=(900, 400), dtype="uint8"))
    expected = tv.integral_image(image[:300].T)
    (outcome,) = tv.tune(lambda: [tv.integral_image(image[:rows].T) for rows in (300, 301)], budget=600)
    assert outcome[1:-1] == ("integral_image", 120000, WINNER, 5, 10, 2, 0)

    assert settings_of(lambda: [tv.integral_image(image[:rows].numpy()) for rows in (300, 400)]) == [WINNER] * 2
    assert settings_of(lambda: tv.integral_image(image)) == [{}]
    assert tv.settings_used(lambda: tv.integral_image(image[:300]))[0].source == f"{outcome.log}: {outcome.workload}"
    assert torch.equal(tv.integral_image(image[:300].T), expected)

    lowered, lower = [], calls._lowered
    monkeypatch.setattr(calls, "_lowered", lambda variant, kind: lowered.append(variant) or lower(variant, kind))
    monkeypatch.setattr(export, "tuned", note_and_stop)
    symbolic = tvm.tirx.Var("n", "int64")
    assert [in_a_graph(rows, 400) for rows in (300, 900, symbolic)] == [WINNER, {}, WINNER]
    assert [compiled(), compiled("--size", "120000"), compiled("--size", "large")] == [WINNER, WINNER, {}]


def test_the_manuals_example():
    exec(example("tuning.md", "Your own calls"), {})


def test_bfloat16_is_saved_as_it_is(tmp_path):
    x = torch.randn(6, 50).bfloat16()
    (workload,) = capture.capture(lambda: tv.sort(x[:, ::2]), "", tmp_path, None)
    assert trial.measure(workload, workload.witness, None, 60) > 0
    assert np.load(workload.arguments, allow_pickle=True)[0].tolist() == x[:, ::2].tolist()


@pytest.mark.parametrize(
    ("operator", "modules"),
    [("hog_detect", ["hog_detect_batch"]), ("cascade_detect", ["pyramid", *["integral_image"] * 2, "cascade_hits"])],
)
def test_each_cuda_module_of_a_detector_agrees_with_the_cpus(operator, modules, emulate, rng, tmp_path):
    """As a server's have to. Parts of an atlas are not written."""
    arguments, options, _ = SAMPLES[operator](rng)
    target = EmulatedCuda("sm_90")
    server = capture.Tracker("", 0, "rig", target)
    workloads = capture.capture(lambda: getattr(tv, operator)(*arguments, **options), operator, tmp_path, server)
    assert [workload.variant.operator for workload in workloads] == modules
    emulate("shuffled")
    for workload in workloads:
        trial.build(workload.variant, target)
        trial.checked(workload, entry_folder(workload.variant, target), None)


@pytest.mark.parametrize(
    ("function", "budget", "error", "message"),
    [
        (np.zeros(3), 1, TypeError, "function: expected one such as"),
        (lambda: None, 1, ValueError, "it called no operator"),
        (lambda: None, 0, ValueError, "budget: expected a number of seconds above 0"),
        (lambda: tv.nms(np.zeros((3, 5)), np.zeros(3), 0.5), 1, ValueError, "boxes: expected shape"),
    ],
)
def test_what_cannot_be_tuned(function, budget, error, message, tmp_path):
    with pytest.raises(error, match=message):
        tv.tune(function, budget=budget)
    assert not (tmp_path / "logs").exists()


@needs_gpu
def test_cuda_arrays(rng, monkeypatch):
    """Three real candidates for each of two calls."""
    cupy, proposals = pytest.importorskip("cupy"), search._proposals
    monkeypatch.setattr(search, "_proposals", lambda changes, known: [next(proposals(changes[:3], known))])
    on_host = clustered_boxes(rng, 2756), scores(rng, 2756)
    tensors, strided = [torch.from_numpy(array).cuda() for array in on_host], cupy.asarray(on_host[1])[::2]

    def work():
        return tv.nms(*tensors, 0.5), tv.argsort(strided)

    outcomes = tv.tune(work, budget=120)
    assert [record.error for record in logs.read(outcomes[0].log) if record.error] == []
    assert [(outcome.operator, outcome.trials >= 4) for outcome in outcomes] == [("nms", True), ("argsort", True)]
    assert settings_of(work) == [outcome.settings for outcome in outcomes]
    expected = tv.reference.nms(*on_host, 0.5), tv.reference.argsort(on_host[1][::2])
    assert_same(tuple(np.array(result.tolist()) for result in work()), expected)
