"""The flags of `tvm-vision detect` that go with `--model`."""

import argparse
from pathlib import Path


def declare(parser: argparse.ArgumentParser) -> None:
    model = parser.add_argument_group("with --model")
    model.add_argument("--iou", type=float, help="a box suppresses those that it overlaps by more (default: 0.45)")
    model.add_argument("--names", type=Path, metavar="FILE", help="the classes: one on each line, or YAML or JSON")
    model.add_argument("--classes", metavar="A,B", help="keep only these, by number or name")
    model.add_argument("--family", help="yolox, yolox-decoded, yolov5, yolov6, yolov8 or nms-free, if it is asked for")
    model.add_argument("--task", help="detect, segment, pose or obb, if it is asked for")
    model.add_argument("--keypoints", type=int, nargs=2, metavar=("K", "D"), help="a pose has K points of D values")
