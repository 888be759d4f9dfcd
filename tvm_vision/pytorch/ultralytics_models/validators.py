"""Ultralytics' validators, with our NMS."""

from typing import Any

import torch
from ultralytics.models import yolo

from tvm_vision.families import Layout, Selection

from .geometry import ROW_COLUMNS
from .rows import named_outputs, select_rows


class DetectionValidator(yolo.detect.DetectionValidator):
    """The other tasks' validators call this `postprocess`, and go on from its columns of "extra"."""

    def postprocess(self, preds: Any) -> list[dict[str, torch.Tensor]]:
        args = self.args
        layout = Layout("nms-free" if self.end2end else "yolov8", args.task, self.nc)
        if args.task == "pose":
            layout = layout._replace(keypoint_shape=tuple(self.kpt_shape))
        selection = Selection(args.conf, args.max_det, None, args.iou, True, args.single_cls or args.agnostic_nms)
        rows = select_rows(named_outputs(preds, "detect")["output"], layout, selection)
        tables = [table[:count] for table, count in zip(rows.table, rows.count.tolist(), strict=True)]
        return [{"bboxes": t[:, :4], "conf": t[:, 4], "cls": t[:, 5], "extra": t[:, ROW_COLUMNS:]} for t in tables]


class SegmentationValidator(yolo.segment.SegmentationValidator, DetectionValidator):
    pass


class PoseValidator(yolo.pose.PoseValidator, DetectionValidator):
    pass


class OBBValidator(yolo.obb.OBBValidator, DetectionValidator):
    pass


VALIDATORS = {
    "detect": DetectionValidator,
    "segment": SegmentationValidator,
    "pose": PoseValidator,
    "obb": OBBValidator,
}
