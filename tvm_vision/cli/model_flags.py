"""The flags of `tvm-vision detect` that go with `--model`. Each is None unless it is given."""

import argparse
from fractions import Fraction
from pathlib import Path
from typing import Any, get_args

from tvm_vision.options import Letterbox

PREPROCESSING = "letterbox", "pad", "channel_order", "scale", "mean", "std", "antialias"
NMS = "iou", "multi_label", "class_agnostic"
ALL = *PREPROCESSING, *NMS, "max_output", "names", "classes", "family", "task", "keypoints", "input_size"


def declare(parser: argparse.ArgumentParser) -> None:
    switch: dict[str, Any] = {"action": "store_true", "default": None}
    add = parser.add_argument_group("with --model").add_argument
    add("--iou", type=float, help="a box suppresses those that it overlaps by more (default: 0.45)")
    add("--class-agnostic", **switch, help="a box suppresses those of other classes too")
    add("--multi-label", **switch, help="a box may have other classes than its best")
    add("--max-output", type=int, metavar="N", help="keep only each image's best N detections (default: all)")
    add("--names", type=Path, metavar="FILE", help="the classes: one on each line, or YAML or JSON")
    add("--classes", metavar="A,B", help="keep only these, by number or name")
    add("--input-size", type=int, nargs=2, metavar=("W", "H"), help="the network's, if the model leaves it open")
    families = "yolov8, nms-free, yolov5, yolov6, yolox, yolox-decoded, detr, rt-detr or boxes-scores"
    add("--family", help=f"{families}, if it is asked for")
    add("--task", help="detect, segment, pose or obb, if it is asked for")
    add("--keypoints", type=int, nargs=2, metavar=("K", "D"), help="a pose has K points of D values")

    description = (
        "The network gets (pixel * scale - mean) / std. Each flag replaces that setting of the model's family."
    )
    add = parser.add_argument_group("preprocessing, with --model", description).add_argument
    add("--letterbox", choices=get_args(Letterbox), help="how an image is fitted into the input")
    add("--pad", type=number, help="the gray level around it")
    add("--channel-order", choices=("rgb", "bgr"), help="the order that the network expects")
    add("--scale", type=number, help="such as 1 or 1/255")
    add("--mean", type=numbers, metavar="M[,M,M]", help="one number, or one for each channel")
    add("--std", type=numbers, metavar="S[,S,S]", help="likewise")
    add("--antialias", action=argparse.BooleanOptionalAction, help="resize as PyTorch does, not as OpenCV does")


def given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def number(text: str) -> float:
    try:
        return float(Fraction(text))
    except (ZeroDivisionError, OverflowError):
        raise ValueError(text) from None


def numbers(text: str) -> list[float]:
    return [number(word) for word in text.split(",")]
