"""Times torchvision's detectors: stock, their layers alone, and through `accelerate`. Times are in milliseconds."""

import argparse
import gc
import json
import sys
from pathlib import Path

import model_builders
import torch
from benchmarks.timing import Call, interleaved_medians
from torchvision.ops import box_iou

from tvm_vision.pytorch import accelerate

HEADINGS = {
    "detections": "Detections",
    "agree": "Matching",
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
    parser.add_argument("names", nargs="*", help="time only these models")
    parser.add_argument("--cpu", action="store_true", help="time them on the CPU instead")
    parser.add_argument("--calls", type=int, default=20, help="the number of calls behind each median")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    args = parser.parse_args()
    if not (args.cpu or torch.cuda.is_available()):
        sys.exit("PyTorch sees no CUDA device: try --cpu")
    if unknown := set(args.names) - set(model_builders.FAMILIES):
        sys.exit(f"unknown model {min(unknown)!r}; they are: {', '.join(model_builders.FAMILIES)}")
    torch.backends.cudnn.benchmark = True
    device = "cpu" if args.cpu else "cuda"
    image = model_builders.random_image().to(device)
    rows = {}
    for name in args.names or model_builders.FAMILIES:
        print(f"measuring {name}", file=sys.stderr, flush=True)
        rows[name] = measure(model_builders.build(name, device), image, args.calls)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")
    print(table(rows))
    return int(any(row["agree"] < _LEAST_AGREEMENT * row["detections"] for row in rows.values()))


@torch.inference_mode()
def measure(model: torch.nn.Module, image: torch.Tensor, calls: int) -> dict[str, float]:
    """`agree` counts the stock detections that ours has too, in the worse of its modes."""
    synchronize = torch.cuda.synchronize if image.is_cuda else torch.cpu.synchronize
    (expected,) = model([image])
    fast = accelerate(model)
    layers = model_builders.layers_only(model, image)
    row: dict[str, float] = {"detections": len(expected["boxes"]), "agree": agreement(fast([image])[0], expected)}
    eager = {"stock": lambda: model([image]), "layers": layers, "ours": lambda: fast([image])}
    row |= _milliseconds(eager, synchronize, calls)
    if not image.is_cuda:
        return row
    graphed = accelerate(model, cuda_graph=True)
    row |= {f"{name}_mb": _megabytes(eager[name]) for name in ("stock", "ours")}
    row["ours_graph_mb"] = _megabytes(lambda: graphed([image]), is_capturing=True)
    row["agree"] = min(row["agree"], agreement(graphed([image])[0], expected))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        layers()
    in_graphs = {"layers_graph": graph.replay, "ours_graph": lambda: graphed([image])}
    return row | _milliseconds(in_graphs, synchronize, calls)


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


def _milliseconds(calls: dict[str, Call], synchronize: Call, repeats: int) -> dict[str, float]:
    return {name: latency / 1e3 for name, latency in interleaved_medians(calls, synchronize, repeats).items()}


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
