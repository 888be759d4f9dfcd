"""Compile operators ahead of time, with or without the target's hardware."""

import argparse
import contextlib
from collections.abc import Generator
from pathlib import Path

from .messages import printable


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "operators",
        nargs="*",
        metavar="OPERATOR",
        help="'all', or [NAME=]OPERATOR[:OPTION=VALUE,...], such as nms or half_sort=sort:dtype=float16",
    )
    parser.add_argument(
        "--calls",
        type=Path,
        metavar="FILE",
        help="also compile the calls that a program made while TVM_VISION_RECORD named this file",
    )
    parser.add_argument(
        "--onnx",
        type=Path,
        metavar="MODEL",
        help="instead of operators: write this model rewritten to use our kernels, and a library for onnxruntime",
    )
    parser.add_argument(
        "--replace-roi-align",
        action="store_true",
        help="with --onnx on CUDA, replace RoiAlign too, which is faster and differs by rounding",
    )
    parser.add_argument(
        "--target",
        required=True,
        action="append",
        help="cuda for every supported GPU, cuda:sm_90 or another architecture, cpu, or cpu:native; may be repeated",
    )
    parser.add_argument(
        "--host",
        choices=("x86_64", "aarch64"),
        help="the CPU architecture that will load the folder, such as aarch64 for a Jetson; by default this machine's",
    )
    parser.add_argument(
        "--cuda",
        type=int,
        choices=(12, 13),
        help="the latest version of CUDA that the driver runs; by default that of the latest NVRTC installed",
    )
    parser.add_argument(
        "--size",
        type=size,
        help="the inputs to take tuned settings for: small, medium, large or a number of elements; "
        "by default the size that you tuned last, or else medium",
    )
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="DIR", help="adds to this folder")


def size(text: str) -> int | str:
    if not (text.isdecimal() or text in ("small", "medium", "large")):
        raise argparse.ArgumentTypeError(f"expected small, medium, large or a number of elements, got {text!r}")
    return int(text) if text.isdecimal() else text


def run(args: argparse.Namespace) -> int:
    if args.replace_roi_align and not args.onnx:
        raise ValueError("--replace-roi-align needs --onnx")
    return _compile_onnx(args) if args.onnx else _compile_operators(args)


def _compile_onnx(args: argparse.Namespace) -> int:
    from tvm_vision.compiler.targets import parse_targets

    if args.operators or args.calls:
        raise ValueError("--onnx compiles what its model needs: give it no operators and no --calls")
    try:
        from tvm_vision.onnx.serving import LIBRARY_NAME, MODEL_NAME, compile_model
    except ModuleNotFoundError as error:
        raise RuntimeError(f"{error}: --onnx needs tvm-vision[onnx]") from None
    targets = parse_targets(args.target, args.host, args.cuda)
    if not _report(compile_model(args.onnx, targets, args.output, args.size, args.replace_roi_align)):
        print("The model has no node that our kernels would run on these targets.")
    print(printable(f"wrote {args.output / MODEL_NAME} and {args.output / LIBRARY_NAME}"))
    return 0


def _compile_operators(args: argparse.Namespace) -> int:
    from tvm_vision.compiler import c_library, recording
    from tvm_vision.compiler.export import export
    from tvm_vision.compiler.targets import parse_targets
    from tvm_vision.compiler.variant_words import parse_variants, recorded_variants
    from tvm_vision.runtime.elf import glibc_of
    from tvm_vision.runtime.manifest import Manifest

    targets = parse_targets(args.target, args.host, args.cuda)
    recorded, sizes = recorded_variants(recording.read(args.calls) if args.calls else [], targets)
    if not (variants := recorded | parse_variants(args.operators)):
        raise ValueError("nothing to compile: name operators, or give --calls a file that holds some")
    _report(export(variants, targets, args.output, args.size, sizes))
    print(printable(f"wrote {args.output / 'manifest.json'} and {args.output / 'tvm_vision.h'}"))
    manifest = Manifest.read(args.output)
    names = [c_library.FILE_NAME, *(entry.library for builds in manifest.builds.values() for entry in builds)]
    major, minor = max(glibc_of(path.read_bytes()) for name in names if (path := args.output / name).is_file())
    print(f"It needs Linux on {manifest.host}, with glibc {major}.{minor} or later.")
    return 0


def _report(compiled: Generator[tuple[str, str], None, None]) -> int:
    """Prints each name and target when it is compiled, and returns their number."""
    count = 0
    with contextlib.closing(compiled):
        for name, target in compiled:
            print(f"compiled {name} for {target}", flush=True)
            count += 1
    return count
