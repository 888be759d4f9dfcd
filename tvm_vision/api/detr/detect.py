"""Detections from the queries of a DETR."""

from collections.abc import Sequence
from typing import Any

from tvm_vision.options import Activation, DetrExport
from tvm_vision.results import Detections
from tvm_vision.runtime.place import Place
from tvm_vision.runtime.places import place_of

from .. import checks
from ..call import runner
from ..images.placement import image_sizes
from ..kinds import Array, Constant
from ..nms.arguments import NO_THRESHOLD, class_list
from ..registry import operator


@operator
def detr_detect(
    logits: Array,
    boxes: Array,
    image_wh: Constant,
    *,
    activation: Activation = "sigmoid",
    score_threshold: float | None = 0.25,
    max_output: int = 300,
    classes: Constant | None = None,
) -> Detections:
    """Detections from the outputs of DETR, RT-DETR, D-FINE or RF-DETR, as transformers' image processors give them.

    Args:
        logits: Floats [B, Q, C]: each query's class logits. Q is at most 65,536.
        boxes: Floats [B, Q, 4]: cx, cy, w, h as fractions of the image.
        image_wh: The (width, height) of the original images, or [B, 2] with one for each.
        activation: With "sigmoid", the best pairs of a query and a class are taken, so a query may appear with several
            classes. With "softmax", the last class means "no object", and each query has its best other class.
        score_threshold, max_output, classes: As in `yolo_detect`.

    Returns:
        Each image's detections, best first. `indices` are queries. Boxes are not clipped.
    """
    place = place_of(logits, "logits")
    logits, dtype = checks.tensor(place, "logits", logits, checks.FLOATS)
    boxes, box_dtype = checks.tensor(place, "boxes", boxes, checks.FLOATS)
    arguments, selecting = _selection(place, image_wh, score_threshold, max_output, classes)
    options = {"dtype": dtype, "box_dtype": box_dtype, "activation": activation, **selecting}
    return Detections(*runner(place, "detr_detect", options).run((logits, boxes, *arguments)))


def detr_export_detect(
    outputs: Sequence[Array], export: DetrExport, image_wh: Any, score_threshold: float, max_output: int, classes: Any
) -> Detections:
    """`detr_detect` for an export that has done part of the work. The definition describes its `outputs`."""
    place = place_of(outputs[0], "output")
    output, dtype = checks.tensor(place, "output", outputs[0], checks.FLOATS)
    arrays, label_dtype = [output], "int64"
    if export == "separate":
        scores = checks.tensor(place, "scores", outputs[1], (dtype,))[0]
        labels, label_dtype = checks.tensor(place, "labels", outputs[2], checks.NUMBERS)
        arrays += scores, labels
    arguments, selecting = _selection(place, image_wh, score_threshold, max_output, classes)
    options = {"dtype": dtype, "export": export, "label_dtype": label_dtype, **selecting}
    return Detections(*runner(place, "detr_export_detect", options).run((*arrays, *arguments)))


def _selection(
    place: Place, image_wh: Any, score_threshold: Any, max_output: Any, classes: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that follow the network's outputs, and their structural options."""
    sizes, size_dtype = image_sizes(place, image_wh)
    threshold = NO_THRESHOLD if score_threshold is None else checks.real("score_threshold", score_threshold)
    listed, class_dtype = class_list(place, classes)
    arguments = *sizes, threshold, checks.integer("max_output", max_output), *listed
    return arguments, {"size_dtype": size_dtype, "class_dtype": class_dtype}
