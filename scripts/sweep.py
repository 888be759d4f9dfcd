"""Times operators over sizes or kinds of data against PyTorch or torchvision, and names where they are slower."""

import argparse
import statistics
import sys
from collections.abc import Iterable

import torch
from benchmarks.data_sweeps import DATA_SWEEPS
from benchmarks.sweeps import SWEEPS, Point
from benchmarks.timing import Call, wall_time
from benchmarks.workload import require

_SECONDS = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", help=f"sweep only these, of: {', '.join(SWEEPS | DATA_SWEEPS)}")
    parser.add_argument("--cpu", action="store_true", help="time the CPU schedules instead")
    parser.add_argument("--data", action="store_true", help="vary the data: crowds, ties, periods, real outputs")
    args = parser.parse_args()
    sweeps = DATA_SWEEPS if args.data else SWEEPS
    if unknown := set(args.operators) - set(sweeps):
        parser.error(f"this sweep has no {min(unknown)!r}: expected one of {', '.join(sweeps)}")
    if not (args.cpu or torch.cuda.is_available()):
        sys.exit("PyTorch sees no CUDA device: try --cpu")
    device, synchronize = ("cpu", lambda: None) if args.cpu else ("cuda", torch.cuda.synchronize)
    print("| Operator | Points | Minimum | Median | Where it is slower |\n| --- | ---: | ---: | ---: | --- |")
    for name in args.operators or sweeps:
        print(row(name, sweeps[name](lambda array: torch.tensor(array, device=device)), synchronize), flush=True)


def row(operator: str, points: Iterable[Point], synchronize: Call) -> str:
    ratios = {}
    for point in points:
        require(point.agree(point.ours(), point.baseline()), f"{operator} {point.name}: the results differ")
        ours, baseline = (wall_time(call, synchronize, _SECONDS) for call in (point.ours, point.baseline))
        print(f"{operator} {point.name}: {ours:.0f} us against {baseline:.0f}", file=sys.stderr)
        ratios[point.name] = baseline / ours
    losses = "; ".join(f"{name} ({ratio:.2f}x)" for name, ratio in ratios.items() if ratio < 1)
    least = min(ratios.values())
    median = statistics.median(ratios.values())
    return f"| `{operator}` | {len(ratios)} | {least:.2f}x | {median:.1f}x | {losses} |"


if __name__ == "__main__":
    main()
