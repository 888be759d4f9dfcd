"""YOLO: the region layer, and detections from a network's raw output."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_vision.options import Activation, Decode, Layout, Letterbox, ScoreMode
from tvm_vision.results import Detections
from tvm_vision.runtime.place import Place
from tvm_vision.runtime.places import place_of

from .. import checks
from ..call import runner
from ..images.placement import placement
from ..kinds import Array, Constant, Constants, Size
from ..nms.arguments import class_list, selection
from ..registry import operator

_MAX_ANCHOR_SCALARS = 48
"""Up to this many anchor values are kernel arguments, which saves an upload. Four heads of six anchors fit."""

_Anchors = tuple[Sequence[Sequence[Any]], tuple[int, ...], str | None]
"""Each head's anchor arguments, each head's number of anchors, and the arrays' dtype."""


@operator
def region(
    x: Array,
    anchors: Constant,
    *,
    activation: Activation = "sigmoid",
    object_threshold: float = 0.0,
    class_threshold: float = 0.0,
    scale_xy: float = 1.0,
    layout: Layout = "NCHW",
) -> Array:
    """Decodes one head of an anchor-based YOLO, as OpenCV's Region layer does before NMS.

    Args:
        x: Floats [B, A*(5+C), H, W]: for each of A anchors, the logits of a box, of objectness and of C classes.
        anchors: [A, 2]: the width and height of each, in grid cells.
        activation: What turns the classes' logits into probabilities.
        object_threshold: A box whose objectness is `<` this gets class scores of 0.
        class_threshold: A class score that is `<=` this becomes 0.
        scale_xy: Widens the range of a center about the middle of its cell, as Darknet's `scale_x_y` does.
        layout: With "NHWC", `x` is [B, H, W, A*(5+C)].

    Returns:
        [B, H*W*A, 5+C], in the type of `x`. Rows run over (y, x, anchor). Columns are cx, cy, w, h as fractions of the
        input, objectness, and the class scores: objectness times each class's probability.
    """
    place = place_of(x, "x")
    x, dtype = checks.tensor(place, "x", x, checks.FLOATS)
    anchors, anchor_dtype = checks.constant(place, "anchors", anchors, checks.compute_type(dtype))
    scalars = (
        checks.real("object_threshold", object_threshold),
        checks.real("class_threshold", class_threshold),
        checks.real("scale_xy", scale_xy),
    )
    options = {"dtype": dtype, "anchor_dtype": anchor_dtype, "activation": activation, "layout": layout}
    return runner(place, "region", options).run((x, anchors, *scalars))[0]


@operator
def yolo_detect(
    heads: Sequence[Array],
    anchors: Constants,
    input_wh: Size,
    *,
    image_wh: Constant | None = None,
    score_threshold: float | None = 0.25,
    iou_threshold: float = 0.45,
    max_output: int = 300,
    activation: Activation = "sigmoid",
    scale_xy: float | Sequence[float] | None = None,
    decode: Decode = "darknet",
    score_mode: ScoreMode = "product",
    clip: bool = True,
    letterbox: Letterbox = "darknet",
    class_agnostic: bool = False,
    activated: bool = False,
    num_classes: int | None = None,
    multi_label: bool = True,
    classes: Constant | None = None,
) -> Detections:
    """Detections from the raw heads of an anchor-based YOLO, with NMS across all heads.

    Args:
        heads: A list of floats [B, A*(5+C), H, W], all of one type. A, H and W may differ between heads.
        anchors: For each head, [A, 2]: the width and height of each anchor, in input pixels.
        input_wh: The (width, height) of the network's input.
        image_wh: The (width, height) of the original images, or [B, 2] with one for each. With it, boxes are in those
            images' pixels. With None, they are in input pixels.
        scale_xy: As for `region`: one number, or one for each head. None is 1, or 2 with `decode="v5"`.
        decode: How logits become a box: "darknet" for YOLOv2 to v4, and "v5" for YOLOv5 and v7. Darknet's
            `new_coords=1` is "v5" with `activated`.
        score_mode: A score is objectness times the class's probability, or that probability alone, or objectness alone,
            with every box in class 0.
        clip: Whether boxes are clipped to the image, or without `image_wh` to the input. It is done after NMS.
        activated: Whether the network has already applied its sigmoids and its softmax.
        num_classes: How many of the channels that follow a box are class scores. Any after them, such as a mask's
            coefficients, are ignored. None means all.
        classes: The indices of the classes to keep. None keeps all. Where a box has only its best class, that is
            chosen first, among all classes.
        activation: As in `region`.
        letterbox: As in `unletterbox`.
        score_threshold, iou_threshold, max_output, class_agnostic, multi_label: As in `multiclass_nms`.

    Returns:
        Each image's detections, best first. `indices` runs through the heads in order, each in the row order of
        `region`.
    """
    if not isinstance(heads, (list, tuple)) or not heads:
        raise TypeError(f"heads: expected a list of at least one array, got {type(heads).__name__}")
    if scale_xy is None:
        scales = [2.0 if decode == "v5" else 1.0] * len(heads)
    elif checks.is_host_value(scale_xy):
        scales = [checks.real("scale_xy", scale) for scale in _for_each_head("scale_xy", scale_xy, heads)]
    else:
        scales = [checks.real("scale_xy", scale_xy)] * len(heads)
    place = place_of(heads[0], "heads[0]")
    anchors = _for_each_head("anchors", anchors, heads)
    heads, dtype = checks.tensors(place, "heads", heads, checks.FLOATS)
    tables, counts, anchor_dtype = _anchor_scalars(place, anchors) or _anchor_arrays(place, anchors, dtype)
    arguments: list[Any] = []
    for i, head in enumerate(heads):
        arguments.append(head)
        arguments += tables[i]
        arguments.append(scales[i])
    sizes, placement_options = placement(place, input_wh, image_wh, letterbox, clip)
    arguments += sizes + selection(iou_threshold, score_threshold, None, max_output)
    options = {
        "anchor_counts": counts,
        "dtype": dtype,
        "anchor_dtype": anchor_dtype,
        "activation": activation,
        "activated": checks.flag("activated", activated),
        "decode": decode,
        "score_mode": score_mode,
        "class_agnostic": checks.flag("class_agnostic", class_agnostic),
        "multi_label": checks.flag("multi_label", multi_label),
        **placement_options,
    }
    if classes is not None or num_classes is not None:
        _add_class_filter(place, arguments, options, classes, num_classes)
    return Detections(*runner(place, "yolo_detect", options).run(arguments))


@operator
def yolox_detect(
    output: Array,
    input_wh: Size,
    *,
    strides: Sequence[int] | None = (8, 16, 32),
    image_wh: Constant | None = None,
    score_threshold: float | None = 0.25,
    iou_threshold: float = 0.45,
    max_output: int = 300,
    clip: bool = True,
    letterbox: Letterbox | None = None,
    class_agnostic: bool = False,
    num_classes: int | None = None,
    multi_label: bool = False,
    classes: Constant | None = None,
) -> Detections:
    """Detections from the output of YOLOX, or from that of an exported YOLOv5 or v7.

    Args:
        output: Floats [B, N, 5+C]. A row holds a box, objectness and class probabilities.
        strides: The stride of each grid that the rows run over, in row-major order. With None the network has decoded
            the boxes to cx, cy, w, h in input pixels, as exported YOLOv5 and v7 models do.
        letterbox: As in `unletterbox`. With `image_wh` it has to be given, because these models differ: "top_left" for
            YOLOX, and "ultralytics" for YOLOv5 and v7.
        input_wh, image_wh, score_threshold, iou_threshold, max_output, clip, class_agnostic: As in `yolo_detect`.
        num_classes, multi_label, classes: As in `yolo_detect`.

    Returns:
        Each image's detections, best first. A score is objectness times the class's probability.
    """
    place = place_of(output, "output")
    output, dtype = checks.tensor(place, "output", output, checks.FLOATS)
    strides = tuple(checks.integer("strides", stride, 1) for stride in (() if strides is None else strides))
    if letterbox is None and image_wh is not None:
        raise TypeError("letterbox: with image_wh, expected 'top_left' (YOLOX), 'ultralytics' (YOLOv5, v7) or another")
    sizes, options = placement(place, input_wh, image_wh, "top_left" if letterbox is None else letterbox, clip)
    arguments = [output, *sizes, *selection(iou_threshold, score_threshold, None, max_output)]
    options |= {"dtype": dtype, "strides": strides, "class_agnostic": checks.flag("class_agnostic", class_agnostic)}
    options["multi_label"] = checks.flag("multi_label", multi_label)
    if classes is not None or num_classes is not None:
        _add_class_filter(place, arguments, options, classes, num_classes)
    return Detections(*runner(place, "yolox_detect", options).run(arguments))


@operator
def yolov8_detect(
    output: Array,
    input_wh: Size,
    *,
    image_wh: Constant | None = None,
    score_threshold: float | None = 0.25,
    iou_threshold: float = 0.45,
    max_output: int = 300,
    clip: bool = True,
    letterbox: Letterbox = "ultralytics",
    class_agnostic: bool = False,
    num_classes: int | None = None,
    multi_label: bool = False,
    classes: Constant | None = None,
) -> Detections:
    """Detections from the output of YOLOv8 or YOLO11.

    Args:
        output: Floats [B, 4+C, N]: cx, cy, w, h in input pixels, and then the class scores.
        input_wh, image_wh, score_threshold, iou_threshold, max_output, clip, letterbox, class_agnostic: As in
            `yolo_detect`.
        num_classes, multi_label, classes: As in `yolo_detect`.

    Returns:
        Each image's detections, best first.
    """
    place = place_of(output, "output")
    output, dtype = checks.tensor(place, "output", output, checks.FLOATS)
    sizes, options = placement(place, input_wh, image_wh, letterbox, clip)
    arguments = [output, *sizes, *selection(iou_threshold, score_threshold, None, max_output)]
    options["dtype"] = dtype
    options["class_agnostic"] = checks.flag("class_agnostic", class_agnostic)
    options["multi_label"] = checks.flag("multi_label", multi_label)
    if classes is not None or num_classes is not None:
        _add_class_filter(place, arguments, options, classes, num_classes)
    return Detections(*runner(place, "yolov8_detect", options).run(arguments))


def _for_each_head(name: str, values: Any, heads: Sequence[Array]) -> Any:
    if not hasattr(values, "__len__") or len(values) != len(heads):
        raise ValueError(f"{name}: expected an entry for each of the {len(heads)} heads, got {values!r}")
    return values


def _anchor_scalars(place: Place, anchors: Any) -> _Anchors | None:
    """The anchors as scalar arguments, if they are a small regular table on the host and the place prefers that."""
    is_on_host = type(anchors) is np.ndarray or (checks.is_host_value(anchors) and checks.is_host_value(anchors[0]))
    if not (place.prefers_scalars and is_on_host):
        return None
    try:
        table = np.asarray(anchors)
    except (ValueError, TypeError, OverflowError):
        return None
    return _anchor_rows(table.tobytes(), table.dtype, table.shape) if table.size <= _MAX_ANCHOR_SCALARS else None


@functools.lru_cache(maxsize=64)
def _anchor_rows(data: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> _Anchors | None:
    """A model's anchors are the same in every call, and looking them up by value is quicker than checking them."""
    if not (data and dtype.kind in "biuf" and shape[2:] == (2,)):
        return None
    rows = np.frombuffer(data, dtype).astype(float).reshape(shape[0], -1)
    return (rows.tolist(), (shape[1],) * shape[0], None) if np.abs(rows).max() < 1e38 else None


def _anchor_arrays(place: Place, anchors: Sequence[Any], dtype: str) -> _Anchors:
    tables = []
    counts = []
    first = None
    for i, given in enumerate(anchors):
        table, table_dtype = checks.constant(place, f"anchors[{i}]", given, checks.compute_type(dtype))
        if table_dtype != (first := first or table_dtype):
            raise TypeError(f"anchors[{i}]: expected {first}, like the first, got {table_dtype}")
        if len(shape := table.shape) != 2 or not (count := int(shape[0])):
            raise ValueError(f"anchors[{i}]: expected shape [A, 2] with at least one anchor, got {list(shape)}")
        tables.append([table])
        counts.append(count)
    return tables, tuple(counts), first


def _add_class_filter(
    place: Place, arguments: list[Any], options: dict[str, Any], classes: Any, num_classes: Any
) -> None:
    """Appends the class filter's arguments and options. Callers skip it if neither is given, to save time."""
    listed, dtype = class_list(place, classes)
    arguments += listed if num_classes is None else (*listed, checks.integer("num_classes", num_classes))
    options["class_dtype"] = dtype
    options["has_num_classes"] = num_classes is not None
