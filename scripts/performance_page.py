"""Puts the JSON that `benchmark.py` or `benchmark_models.py` wrote into the manual."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import benchmark_models
from benchmarks.report import chart, gpu_tables, table

DOCS = Path(__file__).parents[1] / "docs"
PAGE = DOCS / "performance.md"

_FIRST = (
    "argsort f32 80x10647",
    "sort f32 1x1048576",
    "topk 1000 of 8x200000",
    "nms 100000",
    "multiclass_nms 32x8400x80, score 0.25, IoU 0.7",
    "box_iou 5000x5000",
    "rotated nms 2000",
    "soft-nms 1000, gaussian",
    "proposal 38x63x9, batch 1",
    "fpn proposals, batch 1",
    "box head 1000x91, batch 1",
    "multiscale roi_align 1000 at 7x7, float32, batch 1",
    "paste 100 masks into 800x1216",
    "letterbox 1080p to 640x640, batch 1",
    "yolov3 score 0.25, batch 8",
    "yolov8_detect, output to 1080p",
    "yolov8_segment, output to 1080p",
    "hog 1080p gray, 44 levels, grouped",
    "integral 1x1080x1920",
    "cascade frontalface_default 1080p, scale 1.1",
)
"""The rows that most users decide by. They and every loss go on the main page, and the others on a second."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    results = json.loads(parser.parse_args().json.read_bytes())
    if "card" in results:
        _put_gpu(results)
    elif "processor" in results:
        _put(PAGE, "cpu", table(results))
    else:
        is_gpu = any("ours_graph" in row for row in results.values())
        _put(PAGE, "gpu models" if is_gpu else "cpu models", benchmark_models.table(results))


def _put_gpu(results: dict[str, Any]) -> None:
    first = [row for row in results["rows"] if row["name"] in _FIRST or (row.get("ratio") or 1) < 1]
    _put(PAGE, "gpu", table(results | {"rows": first}))
    others = [row for row in results["rows"] if row not in first]
    _put(DOCS / "workloads.md", "gpu", gpu_tables(others, without=("Its us", "CUDA graph")))
    (DOCS / "performance.svg").write_text(chart(results | {"rows": first}))


def _put(page: Path, mark: str, text: str) -> None:
    section = re.compile(f"(?<=<!-- {mark} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    page.write_text(section.sub(lambda _: text + "\n", page.read_text(), count=1))


if __name__ == "__main__":
    main()
