"""Times each operator's public call on the GPU beside its peers, in one process, and checks every result."""

import argparse
import json
import sys
from pathlib import Path

import torch
from benchmarks import WORKLOADS
from benchmarks.harness import load_cases, measure
from benchmarks.report import table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the workloads whose name has one of these in it")
    parser.add_argument("--peers", type=Path, metavar="FOLDER", help="a package of further peers, and their inputs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    args = parser.parse_args()
    workloads = [w for w in WORKLOADS if not args.words or any(word in w.name for word in args.words)]
    if not workloads:
        parser.error(f"no workload matches; they are: {'; '.join(w.name for w in WORKLOADS)}")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device")
    results = measure(workloads, load_cases(args.peers) if args.peers else {})
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    print(table(results))
    return int(any("error" in row for row in results["rows"]))


if __name__ == "__main__":
    sys.exit(main())
