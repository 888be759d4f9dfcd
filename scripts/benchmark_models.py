"""Times torchvision's detectors: stock, their layers alone, and through `accelerate`. Times are in milliseconds."""

import argparse
import gc
import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torchvision.ops import box_iou

from tvm_vision.pytorch import accelerate

Call = Callable[[], Any]

HEADINGS = {
    "detections": "Detections",
    "agree": "The same",
    "stock": "Stock",
    "layers": "Layers alone",
    "ours": "Ours",
    "layers_graph": "Layers in a graph",
    "ours_graph": "Ours, cuda_graph",
    "stock_mb": "Stock peak MB",
    "ours_mb": "Ours",
    "ours_graph_mb": "Ours, cuda_graph",
}
_LEAST_AGREEMENT = 0.9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, metavar="FOLDER", help="a package whose `models` builds the detectors")
    parser.add_argument("names", nargs="*", help="time only these models")
    parser.add_argument("--cpu", action="store_true", help="time them on the CPU instead")
    parser.add_argument("--calls", type=int, default=20, help="how many calls each median is of")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    args = parser.parse_args()
    if not (args.cpu or torch.cuda.is_available()):
        sys.exit("PyTorch sees no CUDA device: try --cpu")
    sys.path.insert(0, str(args.peers.resolve().parent))
    models = importlib.import_module(f"{args.peers.resolve().name}.models")
    if unknown := set(args.names) - set(models.FAMILIES):
        sys.exit(f"unknown model {min(unknown)!r}; they are: {', '.join(models.FAMILIES)}")
    torch.backends.cudnn.benchmark = True
    device, rows = "cpu" if args.cpu else "cuda", {}
    for name in args.names or models.FAMILIES:
        print(f"measuring {name}", file=sys.stderr, flush=True)
        rows[name] = measure(models, models.build(name, device=device), models.random_image().to(device), args.calls)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")
    print(table(rows))
    return int(any(row["agree"] < _LEAST_AGREEMENT * row["detections"] for row in rows.values()))


@torch.inference_mode()
def measure(models: Any, model: torch.nn.Module, image: torch.Tensor, calls: int) -> dict[str, float]:
    """`agree` counts the stock detections that ours has too, in the worse of its modes."""
    (expected,), wait = model([image]), torch.cuda.synchronize if image.is_cuda else lambda: None
    fast, layers = accelerate(model), models.layers_only(model, image)
    row: dict[str, float] = {"detections": len(expected["boxes"]), "agree": agreement(fast([image])[0], expected)}
    eager = {"stock": lambda: model([image]), "layers": layers, "ours": lambda: fast([image])}
    row |= _milliseconds(eager, wait, calls)
    if not image.is_cuda:
        return row
    graphed = accelerate(model, cuda_graph=True)
    row |= {f"{name}_mb": _megabytes(eager[name]) for name in ("stock", "ours")}
    row["ours_graph_mb"] = _megabytes(lambda: graphed([image]), is_capturing=True)
    row["agree"] = min(row["agree"], agreement(graphed([image])[0], expected))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        layers()
    return row | _milliseconds({"layers_graph": graph.replay, "ours_graph": lambda: graphed([image])}, wait, calls)


def agreement(found: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> int:
    """How many of the expected detections were found, with the same label and nearly the same score, box and mask."""
    if not (len(found["boxes"]) and len(expected["boxes"])):
        return 0
    is_near = (expected["boxes"][:, None] - found["boxes"]).abs().amax(2) < 0.01
    is_same = is_near | (box_iou(expected["boxes"], found["boxes"]) > 0.98)
    is_same &= expected["labels"][:, None] == found["labels"]
    is_same &= (expected["scores"][:, None] - found["scores"]).abs() < 0.01
    pairs = [(i, int(row.int().argmax())) for i, row in enumerate(is_same.cpu()) if row.any()]
    if "masks" not in expected:
        return len(pairs)
    masks = ((expected["masks"][i], found["masks"][j]) for i, j in pairs)
    return sum(bool((theirs - ours).abs().sum() <= 0.1 * theirs.sum()) for theirs, ours in masks)


def table(rows: dict[str, dict[str, float]]) -> str:
    columns = [key for key in HEADINGS if any(key in row for row in rows.values())]
    lines = [["Model", *map(HEADINGS.__getitem__, columns)], ["---", *["---:"] * len(columns)]]
    lines += [
        [name, *(f"{round(row[key], 2 if row[key] < 100 else 0):,g}" for key in columns)] for name, row in rows.items()
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _milliseconds(calls: dict[str, Call], wait: Call, repeats: int) -> dict[str, float]:
    """The median of each call and the wait after it. They take turns, so that a drift in speed touches all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            wait()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(spent[1:]) * 1e3 for name, spent in times.items()}


def _megabytes(call: Call, is_capturing: bool = False) -> int:
    """The most memory that a call holds, besides the weights. A graph holds all of its pool, so that is counted."""
    measured = "reserved" if is_capturing else "allocated"
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_stats()[f"{measured}_bytes.all.current"]
    if is_capturing:
        call()
        torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    call()
    return round((torch.cuda.memory_stats()[f"{measured}_bytes.all.peak"] - before) / 1e6)


if __name__ == "__main__":
    sys.exit(main())
