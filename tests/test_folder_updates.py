"""`tvm-vision compile` changes a folder completely or not at all, and leaves nothing else behind."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import tvm_vision as tv
from tests.disks import full_disk
from tvm_vision.cli import main
from tvm_vision.compiler import folder_update, logs
from tvm_vision.compiler.export import export
from tvm_vision.compiler.targets import parse_targets
from tvm_vision.compiler.variant_words import parse_variants

REPLACE_NMS = ["compile", "nms=grey", "--target", "cpu", "-o"]


@pytest.fixture
def folder(compiled, tmp_path):
    return Path(shutil.copytree(compiled, tmp_path / "operators"))


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def files(tmp_path):
    """Sources for three files: one that exists, one in a new folder, and the manifest."""
    (folder := tmp_path / "folder").mkdir()
    for name in ("old.so", "manifest.json"):
        (folder / name).write_bytes(b"old")
    sizes = {"old.so": 10, "cuda/new.so": 2000, "manifest.json": 30}
    for size in sizes.values():
        (tmp_path / str(size)).write_bytes(b"n" * size)
    return {folder / name: tmp_path / str(size) for name, size in sizes.items()}


def test_a_full_disk_changes_no_file(files, tmp_path):
    before = contents(tmp_path)
    with full_disk(1000), pytest.raises(OSError, match=r"cuda/new\.so"):
        folder_update.install(files)
    assert contents(tmp_path) == before


def test_ctrl_c_between_two_renames_waits_for_the_last(files, monkeypatch):
    renamed, commit = [], folder_update.commit

    def interrupted(partial, path):
        commit(partial, path)
        renamed.append(path.name)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(folder_update, "commit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        folder_update.install(files)
    assert renamed == ["new.so", "old.so", "manifest.json"]
    assert [path.read_bytes() for path in files] == [source.read_bytes() for source in files.values()]


def test_a_disk_that_fills_at_the_last_file_leaves_the_old_folder(folder, monkeypatch, capsys):
    before, copy = contents(folder), folder_update._copy

    def filling(source, destination):
        copy(source, destination)
        if source.name == "manifest.json":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(folder_update, "_copy", filling)
    assert main([*REPLACE_NMS, str(folder)]) == 1
    assert "No space left on device" in capsys.readouterr().err
    assert contents(folder) == before


def test_two_writers_keep_each_others_entries(folder):
    """Both have read the manifest and compiled before either writes."""
    first, second = (export(parse_variants([f"{name}=grey"]), parse_targets(["cpu"]), folder) for name in ("nms", "b"))
    loaded_before = tv.load(folder)
    assert [next(first), next(second)] == [("nms", "cpu:generic"), ("b", "cpu:generic")]
    assert [*second, *first] == []
    operators = tv.load(folder)
    assert set(operators) == {"nms", "half_topk", "b"}
    assert "tvm_vision_b_run(" in (folder / "tvm_vision.h").read_text()
    # One path now has two libraries in this process.
    assert operators["nms"](np.full((1, 1, 3), 9, "uint8"))[0].tolist() == [[9]]
    assert loaded_before["nms"](np.float32([[0, 0, 1, 1]]), np.float32([1]), 0.5, 0.0, 1)[1].tolist() == [1]


@pytest.mark.parametrize("name", ["grey.so", "grey.ll", "tvm_vision.h", "libtvm_vision.so", "manifest.json"])
def test_another_programs_file_is_kept(tmp_path, capsys, name):
    (tmp_path / name).write_text('{"name": "mine"}')
    assert main(["compile", "grey", "--target", "cpu", "-o", str(tmp_path)]) == 1
    assert str(tmp_path / name) in capsys.readouterr().err
    assert contents(tmp_path) == {Path(name): b'{"name": "mine"}'}


def test_another_programs_file_is_kept_in_a_compiled_folder(folder, capsys):
    (folder / "grey.ll").write_text("mine")
    before = contents(folder)
    assert main(["compile", "grey", "--target", "cpu", "-o", str(folder)]) == 1
    assert "grey.ll was not written by `tvm-vision compile`" in capsys.readouterr().err
    assert contents(folder) == before


def test_a_file_is_not_a_folder(tmp_path, capsys):
    (tmp_path / "notes").write_text("mine")
    assert main(["compile", "grey", "--target", "cpu", "-o", str(tmp_path / "notes" / "operators")]) == 1
    assert "Not a directory" in capsys.readouterr().err


def test_sigterm_leaves_no_process_and_no_file(folder, tmp_path):
    compiler, started, temporary = tmp_path / "slow", tmp_path / "started", tmp_path / "temporary"
    compiler.write_text(f"#!/bin/sh\nmktemp\nsleep 300 &\ntouch '{started}'\nwait\n")
    compiler.chmod(0o755)
    temporary.mkdir()
    before = contents(folder)
    code = "import sys; sys.modules['torch'] = None; from tvm_vision.cli import main; sys.exit(main())"
    process = subprocess.Popen(
        [sys.executable, "-c", code, "compile", "other=grey", *REPLACE_NMS[1:], folder],
        env=os.environ | {"CXX": str(compiler), "TMPDIR": str(temporary)},
        stderr=subprocess.PIPE,
    )
    wait_until(lambda: started.exists() or process.poll() is not None)
    children = psutil.Process(process.pid).children(recursive=True)
    assert "sleep" in [child.name() for child in children if child.is_running()]
    process.terminate()
    assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 143)
    wait_until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))
    assert (contents(folder), contents(temporary)) == (before, {})


def test_a_full_disk_leaves_a_tuning_log_whole(tmp_path):
    record = logs.Record(operator="nms", size="small", workload="a", config={}, us=1.0, device="a card", tvm="0")
    logs.append(path := tmp_path / "cpu.jsonl", record)
    before = contents(tmp_path)
    with full_disk(path.stat().st_size + 20), pytest.raises(OSError, match=r"cpu\.jsonl"):
        logs.append(path, record)
    assert contents(tmp_path) == before == {Path("cpu.jsonl"): path.read_bytes()}
