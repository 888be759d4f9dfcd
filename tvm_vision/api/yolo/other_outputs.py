"""Outputs that `Detector` reads, and that have no public function. The definitions describe them."""

from typing import Any

from tvm_vision.options import Letterbox
from tvm_vision.results import Detections
from tvm_vision.runtime.places import place_of

from .. import checks
from ..call import runner
from ..images.placement import placement
from ..kinds import Array, Size
from ..nms.arguments import class_list, selection


def transpose_output(output: Array) -> Array:
    place = place_of(output, "output")
    output, dtype = checks.tensor(place, "output", output, checks.FLOATS)
    return runner(place, "transpose_output", {"dtype": dtype}).run((output,))[0]


def boxes_scores_detect(
    boxes: Array,
    scores: Array,
    input_wh: Size,
    *,
    are_fractions: bool,
    has_background: bool,
    image_wh: Any,
    letterbox: Letterbox,
    clip: bool,
    score_threshold: float,
    iou_threshold: float,
    max_output: int,
    classes: Any,
    multi_label: bool,
    class_agnostic: bool,
) -> Detections:
    place = place_of(boxes, "boxes")
    boxes, box_dtype = checks.tensor(place, "boxes", boxes, checks.FLOATS)
    scores, score_dtype = checks.tensor(place, "scores", scores, checks.FLOATS)
    sizes, placing = placement(place, input_wh, image_wh, letterbox, clip)
    listed, class_dtype = class_list(place, classes)
    limits = selection(iou_threshold, score_threshold, None, max_output)
    options = {
        "box_dtype": box_dtype,
        "score_dtype": score_dtype,
        "class_agnostic": class_agnostic,
        "multi_label": multi_label,
        "class_dtype": class_dtype,
        **placing,
    }
    arguments = boxes, scores, are_fractions, has_background, *sizes, *limits, *listed
    return Detections(*runner(place, "boxes_scores_detect", options).run(arguments))
