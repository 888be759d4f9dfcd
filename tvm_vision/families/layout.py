"""The families of models, and how the outputs of one model are laid out."""

from collections.abc import Iterable
from typing import NamedTuple

from tvm_vision.options import DetrExport

from .preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing

_YOLOX = Preprocessing("top_left", channel_order="bgr", scale=1)
_PREPROCESSING = {
    "yolox": _YOLOX,
    "yolox-decoded": _YOLOX,
    "yolov5": Preprocessing(),
    "yolov6": Preprocessing(),
    "yolov8": Preprocessing(),
    "nms-free": Preprocessing(),
    "detr": Preprocessing("stretch", mean=IMAGENET_MEAN, std=IMAGENET_STD, antialias=True),
    "rt-detr": Preprocessing("stretch", antialias=True),
    "boxes-scores": Preprocessing(),
}
_ULTRALYTICS_RT_DETR = Preprocessing("stretch")
_SSD = Preprocessing("stretch", scale=1, mean=127, std=128)

FAMILIES = tuple(_PREPROCESSING)
TASKS = "detect", "segment", "pose", "obb"
FAMILIES_WITH_TASKS = "yolov8", "nms-free"
"""The others find boxes only."""
COCO_KEYPOINTS = 17, 3

ASK_FAMILY = "--family (`family=` in Python)"
ASK_TASK = "--task (`task=` in Python)"


class Claims(NamedTuple):
    """What the user or the model's file says. None is unknown."""

    family: str | None = None
    task: str | None = None
    classes: int | None = None
    keypoint_shape: tuple[int, int] | None = None
    is_final: bool = False
    """Whether the model runs NMS itself, or needs none."""
    has_background: bool | None = None


class Layout(NamedTuple):
    family: str
    task: str = "detect"
    classes: int | None = None
    """How many there are, unless the output holds labels. Decoding needs it only for `Decoder.boxes` with masks."""
    keypoint_shape: tuple[int, int] = COCO_KEYPOINTS
    strides: tuple[int, ...] | None = None
    """Those of a YOLOX that leaves its boxes to be decoded."""
    is_transposed: bool = False
    """Whether a YOLOv8 output has a row for each box, as the other families' have."""
    is_swapped: bool = False
    """Whether two outputs come as (boxes, logits) for a DETR, or as (scores, boxes) for "boxes-scores"."""
    export: DetrExport | None = None
    """The form of an RT-DETR that has done part of its post-processing."""
    are_fractions: bool = False
    """Whether the corners of "boxes-scores" are fractions of the input, as an SSD's are."""
    has_background: bool = False
    """Whether class 0 of "boxes-scores" is the background."""

    @property
    def preprocessing(self) -> Preprocessing:
        if self.export in ("probabilities", "ranked"):
            return _ULTRALYTICS_RT_DETR
        return _SSD if self.are_fractions else _PREPROCESSING[self.family]

    @property
    def needs_nms(self) -> bool:
        return self.family not in ("nms-free", "detr", "rt-detr")

    def ignored(self, nms_options: Iterable[str]) -> list[str]:
        """Those of some options of NMS that would have no effect. An RT-DETR is multi-label in any case."""
        implied = ["multi_label"] if self.family == "rt-detr" else []
        return [] if self.needs_nms else [name for name in nms_options if name not in implied]
