"""What training may write, and what it has to leave alone."""

import json
import math

import numpy as np
import pytest

from tests.commands import contents, square
from tests.disks import full_disk
from tests.mutations import mutations, resavings
from tests.test_cascade_files import EXPECTED, NEW
from tvm_vision.cli import main
from tvm_vision.detect.cascade import training
from tvm_vision.detect.cascade.training.boosting import StageRecord, Stump
from tvm_vision.detect.cascade.training.checkpoint import Checkpoint

STUMPS = [Stump(3, 0.5, -1.0), Stump(4, 0.25, 2.0)]
STAGES = [StageRecord(STUMPS, -0.5)]


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    """Runs the command in a new folder, with a training that gives `EXPECTED` at once."""

    def run(*flags):
        return main(["train", "pos", "neg", "--target", "cpu", *flags]), capsys.readouterr().err

    square(tmp_path / "pos" / "0.png")
    square(tmp_path / "neg" / "0.png")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(training, "train_cascade", lambda *_, **__: EXPECTED)
    return run


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-o", "pos/0.png"], "pos/0.png is not a cascade that tvm_vision wrote"),
        (["-o", "opencv.xml"], "opencv.xml is not a cascade that tvm_vision wrote"),
        (["-o", "a.xml", "--checkpoint", "pos/../a.xml"], "-o and --checkpoint need a file each"),
    ],
)
def test_the_command_replaces_no_other_file_and_says_so_first(train, tmp_path, flags, message):
    (tmp_path / "opencv.xml").write_text(NEW)
    before = contents(tmp_path)
    status, errors = train(*flags)
    assert (status, message in errors, "Training" in errors, contents(tmp_path)) == (1, True, False, before)


def test_the_command_replaces_its_own_cascade_unless_the_disk_is_full(train, tmp_path):
    assert train("-o", "a.xml")[0] == train("-o", "a.xml")[0] == 0
    before = contents(tmp_path)
    with full_disk(100):
        assert (train("-o", "a.xml")[0], contents(tmp_path)) == (1, before)


def checkpoint(path, seed=0):
    return Checkpoint(path, {"seed": seed}, [np.zeros(3)])


def test_a_checkpoint_appears_with_the_first_stump_and_replaces_no_other_file(tmp_path):
    image = square(tmp_path / "0.png")
    before = contents(tmp_path)
    checkpoint(tmp_path / "state.json").write([], [])
    with pytest.raises(ValueError, match=r"cannot resume from .*0\.png"):
        checkpoint(image).write([], STUMPS)
    with pytest.raises(FileNotFoundError, match=r"missing/state\.json"):
        checkpoint(tmp_path / "missing" / "state.json")
    assert contents(tmp_path) == before


def test_runs_that_share_a_checkpoint_lose_no_progress(tmp_path):
    (path := tmp_path / "state.json").touch()
    ahead, behind, other = checkpoint(path), checkpoint(path), checkpoint(path, seed=1)
    ahead.write(STAGES, [])
    behind.write([], STUMPS)
    with pytest.raises(ValueError, match="made with other seed"):
        other.write(STAGES * 2, [])
    with full_disk(10), pytest.raises(OSError, match=r"state\.json"):
        ahead.write(STAGES, STUMPS)
    assert (ahead.read(), list(contents(tmp_path))) == ((STAGES, []), ["state.json"])


def test_a_checkpoint_is_read_or_named(tmp_path, rng):
    saved = checkpoint(path := tmp_path / "state.json")
    saved.write(STAGES, STUMPS)
    text, errors = json.dumps(json.loads(path.read_text()), indent=1), []
    for data in resavings(text):
        path.write_bytes(data)
        assert saved.read(9) == (STAGES, STUMPS)
    for data in [b"[" * 100_000, text.replace("-0.5", "NaN").encode(), *mutations(text, rng, 200)]:
        path.write_bytes(data)
        try:
            assert all(math.isfinite(stage.threshold) for stage in saved.read(9)[0])
        except ValueError as error:
            errors.append(str(error))
    assert len(errors) > 100
    assert all(error.startswith(f"cannot resume from {path}: ") for error in errors)
