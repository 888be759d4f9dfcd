"""What earlier commits wrote still opens: 95cb780 with manifests of format 1, and 0c02028 with format 2."""

import json
import pickle
import pkgutil
import platform
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

import tvm_vision as tv
from tests import c
from tests.backends import needs_gpu
from tvm_vision.cli import main
from tvm_vision.compiler import logs
from tvm_vision.compiler.lower import defaults
from tvm_vision.compiler.settings import choose, tuned
from tvm_vision.compiler.targets import parse_target
from tvm_vision.compiler.variant import Variant
from tvm_vision.ops import DEFINITIONS
from tvm_vision.runtime.fit import Needs
from tvm_vision.runtime.manifest import Manifest
from tvm_vision.runtime.upgrades import upgrade_manifest, upgrade_record

FIRST = Path(__file__).parent / "data" / "released"
SECOND = FIRST / "0c02028"
both_releases = pytest.mark.parametrize("release", [FIRST, SECOND], ids=["95cb780", "0c02028"])
GROUP_BOXES = """
#include <stdio.h>
#include <stdlib.h>
#include "tvm_vision.h"
int main(void) {
  const int32_t boxes[] = {0, 0, 20, 20, 50, 50, 20, 20, 1, 1, 20, 20, 2, 0, 20, 20};
  const int64_t by_x[] = {0, 2, 3, 1};
  const double scores[] = {0.1, 0.2, 0.3, 0.4};
  int32_t groups[16], members[4], count;
  double best[4];
  tvm_vision_group_boxes_sizes sizes = {4, 1};
  size_t bytes;
  tvm_vision_group_boxes_scratch_bytes(TVM_VISION_CPU, sizes, &bytes);
  tvm_vision_status status = tvm_vision_group_boxes_run(
      TVM_VISION_CPU, sizes, boxes, by_x, scores, groups, members, best, &count, malloc(bytes), bytes, NULL);
  printf("%d: %d group of %d at x = %d\\n", status.code, count, members[0], groups[0]);
  return 0;
}
"""


@pytest.fixture
def patches():
    """Positives and negatives, from a formula: a random generator may change with NumPy."""
    n, y, x = np.ogrid[:120, :12, :12]
    patches = ((n * 131 + y * 37 + x * 17 + 7) ** 3 % 1009 % 200).astype("uint8")
    patches[:60, :, 6:] += 20
    return patches[:60], patches[60:]


@pytest.fixture
def unpack(tmp_path):
    def unpack(release):
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            pytest.skip("the folder holds machine code for x86-64 Linux")
        with tarfile.open(release / "operators-x86_64.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        return tmp_path / "operators"

    return unpack


def kept_by(nms):
    boxes, scores = np.float32([[0, 0, 10, 10], [1, 0, 11, 10], [50, 50, 60, 60]]), np.float32([0.8, 0.9, 0.7])
    indices, count = nms(boxes, scores, iou_threshold=0.5, score_threshold=float("nan"), max_output=100)
    return indices[0, : count[0]].tolist()


def assert_deleted_modules_run(operators):
    with np.load(SECOND / "hog_detect.npz") as saved:
        (table,) = operators["hog_detect"](*(saved[name] for name in saved if name != "hits"))[0]
        hits = table[1 : 1 + table[0, 0]]
        assert hits[np.lexsort(hits.T[:2])][:, :7].tolist() == saved["hits"][:, :7].tolist()
    boxes = np.int32([[0, 0, 20, 20], [50, 50, 20, 20], [1, 1, 20, 20], [2, 0, 20, 20]])
    groups, members, _, count = operators["group_boxes"](boxes, np.int64([0, 2, 3, 1]), np.float64([1, 2, 3, 4]), 1)
    assert (count.tolist(), members[0], groups[0].tolist()) == ([1], 3, [1, 0, 20, 20])


def test_a_folder_of_format_1_runs_and_can_be_added_to(unpack):
    folder = unpack(FIRST)
    assert kept_by(tv.load(folder)["nms"]) == [1, 2]
    assert main(["compile", "grey", "--target", "cpu", "-o", str(folder)]) == 0
    operators = tv.load(folder)
    assert kept_by(operators["nms"]) == [1, 2]
    assert operators["grey"](np.full((1, 1, 3), 9, "uint8"))[0].tolist() == [[9]]


def test_a_folder_of_format_1_can_gain_a_target(unpack):
    folder = unpack(FIRST)
    assert main(["compile", "nms", "--target", "cuda:sm_86", "-o", str(folder)]) == 0
    assert kept_by(tv.load(folder)["nms"]) == [1, 2]
    header = (folder / "tvm_vision.h").read_text()
    assert "tvm_vision_nms_run(" in header
    assert "nms.so for cpu:generic is from release 0.1.0. Compile it again" in header


def test_a_folder_of_format_2_runs_and_can_be_added_to(unpack, tmp_path):
    """It holds two modules that no longer exist, and a letterbox whose option `pictures` is now `list_length`."""
    folder = unpack(SECOND)
    linked_before = c.program(GROUP_BOXES, tmp_path / "program", folder)
    for words in (None, ["one=letterbox:list_length=1", "--target", "cuda:sm_86"]):
        assert words is None or main(["compile", *words, "-o", str(folder)]) == 0
        operators = tv.load(folder)
        assert kept_by(operators["nms"]) == [1, 2]
        assert_deleted_modules_run(operators)
        assert operators["one"](np.full((2, 2, 3), 7, "uint8"), 1, 2, 2, 0, 0, 1)[0].tolist() == [[[[7, 7]] * 2] * 3]
        assert linked_before() == ["0: 1 group of 3 at x = 1"]
    builds = Manifest.read(folder).builds["one"]
    assert [entry.target for entry in builds] == ["cuda:sm_90", "cuda:sm_86", "cpu:generic", "cuda:compute_90"]
    assert all(entry.serves("letterbox", {"list_length": 1, "letterbox": "ultralytics"}) for entry in builds)
    assert not any(entry.serves("letterbox", {"list_length": 0, "letterbox": "ultralytics"}) for entry in builds)


def test_old_ptx_states_the_driver_that_it_needs(unpack):
    folder = unpack(SECOND)
    library = folder / "cuda-compute_90/one.so"
    library.write_bytes(library.read_bytes().replace(b"release 13.0", b"release 13.5"))
    manifest = Manifest.read(folder)
    assert (manifest.host, manifest.builds["one"][-1].needs) == ("x86_64", Needs(99 << 10, 13, 5))


@needs_gpu
def test_a_folder_of_format_2_runs_on_the_gpu(unpack):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("the folder is for sm_90 and later")
    image = torch.full((2, 2, 3), 7, dtype=torch.uint8, device="cuda")
    assert tv.load(unpack(SECOND))["one"](image, 1, 2, 2, 0, 0, 1)[0].tolist() == [[[[7, 7]] * 2] * 3]


@both_releases
def test_old_entries_get_todays_options(release, tmp_path):
    """After adding or renaming a structural option, enter it in the tables of `runtime/upgrades.py`."""
    options = json.loads((release / "definitions.json").read_text())["options"]
    assert set(options) - set(DEFINITIONS) == {"hog_detect", "group_boxes"}
    for name in set(options) & set(DEFINITIONS):
        entry = {"operator": name, "options": options[name], "library": "", "target": "cpu"}
        (upgraded,) = upgrade_manifest({"format": 2, "operators": {name: [entry]}}, tmp_path)["operators"][name]
        assert upgraded["options"].keys() == defaults(name).keys(), name
        assert upgraded["options"].get("multi_label", True) or options[name]["multi_label"] is False, name


@both_releases
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_old_settings_find_todays_configs(release, target):
    """After renaming a config or a field, enter it in the tables of `runtime/upgrades.py`."""
    package = type(parse_target(target).schedule()).__module__.rpartition(".")[0]
    modules = [module for name, module in sys.modules.items() if name.startswith(package)]
    spaces = {
        name: kind.search_space for m in modules for name, kind in vars(m).items() if hasattr(kind, "search_space")
    }
    configs = json.loads((release / "definitions.json").read_text())["configs"][target.partition(":")[0]]
    configs.pop("CascadeConfig", None)  # Its kernel was replaced by one with other settings.
    upgraded = upgrade_record({"operator": "", "options": {}, "config": configs})["config"]
    assert len(upgraded) == len(configs)
    unknown = [(kind, field) for kind in upgraded for field in upgraded[kind] if field not in spaces.get(kind, ())]
    assert unknown == []


@pytest.mark.filterwarnings("error")
def test_a_tuning_log_gives_its_winner(monkeypatch, tmp_path):
    shutil.copy(FIRST / "cpu-x86-64-v3.jsonl", tmp_path)
    monkeypatch.setenv("TVM_VISION_TUNING_LOGS", str(tmp_path))
    assert tuned(Variant("integral_image"), "cpu:x86-64-v3").settings == {
        "IntegralConfig": {"min_parallel_pixels": 4194304}
    }


@pytest.mark.filterwarnings("error")
def test_a_tuning_log_with_deleted_modules_is_used_and_added_to(monkeypatch, tmp_path):
    log = Path(shutil.copy(SECOND / "cpu-x86-64-v3.jsonl", tmp_path))
    monkeypatch.setenv("TVM_VISION_TUNING_LOGS", str(tmp_path))
    records = logs.read(log)
    assert [record.operator for record in records] == ["hog_detect", "group_boxes", "letterbox", "hog_detect"]
    assert records[2].options == {"dtype": "float32", "letterbox": "ultralytics", "list_length": 1}
    assert choose(Variant("letterbox", {"list_length": 1}), "cpu:x86-64-v3", 3600).source == f"{log}: letterbox"
    assert choose(Variant("hog_detect_batch"), "cpu:x86-64-v3", 17317).source == f"{log}: hog_detect"
    logs.append(log, records[2])
    assert logs.read(log) == [*records, records[2]]


def test_cascades_decide_as_they_did(patches):
    """Both commits wrote these bytes for the trained cascade, and for its checkpoint."""
    positives, negatives = map(tv.Cascade.load(FIRST / "cascade.xml").classify, patches)
    assert positives.all()
    assert np.flatnonzero(negatives).tolist() == [19, 24, 25, 33, 45, 48, 49, 53, 54, 57]
    passed = tv.Cascade.load(SECOND / "lbp.xml").classify(np.concatenate(patches))
    assert np.flatnonzero(passed).tolist() == [15, 17, 20, 30, 37, 44, 54, 58, 84, 90, 96]


def test_a_checkpoint_resumes(patches, tmp_path, capsys):
    checkpoint = shutil.copy(FIRST / "checkpoint.json", tmp_path)
    cascade = tv.train_cascade(*patches, stages=3, max_features=300, checkpoint=checkpoint)
    assert "Resuming after 2 stages" in capsys.readouterr().err
    assert cascade.stages[:2] == tv.Cascade.load(FIRST / "cascade.xml").stages
    assert [len(stage.trees) for stage in cascade.stages] == [5, 6, 4]


def unpickled_in_a_new_process(path):
    code = "import pickle, sys; sys.stdout.buffer.write(pickle.dumps(pickle.load(sys.stdin.buffer)))"
    return pickle.loads(subprocess.check_output([sys.executable, "-c", code], input=path.read_bytes()))


def test_pickles_of_95cb780():
    objects = tv.Cascade.load(FIRST / "cascade.xml"), tv.HogParams(win_size=(24, 24))
    functions = tv.cascade_detect, tv.hog_detect, tv.train_cascade
    assert unpickled_in_a_new_process(FIRST / "objects.pickle") == (*objects, *functions)


def test_pickles_of_0c02028(unpack):
    objects = unpickled_in_a_new_process(SECOND / "objects.pickle")
    cascade = tv.Cascade.load(FIRST / "cascade.xml")
    assert objects.pop("cascade") == cascade
    assert objects.pop("lbp") == tv.Cascade.load(SECOND / "lbp.xml")
    np.testing.assert_equal(tuple(objects.pop("packed")), tuple(cascade.pack()))
    assert objects.pop("params") == tv.HogParams(win_size=(24, 24))
    assert repr(objects.pop("error")) == repr(tv.BuildError("no compiler"))
    assert objects.pop("signature") == tv.load(unpack(SECOND))["nms"].signature
    assert len(objects) == 11
    for name, result in objects.items():
        assert (type(result), tuple(result)) == (getattr(tv, name), tuple(range(len(result))))


@both_releases
def test_every_public_function_and_class_unpickles(release):
    pickles = pickle.loads((release / "names.pickle").read_bytes())
    assert len(pickles) > 40
    # That class is now the reader of old instances, which test_onnx_detector.py opens.
    assert pickle.loads(pickles.pop("tvm_vision.detect.onnx_model.Found")).__name__ == "Found"
    for name, data in pickles.items():
        module, _, attribute = name.rpartition(".")
        assert pickle.loads(data) is getattr(pkgutil.resolve_name(f"{module}:"), attribute), name


def test_an_accelerated_model_unpickles():
    """The file leaves the model itself out."""
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=2).eval()

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name):
            return model

    with (SECOND / "accelerated.pickle").open("rb") as file:
        accelerated = Unpickler(file).load()
    assert type(accelerated) is type(tv.pytorch.accelerate(model))
    assert accelerated.model is model
