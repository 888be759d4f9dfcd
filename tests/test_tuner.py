"""The tune command, on the CPU: every workload, faults, resuming, and servers behind a tracker."""

import shutil
import subprocess

import psutil
import pytest
from tvm.rpc import Server

from tests.backends import needs_gpu
from tvm_vision import reference
from tvm_vision.cli import main
from tvm_vision.compiler import logs as records
from tvm_vision.compiler.cache import entry_folder, load_or_build
from tvm_vision.compiler.settings import config_key
from tvm_vision.compiler.variant import Variant
from tvm_vision.runtime import driver
from tvm_vision.selfcheck import workloads
from tvm_vision.selfcheck.samples import SAMPLES
from tvm_vision.tuning import search, trial

FAULTS = {4: "abort();", 8: "for (;;) sleep(1);", 32: ""}


@pytest.fixture(autouse=True)
def _quick_processes(tmp_path, monkeypatch):
    """TVM imports PyTorch if it can, which would be most of the time of each worker and server."""
    (tmp_path / "torch.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """Runs the command, and returns its status and the log. Later rounds depend on the times, and are left out."""
    proposals = search._proposals
    monkeypatch.setattr(search, "_proposals", lambda changes, known: [next(proposals(changes[:4], known))])

    def run(*flags, workload="integral_image 10x24x24"):
        status = main(["tune", workload, "-o", str(tmp_path), "--jobs", "1", *flags])
        return status, [record for path in tmp_path.glob("*.jsonl") for record in records.read(path)]

    return run


@pytest.fixture
def fleet():
    """Starts a tracker and servers on loopback. Returns the flags that reach them, and the servers."""
    pytest.importorskip("tornado")
    from tvm.rpc import tracker as trackers

    started = []

    def start(count):
        started.append(tracker := trackers.Tracker("127.0.0.1", 9190, 9400, silent=True))
        address = "127.0.0.1", tracker.port
        options = {"key": "rig", "tracker_addr": address, "silent": True, "no_fork": True}
        started.extend(Server("127.0.0.1", 9401, 9600, **options) for _ in range(count))
        while trial.count_servers(trial.Tracker(*address, "rig", None)) < count:
            assert all(server.proc.is_alive() for server in started[1:])
        return ["--tracker", f"127.0.0.1:{tracker.port}", "--key", "rig"], started[1:]

    yield start
    for process in started:
        process.terminate()


def after_each_record(monkeypatch, action):
    append = records.append
    monkeypatch.setattr(search.logs, "append", lambda path, record: (append(path, record), action()))


@pytest.fixture
def spoil(monkeypatch, tmp_path):
    """`spoil(choose)`: where `choose(variant)` is C code, a candidate's library runs that and writes nothing."""

    def start(choose):
        def folder_of(variant, target):
            default = Variant(variant.operator, variant.options)
            load_or_build(default, target)
            if (fault := choose(variant)) is None:
                return entry_folder(default, target)
            if not (folder := tmp_path / entry_folder(variant, target).name).exists():
                shutil.copytree(entry_folder(default, target), folder)
                source = f"#include <stdlib.h>\n#include <unistd.h>\nint __tvm_ffi_main() {{ {fault} return 0; }}"
                command = ["gcc", "-x", "c", "-", "-shared", "-fPIC", "-o", folder / f"{variant.operator}.so"]
                subprocess.run(command, input=source, text=True, check=True)
            return folder

        monkeypatch.setattr(search, "entry_folder", folder_of)

    return start


def test_every_workload_runs(tmp_path, capsys):
    """At small sizes. With no time to search, only the defaults are measured."""
    names = [name for name in workloads.find([]) if name.endswith(" sample")]
    for form in workloads.FORMS:
        names.append(form.name.format(*(min(v, 144) if type(v) is int else v for v in form.listed[0])))
    assert {name.split()[0] for name in names} == set(SAMPLES)
    assert main(["tune", *names, "--target", "cpu", "--budget", "0.001", "-o", str(tmp_path)]) == 0
    (path,) = tmp_path.glob("*.jsonl")
    log = records.read(path)
    assert {record.workload.partition(", call")[0] for record in log} == set(names)
    assert all(record.us and record.elements for record in log)
    assert {r.operator for r in log if r.workload.startswith("cascade_detect ")} == {"integral_image"}
    assert len(capsys.readouterr().out.splitlines()) == 1 + len(log)


def test_listed_names_are_read_back():
    for form in workloads.FORMS:
        assert [tuple(form.parse(form.name.format(*values))) for values in form.listed] == list(form.listed)
    expected = ["yolov8_detect 1x84x8400", "yolov8_detect 1x84x8400, score 0.001", "nms 2756"]
    assert list(workloads.find(["yolov8_detect", "nms  2756"])) == expected


def test_a_failed_default_is_an_error(tune, spoil, capsys):
    spoil(lambda variant: "")
    assert tune("--target", "cpu") == (1, [])
    assert "10x24x24 fails with the default settings: AssertionError" in capsys.readouterr().err


def test_a_result_unlike_the_references_is_an_error(tune, monkeypatch, capsys):
    integral_image = reference.integral_image
    monkeypatch.setattr(reference, "integral_image", lambda image: integral_image(image) + 1)
    assert tune("--target", "cpu") == (1, [])
    assert "does not give the reference's result" in capsys.readouterr().err


def test_faulty_candidates_are_logged_and_never_chosen(tune, spoil, capsys):
    spoil(lambda variant: FAULTS.get(variant.settings.get("IntegralConfig", {}).get("tasks")))
    status, log = tune("--target", "cpu", "--timeout", "6")
    outcomes = {record.config.get("IntegralConfig", {}).get("tasks"): record for record in log}
    errors = {jobs: record.error.partition(":")[0] for jobs, record in outcomes.items() if record.us is None}
    assert status == 0
    assert errors == {4: "ChildProcessError", 8: "TimeoutError", 32: "AssertionError"}
    assert outcomes[None].us > 0 < outcomes[64].us
    assert "3 failed" in capsys.readouterr().out


def test_an_interrupted_run_resumes_and_outlives_a_server(tune, fleet, spoil, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    def kill_a_server():
        if len(servers) == 2:
            process = psutil.Process(servers.pop().proc._proc.pid)
            for victim in (*process.children(recursive=True), process):
                victim.kill()

    spoil(lambda variant: None)  # So nothing is compiled.
    flags, servers = fleet(2)
    with monkeypatch.context() as patch:
        after_each_record(patch, interrupt)
        status, (first,) = tune(*flags, "--target", "cpu")
    assert status == 130
    after_each_record(monkeypatch, kill_a_server)
    status, log = tune(*flags, "--target", "cpu")
    assert (status, log[0], len(servers)) == (0, first, 1)
    assert len({config_key(record.config) for record in log}) == len(log) > 2
    assert all(record.us and record.device == "rig" for record in log)


def test_a_tracker_without_servers_logs_nothing(tune, fleet, capsys):
    assert tune(*fleet(0)[0], "--target", "cpu") == (1, [])
    assert "no server with the key 'rig'" in capsys.readouterr().err


@needs_gpu
def test_a_gpu_behind_a_tracker(tune, fleet):
    status, (record,) = tune(*fleet(1)[0], "--target", f"cuda:{driver.architecture(0)}", workload="unletterbox")
    assert (status, record.error) == (0, None)


def test_helpful_changes_are_joined_and_failed_ones_dropped():
    def record(us, **fields):
        config = {"C": fields} if fields else {}
        return records.Record(operator="nms", size="small", workload="w", config=config, us=us, device="d", tvm="0")

    changes = [("C", "a", 1), ("C", "a", 2), ("C", "b", 1), ("C", "c", 1), ("C", "d", 1)]
    known = [record(10), record(7, a=1), record(8, a=2), record(9, b=1), record(11, c=1), record(None, d=1)]
    singles, together, further = search._proposals(changes, known)
    assert singles == [entry.config for entry in known]
    assert together == [{"C": {"a": 1, "b": 1}}]
    assert [config["C"] for config in further] == [{"a": 1}, {"a": 2}, {"a": 1, "b": 1}, {"a": 1, "c": 1}]


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ("blur 7", "no workload starts with 'blur 7': see --list"),
        ("nms 0", "write it like 'nms 1000', with sizes above 0"),
        ("argsort 7", "write it like 'argsort 1x20000'"),
        ("argsort 100000x100000", "expected at most 2,000,000,000 elements"),
        ("topk 9 of 1x5", "topk 9 of 1x5: k: expected at most 5"),
        ("hog_scores 200p red", "expected grey or BGR"),
    ],
)
def test_a_bad_workload(tune, capsys, workload, message):
    assert tune("--target", "cpu", workload=workload) == (1, [])
    assert message in capsys.readouterr().err
