"""The values that structural options may take. An option means the same in every operator that has it."""

from typing import Literal, get_args

Access = Literal["compact", "strided", "constant"]
"""How a module takes a tensor: compact, through any strides, or as finite numbers that may also come from the host."""

FLOATS: tuple[str, ...] = ("float32", "float16", "bfloat16", "float64")
INTEGERS = ("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8")
NUMBERS = FLOATS + INTEGERS
ORDERED = (*NUMBERS, "bool")
ROTATED = "cxcywhr"
MAX_ASSIGNED = 32
"""The most anchors that a target can pick in task-aligned assignment: a warp holds one in each lane."""

Activation = Literal["sigmoid", "softmax"]
BoxFormat = Literal["xyxy", "xywh", "cxcywh", "cxcywhr"]
Coding = Literal["deltas", "distances"]
Decode = Literal["darknet", "v5"]
DetrExport = Literal["probabilities", "ranked", "separate"]
InputChannels = Literal[1, 3]
Layout = Literal["NCHW", "NHWC"]
Letterbox = Literal["darknet", "top_left", "ultralytics", "stretch"]
Offset = Literal[0, 1]
Order = Literal["columns", "rows"]
ScoreMode = Literal["product", "class", "objectness"]
SoftMethod = Literal["gaussian", "linear"]

CHOICES: dict[str, tuple[object, ...]] = {
    "activation": get_args(Activation),
    "box_format": get_args(BoxFormat),
    "coding": get_args(Coding),
    "decode": get_args(Decode),
    "export": get_args(DetrExport),
    "image_channels": (1, 3, 4),
    "index_dtype": ("int64", "int32"),
    "input_channels": get_args(InputChannels),
    "layout": get_args(Layout),
    "letterbox": get_args(Letterbox),
    "method": get_args(SoftMethod),
    "offset": get_args(Offset),
    "order": get_args(Order),
    "rank": (1, 2, 3),
    "result": ("indices", "rows", "ranked"),
    "score_mode": get_args(ScoreMode),
}


def compute_type(*dtypes: str) -> str:
    """The type that floats of these types are computed in."""
    return "float64" if "float64" in dtypes else "float32"


def box_columns(box_format: str) -> int:
    return 5 if box_format == ROTATED else 4
