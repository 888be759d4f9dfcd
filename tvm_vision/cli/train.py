"""Train a Haar cascade from images of an object and images without it."""

import argparse
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from .messages import complaint, printable

if TYPE_CHECKING:
    import numpy as np

_SIDE = 24
_OPTIONS = {
    "stages": (int, "at most this many (default: 20)"),
    "hit_rate": (float, "the fraction of positives that each stage passes (default: 0.995)"),
    "false_alarm_rate": (float, "the fraction of negatives that each stage may pass (default: 0.5)"),
    "max_stumps": (int, "in one stage (default: 200)"),
    "negatives_per_stage": (int, "(default: twice the positives, and at least 1000)"),
    "max_features": (int, "choose among a random sample of the features, which is quicker"),
    "seed": (int, "(default: 0)"),
}


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("positives", type=Path, metavar="POSITIVES", help="a folder of images cropped to the object")
    parser.add_argument("negatives", type=Path, metavar="NEGATIVES", help="a folder of images without the object")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="XML", help="the cascade file to write")
    parser.add_argument(
        "--window", type=_size, metavar="WxH", help=f"(default: the positives' shape, at about {_SIDE}x{_SIDE} pixels)"
    )
    for name, (kind, description) in _OPTIONS.items():
        metavar = "N" if kind is int else "RATE"
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=description)
    parser.add_argument("--memory", type=int, default=4096, metavar="MIB", help="for sorted features (default: 4096)")
    parser.add_argument("--checkpoint", type=Path, metavar="FILE", help="to resume from (default: XML.checkpoint.json)")
    parser.add_argument("--target", help="cuda or cpu; the default is CUDA if there is a GPU")


def run(args: argparse.Namespace) -> int:
    import numpy as np
    from PIL import Image

    from tvm_vision.detect.cascade import xml_file
    from tvm_vision.detect.cascade.model import MAX_SIDE, MIN_SIDE
    from tvm_vision.detect.cascade.training import train_cascade
    from tvm_vision.writing import check_writable

    from .devices import choose_place

    checkpoint = args.checkpoint or Path(f"{args.output}.checkpoint.json")
    if os.path.realpath(checkpoint) == os.path.realpath(args.output):
        raise ValueError(f"{args.output}: -o and --checkpoint need a file each")
    if os.path.isdir(args.output) or not os.path.isdir(args.output.parent):
        raise ValueError(f"{args.output}: expected the name of a file in a folder that exists")
    check_writable(args.output, xml_file.OUR_CASCADE)
    if args.window and not MIN_SIDE <= min(args.window) <= max(args.window) <= MAX_SIDE:
        raise ValueError(f"--window: expected sides from {MIN_SIDE} to {MAX_SIDE}, got {args.window}")
    crops, unread_crops = _read(args.positives)
    negatives, unread_negatives = _read(args.negatives)
    window = args.window or _default_window([crop.shape for crop in crops])
    patches = np.array([Image.fromarray(crop).resize(window, Image.Resampling.BILINEAR) for crop in crops])
    place, description = choose_place(args.target)
    print(f"Training a {window[0]}x{window[1]} cascade on {description}.", file=sys.stderr)
    cascade = train_cascade(
        place.from_numpy(patches),
        negatives,
        memory=args.memory << 20,
        checkpoint=checkpoint,
        **{name: getattr(args, name) for name in _OPTIONS if getattr(args, name) is not None},
    )
    xml_file.write(args.output, cascade.window, cascade.stages, xml_file.OUR_CASCADE)
    stumps = sum(len(stage.trees) for stage in cascade.stages)
    print(f"wrote {printable(args.output)}: {len(cascade.stages)} stages, {stumps} stumps")
    return int(unread_crops + unread_negatives > 0)


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)[xX](\d+)", text)):
        raise argparse.ArgumentTypeError(f"expected a width and a height such as 24x24, got {text!r}")
    return int(match[1]), int(match[2])


def _read(folder: Path) -> "tuple[list[np.ndarray], int]":
    """The gray images, and how many could not be read."""
    from tqdm import tqdm

    from .folders import find_images
    from .images import read_image

    paths = find_images([folder])
    images = []
    for path in tqdm(paths, f"Reading {printable(folder)}", leave=False, disable=None):
        try:
            images.append(read_image(path, "L"))
        except ValueError as error:
            tqdm.write(complaint(path, error), sys.stderr)
    if not images:
        raise ValueError(f"{folder}: no images in this folder{' could be read' if paths else ''}")
    return images, len(paths) - len(images)


def _default_window(shapes: list[tuple[int, ...]]) -> tuple[int, int]:
    """The median shape, shrunk to the default area if it is much larger."""
    height, width = (sorted(sides)[len(sides) // 2] for sides in zip(*shapes, strict=True))
    zoom = _SIDE / (width * height) ** 0.5 if width * height > 32 * 32 else 1
    return round(width * zoom), round(height * zoom)
