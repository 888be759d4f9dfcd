"""`task_aligned_assign` beside Ultralytics' assigner, and in its trainer."""

import cv2
import numpy as np
import pytest
import torch

import tvm_vision as tv
from tests.backends import HAS_GPU, to_numpy, to_torch
from tests.examples import example
from tvm_vision.selfcheck.compare import assert_same
from tvm_vision.selfcheck.samples.training import assignment_inputs

from .models import frame, small
from .offline import ultralytics

DEVICE = "cuda" if HAS_GPU else "cpu"


@pytest.mark.parametrize("count", [0, 7, 100])
@pytest.mark.parametrize(("top_k", "top_k2"), [(10, None), (1, None), (7, 1), (13, 4)])
def test_the_assignment_is_ultralytics(count, top_k, top_k2):
    arrays = assignment_inputs(np.random.default_rng(count), 3, 320, 6, count)
    scores, boxes, points, labels, targets, valid = (to_torch(array, DEVICE) for array in arrays)
    valid = valid[..., None].float()
    arguments = scores, boxes, points, labels[..., None] * valid, targets * valid, valid
    assigner = ultralytics.utils.tal.TaskAlignedAssigner(top_k, 6, 0.5, 6.0, topk2=top_k2)
    found = tv.task_aligned_assign(*arguments, top_k=top_k, top_k2=top_k2)
    assert found.foreground.any() == bool(count)
    for ours, theirs in zip(found, assigner(*arguments), strict=True):
        assert_same(to_numpy(ours), to_numpy(theirs if count else theirs.to(ours.dtype)), 1e-5)


@pytest.mark.parametrize("nms_free", [False, True])
def test_the_manuals_callback_trains_to_the_same_losses(nms_free, tmp_path, monkeypatch):
    monkeypatch.setattr("ultralytics.engine.trainer.BaseTrainer.read_results_csv", lambda _: {})  # It needs polars.
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for number in range(4):
        cv2.imwrite(str(tmp_path / "images" / f"{number}.png"), frame(96, 96, number))
        (tmp_path / "labels" / f"{number}.txt").write_text(f"{number % 3} 0.6 0.6 0.5 0.4\n1 0.7 0.5 0.3 0.6\n")
    ultralytics.utils.YAML.save(tmp_path / "data.yaml", {"train": "images", "val": "images", "names": list("abc")})
    options = {"epochs": 1, "imgsz": 96, "batch": 2, "workers": 0, "plots": False, "amp": False, "device": DEVICE}
    names = {}
    exec(example("training.md", "In Ultralytics' trainer"), names)

    stock, ours = small(nms_free=nms_free), small(nms_free=nms_free)
    ours.add_callback("on_train_start", names["use_tvm_vision"])
    for model in (stock, ours):
        model.train(data=tmp_path / "data.yaml", **options)
    criterion = ours.trainer.model.criterion
    assert (criterion.one2one if nms_free else criterion).assigner.func is tv.task_aligned_assign
    torch.testing.assert_close(ours.trainer.tloss, stock.trainer.tloss, rtol=1e-4, atol=0)
