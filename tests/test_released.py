"""What release 0.1.0 wrote still opens."""

import pickle
import platform
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import tvm_vision as tv
from tvm_vision.cli import main
from tvm_vision.compiler.settings import tuned
from tvm_vision.compiler.variant import Variant

RELEASED = Path(__file__).parent / "data" / "released"


@pytest.fixture
def patches():
    """Positives and negatives, from a formula: a random generator may change with NumPy."""
    n, y, x = np.ogrid[:120, :12, :12]
    patches = ((n * 131 + y * 37 + x * 17 + 7) ** 3 % 1009 % 200).astype("uint8")
    patches[:60, :, 6:] += 20
    return patches[:60], patches[60:]


@pytest.fixture
def folder(tmp_path):
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("the folder holds machine code for x86-64 Linux")
    with tarfile.open(RELEASED / "operators-x86_64.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "operators"


def kept_by(nms):
    boxes, scores = np.float32([[0, 0, 10, 10], [1, 0, 11, 10], [50, 50, 60, 60]]), np.float32([0.8, 0.9, 0.7])
    indices, count = nms(boxes, scores, iou_threshold=0.5, score_threshold=float("nan"), max_output=100)
    return indices[0, : count[0]].tolist()


def test_an_exported_folder_runs(folder):
    assert kept_by(tv.load(folder)["nms"]) == [1, 2]


def test_an_exported_folder_can_be_added_to(folder):
    assert main(["compile", "newer=nms", "--target", "cpu", "-o", str(folder)]) == 0
    operators = tv.load(folder)
    assert kept_by(operators["nms"]) == kept_by(operators["newer"]) == [1, 2]


def test_an_exported_folder_can_gain_a_target(folder):
    assert main(["compile", "nms", "--target", "cuda:sm_86", "-o", str(folder)]) == 0
    assert kept_by(tv.load(folder)["nms"]) == [1, 2]
    header = (folder / "tvm_vision.h").read_text()
    assert "tvm_vision_nms_run(" in header
    assert "nms.so for cpu:generic is from release 0.1.0. Compile it again" in header


@pytest.mark.filterwarnings("error")
def test_a_tuning_log_gives_its_winner(monkeypatch, tmp_path):
    shutil.copy(RELEASED / "cpu-x86-64-v3.jsonl", tmp_path)
    monkeypatch.setenv("TVM_VISION_TUNING_LOGS", str(tmp_path))
    assert tuned(Variant("integral_image"), "cpu:x86-64-v3").settings == {"IntegralConfig": {"least_pixels": 4194304}}


def test_a_cascade_decides_as_it_did(patches):
    positives, negatives = map(tv.Cascade.load(RELEASED / "cascade.xml").classify, patches)
    assert positives.all()
    assert np.flatnonzero(negatives).tolist() == [19, 24, 25, 33, 45, 48, 49, 53, 54, 57]


def test_a_checkpoint_resumes(patches, tmp_path, capsys):
    checkpoint = shutil.copy(RELEASED / "checkpoint.json", tmp_path)
    cascade = tv.train_cascade(*patches, stages=3, max_features=300, checkpoint=checkpoint)
    assert "Resuming after 2 stages" in capsys.readouterr().err
    assert cascade.stages[:2] == tv.Cascade.load(RELEASED / "cascade.xml").stages
    assert [len(stage.trees) for stage in cascade.stages] == [5, 6, 4]


def test_pickles_open_in_a_new_process():
    code = "import pickle, sys; sys.stdout.buffer.write(pickle.dumps(pickle.load(sys.stdin.buffer)))"
    again = subprocess.check_output([sys.executable, "-c", code], input=(RELEASED / "objects.pickle").read_bytes())
    objects = tv.Cascade.load(RELEASED / "cascade.xml"), tv.HogParams(win_size=(24, 24))
    assert pickle.loads(again) == (*objects, tv.cascade_detect, tv.hog_detect, tv.train_cascade)
