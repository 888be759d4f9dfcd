"""Find faces, people or other objects in images and videos."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from . import model_flags
from .messages import complaint


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGE", help="images, videos or folders")
    kinds = parser.add_mutually_exclusive_group(required=True)
    kinds.add_argument("--faces", action="store_true", help="with OpenCV's frontal face cascade")
    kinds.add_argument("--people", action="store_true", help="with HOG, and OpenCV's SVM or that of --svm")
    kinds.add_argument("--cascade", type=Path, metavar="XML", help="with this Haar or LBP cascade")
    kinds.add_argument("--model", type=Path, metavar="ONNX", help="with this model, such as a YOLO or a DETR")
    parser.add_argument("--svm", type=Path, metavar="FILE", help="a HOG detector saved by OpenCV, or 3,781 numbers")
    parser.add_argument(
        "--threshold",
        type=float,
        help="a cascade's neighbors (default: 3), the SVM's score (0) or the model's score (0.25) to exceed",
    )
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each image or frame")
    parser.add_argument("--coco", type=Path, metavar="JSON", help="also write all detections here, as COCO results")
    parser.add_argument("--annotations", type=Path, metavar="JSON", help="COCO annotations, whose ids --coco takes")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="write copies here, with detections drawn")
    parser.add_argument("--target", help="cuda or cpu; the default is CUDA if there is a GPU")
    model_flags.declare(parser)


def run(args: argparse.Namespace) -> int:
    from .coco import CocoResults
    from .detectors import choose_detector
    from .folders import find_images
    from .gallery import Gallery
    from .records import HEADING
    from .search import Search

    if not (paths := find_images(args.images)):
        raise ValueError(f"no images in {', '.join(map(str, args.images))}")
    detector = choose_detector(args)
    gallery = Gallery(args.output, paths) if args.output else None
    coco = CocoResults(args.coco, paths, args.annotations, detector.names) if args.coco else None
    if not args.json:
        print(f"Detecting on {detector.device}. Operators are compiled the first time.", file=sys.stderr)
        print(HEADING)
    failures = _search_all(Search(detector, args.json, gallery, coco), paths)
    if coco:
        (coco.save_after_failure if failures else coco.save)()
    return int(failures > 0)


def _search_all(search: Callable[[Path], None], paths: list[Path]) -> int:
    """Names each input that fails, and returns how many did."""
    from tqdm import tqdm

    from .search import OutputError

    failures = 0
    for path in tqdm(paths, unit="file", leave=False, disable=None):
        try:
            search(path)
        except OutputError:
            raise
        except Exception as error:  # Such as an image too large for the device. The next may be fine.
            failures += 1
            tqdm.write(complaint(path, error), sys.stderr)
    return failures
