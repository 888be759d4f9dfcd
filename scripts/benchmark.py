"""Measures each operator's latency against other libraries in one process, and checks every result."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch
from benchmarks import FRAMES, WORKLOADS
from benchmarks.harness import load_cases, measure
from benchmarks.report import table

FORMAT = 3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the workloads whose name has one of these in it")
    parser.add_argument(
        "--peers", type=Path, action="append", default=[], metavar="FOLDER", help="a package of more baselines"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    parser.add_argument("--cpu", action="store_true", help="time the CPU schedules instead")
    args = parser.parse_args()
    results = {"format": FORMAT, **(_on_cpu if args.cpu else _on_gpu)(args)}
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    print(table(results))
    return int(any("error" in row for row in results["frames"] + results["rows"]))


def _on_gpu(args: argparse.Namespace) -> dict[str, Any]:
    names = _chosen([row.name for row in (*FRAMES, *WORKLOADS)], args.words)
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no CUDA device: try --cpu")
    frames = [f for f in FRAMES if f.name in names]
    workloads = [w for w in WORKLOADS if w.name in names]
    return measure(frames, workloads, load_cases(*args.peers))


def _on_cpu(args: argparse.Namespace) -> dict[str, Any]:
    from benchmarks import cpu

    return cpu.measure(_chosen([*(row.name for row in cpu.FRAMES), *cpu.WORKLOADS], args.words))


def _chosen(names: list[str], words: list[str]) -> list[str]:
    if chosen := [name for name in names if not words or any(word in name for word in words)]:
        return chosen
    sys.exit(f"no workload matches; they are: {'; '.join(names)}")


if __name__ == "__main__":
    sys.exit(main())
