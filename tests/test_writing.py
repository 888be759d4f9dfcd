"""Writing files, and what every command does about signals and control characters."""

import importlib
import os
import signal
import stat
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import tvm_ffi

from tests.commands import contents
from tests.disks import full_disk
from tvm_vision.cli import check, main
from tvm_vision.writing import FileKind, check_writable, locked, replace_file, replacing

OURS = FileKind("one of ours", lambda path: path.read_bytes().startswith(b"ours"))


def test_a_full_disk_leaves_the_old_file(tmp_path):
    replace_file(tmp_path / "a.bin", b"old")
    with full_disk(), pytest.raises(OSError, match=r"File too large: .*a\.bin"):
        replace_file(tmp_path / "a.bin", bytes(5000))
    assert contents(tmp_path) == {"a.bin": b"old"}


def test_a_link_is_written_through_and_permissions_stay(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    replace_file(tmp_path / "link", b"new", OURS)
    assert contents(tmp_path) == {"real": b"new", "link": b"new"}
    assert stat.S_IMODE((tmp_path / "real").stat().st_mode) == 0o600


def test_only_a_file_of_the_kind_is_replaced(tmp_path):
    replace_file(path := tmp_path / "a", b"ours 1", OURS)
    replace_file(path, b"ours 2", OURS)
    check_writable(path, OURS)
    assert contents(tmp_path) == {"a": b"ours 2"}

    def write_while_another_does():
        with replacing(path, OURS) as partial:
            partial.write_bytes(b"ours 3")
            path.write_bytes(b"theirs")

    with pytest.raises(FileExistsError, match="is not one of ours, so it is left as it is"):
        write_while_another_does()
    assert contents(tmp_path) == {"a": b"theirs"}


@pytest.mark.parametrize("write", [check_writable, lambda path: replace_file(path, b"new")])
def test_only_a_regular_file_in_a_folder_that_exists_is_written(tmp_path, write):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "folder").mkdir()
    for name, message in (("pipe", "a device or a pipe"), ("folder", "Is a directory"), ("no/a", "No such.*no/a'")):
        with pytest.raises(OSError, match=message):
            write(tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["folder", "pipe"]


def test_writers_that_lock_lose_nothing(tmp_path):
    def add(_):
        with locked(tmp_path):
            replace_file(path, path.read_bytes() + b"x")

    (path := tmp_path / "list").touch()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(40)))
    assert contents(tmp_path) == {"list": b"x" * 40}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_lets_the_cleanup_finish_even_if_it_is_repeated(tmp_path, monkeypatch, number):
    def run(_):
        with replacing(tmp_path / "result") as partial:
            partial.touch()
            try:
                signal.raise_signal(number)
            finally:
                signal.raise_signal(number)
                (tmp_path / "cleaned").touch()

    monkeypatch.setattr(check, "run", run)
    previous = signal.signal(number, signal.SIG_DFL)
    assert main(["check"]) == 128 + number
    assert signal.signal(number, previous) is signal.SIG_DFL
    assert os.listdir(tmp_path) == ["cleaned"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_inside_tvm_is_still_an_interrupt(monkeypatch, number):
    def run(_):
        importlib.import_module("tvm_vision.compiler.build")
        tvm_ffi.convert(lambda: signal.raise_signal(number))()

    monkeypatch.setattr(check, "run", run)
    assert main(["check"]) == 128 + number


def test_control_characters_are_escaped_in_every_message(monkeypatch, capsys):
    def run(args):
        assert warnings.formatwarning(args.target, UserWarning, "", 0) == "tvm-vision: warning: a\\x1b[2J\\nb\n"
        raise ValueError(args.target)

    monkeypatch.setattr(check, "run", run)
    assert main(["check", "--target", "a\x1b[2J\nb"]) == 1
    assert capsys.readouterr().err == "tvm-vision: a\\x1b[2J\\nb\n"
    with pytest.raises(SystemExit):
        main(["check", "--\x1b[2J"])
    assert "unrecognized arguments: --\\x1b[2J" in capsys.readouterr().err
