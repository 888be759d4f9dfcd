"""Masks, poses, rotated boxes and NMS-free detections from the outputs of YOLOv8 and its successors."""

from typing import Any

from tvm_vision.options import Letterbox
from tvm_vision.results import Detections, Poses, Segments
from tvm_vision.runtime.place import Place
from tvm_vision.runtime.places import place_of

from .. import checks
from ..call import runner
from ..images.placement import placement
from ..kinds import Array, Constant, Size
from ..nms.arguments import class_list, selection
from ..registry import operator


@operator
def yolov10_detect(
    output: Array,
    input_wh: Size,
    *,
    image_wh: Constant | None = None,
    score_threshold: float | None = 0.25,
    max_output: int = 300,
    clip: bool = True,
    letterbox: Letterbox = "ultralytics",
    classes: Constant | None = None,
) -> Detections:
    """Detections from a model that needs no NMS: YOLOv10, YOLO26, or one that was exported with its NMS.

    Args:
        output: Floats [B, N, 6]: x1, y1, x2, y2 in input pixels, a score and a class. Further columns are ignored.
            The rows may be in any order.
        input_wh, image_wh, score_threshold, max_output, clip, letterbox, classes: As in `yolo_detect`.

    Returns:
        Each image's detections, best first.
    """
    place = place_of(output, "output")
    output, dtype = checks.tensor(place, "output", output, checks.FLOATS)
    sizes, options = placement(place, input_wh, image_wh, letterbox, clip)
    _, threshold, _, limit = selection(0.0, score_threshold, None, max_output)
    listed, options["class_dtype"] = class_list(place, classes)
    options["dtype"] = dtype
    return Detections(*runner(place, "yolov10_detect", options).run((output, *sizes, threshold, limit, *listed)))


@operator
def yolov8_segment(
    output: Array,
    prototypes: Array,
    input_wh: Size,
    *,
    image_wh: Size | None = None,
    score_threshold: float | None = 0.25,
    iou_threshold: float = 0.45,
    max_output: int = 100,
    clip: bool = True,
    letterbox: Letterbox = "ultralytics",
    class_agnostic: bool = False,
    multi_label: bool = False,
    classes: Constant | None = None,
    nms_free: bool = False,
) -> Segments:
    """Boxes and masks from the two outputs of a segmentation model: YOLOv8, YOLO11 or YOLO26.

    A mask is where its weighted sum of the prototypes, upsampled bilinearly, is `>` 0 inside its box.

    Args:
        output: Floats [B, 4+C+P, N]: cx, cy, w, h in input pixels, the class scores, and the prototypes' weights.
        prototypes: [B, P, h, w], of the same type.
        image_wh: The (width, height) of all the original images, and so of the masks. With None, boxes and masks are
            in input pixels.
        max_output: M: how many rows each image has in the results. Each takes a byte for every pixel.
        nms_free: Whether the model is end-to-end, and needs no NMS, like YOLO26. `output` then has the rows of
            `yolov10_detect` with the further numbers after the class, and `iou_threshold`, `class_agnostic` and
            `multi_label` have no effect.
        input_wh, score_threshold, iou_threshold, clip, letterbox, class_agnostic, multi_label, classes: As in
            `yolo_detect`.

    Returns:
        Each image's detections with their masks, best first.
    """
    place = place_of(output, "output")
    output, dtype = checks.tensor(place, "output", output, checks.FLOATS)
    prototypes = checks.tensor(place, "prototypes", prototypes, (dtype,))[0]
    sizes, placement_options = placement(place, input_wh, None, letterbox, clip)
    if image_wh is not None:
        sizes = (*checks.size_pair("image_wh", image_wh), *sizes)
        placement_options = {"letterbox": letterbox}
    listed, options = _selection_options(place, dtype, nms_free, class_agnostic, multi_label, classes)
    arguments = output, prototypes, *sizes, *selection(iou_threshold, score_threshold, None, max_output), *listed
    return Segments(*runner(place, "yolov8_segment", options | placement_options).run(arguments))


@operator
def yolov8_pose(
    output: Array,
    input_wh: Size,
    *,
    keypoint_shape: Size = (17, 3),
    image_wh: Constant | None = None,
    score_threshold: float | None = 0.25,
    iou_threshold: float = 0.45,
    max_output: int = 300,
    clip: bool = True,
    letterbox: Letterbox = "ultralytics",
    class_agnostic: bool = False,
    multi_label: bool = False,
    classes: Constant | None = None,
    nms_free: bool = False,
) -> Poses:
    """Boxes and keypoints from the output of a pose model: YOLOv8, YOLO11 or YOLO26.

    Args:
        output: Floats [B, 4+C+K*D, N]: cx, cy, w, h in input pixels, the class scores, and the keypoints.
        keypoint_shape: (K, D): how many keypoints a box has, and how many numbers each has. The first two are x and y
            in input pixels. Any others, such as a confidence, are passed on as they are.
        clip: Whether boxes and keypoints are clipped to the image, or without `image_wh` to the input.
        nms_free: As in `yolov8_segment`.
        input_wh, image_wh, score_threshold, iou_threshold, max_output, letterbox, class_agnostic: As in `yolo_detect`.
        multi_label, classes: As in `yolo_detect`.

    Returns:
        Each image's detections with their keypoints, best first.
    """
    place = place_of(output, "output")
    output, dtype = checks.tensor(place, "output", output, checks.FLOATS)
    points, numbers = checks.size_pair("keypoint_shape", keypoint_shape)
    sizes, placement_options = placement(place, input_wh, image_wh, letterbox, clip)
    listed, options = _selection_options(place, dtype, nms_free, class_agnostic, multi_label, classes)
    scalars = points, checks.integer("keypoint_shape[1]", numbers, 2), *sizes
    arguments = output, *scalars, *selection(iou_threshold, score_threshold, None, max_output), *listed
    return Poses(*runner(place, "yolov8_pose", options | placement_options).run(arguments))


@operator
def yolov8_obb(
    output: Array,
    input_wh: Size,
    *,
    image_wh: Constant | None = None,
    score_threshold: float | None = 0.25,
    iou_threshold: float = 0.45,
    max_output: int = 300,
    letterbox: Letterbox = "ultralytics",
    class_agnostic: bool = False,
    multi_label: bool = False,
    classes: Constant | None = None,
    nms_free: bool = False,
) -> Detections:
    """Rotated boxes from the output of an OBB model: YOLOv8, YOLO11 or YOLO26. Suppression uses their exact IoU.

    Args:
        output: Floats [B, 4+C+1, N]: cx, cy, w, h in input pixels, the class scores, and the angle in radians,
            clockwise.
        letterbox: As in `unletterbox`, but not "stretch", after which a rotated box is not a rectangle.
        nms_free: Whether the model is end-to-end, and needs no NMS, like YOLO26. `output` is then [B, N, 7]: cx, cy, w,
            h, a score, a class and the angle.
        input_wh, image_wh, score_threshold, iou_threshold, max_output, class_agnostic, multi_label, classes: As in
            `yolo_detect`.

    Returns:
        Each image's detections, best first. Boxes are "cxcywhr", in degrees counter-clockwise, and are not clipped.
    """
    place = place_of(output, "output")
    output, dtype = checks.tensor(place, "output", output, checks.FLOATS)
    sizes, placement_options = placement(place, input_wh, image_wh, letterbox, False)
    if placement_options.get("letterbox") == "stretch":
        raise ValueError("letterbox: expected one that keeps the shape of a rotated box, got 'stretch'")
    listed, options = _selection_options(place, dtype, nms_free, class_agnostic, multi_label, classes)
    arguments = output, *sizes, *selection(iou_threshold, score_threshold, None, max_output), *listed
    return Detections(*runner(place, "yolov8_obb", options | placement_options).run(arguments))


def _selection_options(
    place: Place, dtype: str, nms_free: Any, class_agnostic: Any, multi_label: Any, classes: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The class filter's arguments, and the structural options of box selection."""
    listed, class_dtype = class_list(place, classes)
    return listed, {
        "dtype": dtype,
        "nms_free": checks.flag("nms_free", nms_free),
        "class_agnostic": checks.flag("class_agnostic", class_agnostic),
        "multi_label": checks.flag("multi_label", multi_label),
        "class_dtype": class_dtype,
    }
