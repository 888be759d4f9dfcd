"""From a network's outputs to detections, with the operator for their layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from tvm_vision.api.detr.detect import detr_detect, detr_export_detect
from tvm_vision.api.images.letterbox import unletterbox
from tvm_vision.api.yolo.detect import yolov8_detect, yolox_detect
from tvm_vision.api.yolo.other_outputs import boxes_scores_detect, transpose_output
from tvm_vision.api.yolo.tasks import yolov8_obb, yolov8_pose, yolov8_segment, yolov10_detect
from tvm_vision.options import Letterbox
from tvm_vision.results import Detections
from tvm_vision.runtime.place import Array

from .layout import Layout


class Selection(NamedTuple):
    """The operators' arguments of these names. The last three apply only where `Layout.needs_nms`."""

    score_threshold: float = 0.25
    max_output: int = 300
    classes: Any = None
    iou_threshold: float = 0.45
    multi_label: bool = False
    class_agnostic: bool = False


@attrs.frozen
class Decoder:
    layout: Layout
    input_wh: tuple[int, int]
    letterbox: Letterbox
    clip: bool = True
    """Rotated boxes and those of the DETRs are never clipped."""

    def __call__(self, outputs: Sequence[Array], image_wh: Any, selection: Selection) -> Any:
        """`Detections`, or `Segments` or `Poses`, where the outputs are. With no `image_wh` they are in input pixels.

        Masks need one size for all images.
        """
        if self.layout.task == "detect":
            return self.boxes(outputs, image_wh, selection)
        options = self._options(image_wh, selection)
        options["nms_free"] = not self.layout.needs_nms
        output = self._main(outputs)
        if self.layout.task == "segment":
            return yolov8_segment(output, outputs[1], self.input_wh, **options)
        if self.layout.task == "pose":
            return yolov8_pose(output, self.input_wh, keypoint_shape=self.layout.keypoint_shape, **options)
        del options["clip"]
        return yolov8_obb(output, self.input_wh, **options)

    def boxes(self, outputs: Sequence[Array], image_wh: Any, selection: Selection) -> Detections:
        """For the tasks "detect" and "segment": the same detections, without masks."""
        layout = self.layout
        outputs = outputs[1::-1] if layout.is_swapped else outputs
        if layout.family in ("detr", "rt-detr"):
            return self._queries(outputs, image_wh, selection)
        options = self._options(image_wh, selection)
        if layout.family == "boxes-scores":
            options |= {"are_fractions": layout.are_fractions, "has_background": layout.has_background}
            return boxes_scores_detect(outputs[0], outputs[1], self.input_wh, **options)
        if layout.family == "nms-free":
            del options["iou_threshold"], options["multi_label"], options["class_agnostic"]
            return yolov10_detect(outputs[0], self.input_wh, **options)
        if layout.family == "yolov8":
            classes = layout.classes if layout.task == "segment" else None
            return yolov8_detect(self._main(outputs), self.input_wh, num_classes=classes, **options)
        return yolox_detect(outputs[0], self.input_wh, strides=layout.strides, **options)

    def _queries(self, outputs: Sequence[Array], image_wh: Any, selection: Selection) -> Detections:
        """Boxes are fractions of the input, which are fractions of the image too if that was stretched."""
        is_padded = self.letterbox != "stretch" and image_wh is not None
        size = self.input_wh if is_padded or image_wh is None else image_wh
        options: dict[str, Any] = {name: getattr(selection, name) for name in Selection._fields[:3]}
        if self.layout.export:
            found = detr_export_detect(outputs, self.layout.export, size, **options)
        else:
            options["activation"] = "softmax" if self.layout.family == "detr" else "sigmoid"
            found = detr_detect(outputs[0], outputs[1], size, **options)
        if not is_padded:
            return found
        boxes = unletterbox(found.boxes, self.input_wh, image_wh, clip=False, letterbox=self.letterbox)
        return found._replace(boxes=boxes)

    def _main(self, outputs: Sequence[Array]) -> Array:
        return transpose_output(outputs[0]) if self.layout.is_transposed else outputs[0]

    def _options(self, image_wh: Any, selection: Selection) -> dict[str, Any]:
        return {"image_wh": image_wh, "letterbox": self.letterbox, "clip": self.clip, **selection._asdict()}
