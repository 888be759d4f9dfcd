"""The benchmark's figures as a Markdown table, and as a chart."""

import math
from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any
from xml.sax.saxutils import escape

_FRAMES = "New size every call", "Baseline", "Its us", "Our us", "Speedup", "Its p99", "Our p99"
_ONE_SIZE = "Fixed size", "Fastest baseline", "Its us", "Our us", "Speedup"
_GPU_COLUMNS = "CUDA graph", "Kernels", "Lower bound", "Peak MB"
_GROWTH = "Workload", "Ten times", "Our us", "Speedup", "Peak MB", "Time grows", "Memory grows"

Row = dict[str, Any]


def table(results: dict[str, Any]) -> str:
    if "card" in results:
        machine = (
            f"{results['card']}, PyTorch {results['torch']}. An empty launch takes {results['launch_us']:.1f} us, "
            f"and a copy moves {results['bytes_per_us'] / 1e6:.2f} TB/s."
        )
        sized = gpu_tables(results["rows"])
    else:
        machine = f"{results['processor']}. {results['versions']}."
        sized = _markdown(_ONE_SIZE, list(map(_cells, results["rows"])))
    return "\n\n".join(filter(None, [machine, _markdown(_FRAMES, list(map(_cells, results["frames"]))), sized]))


def gpu_tables(rows: list[Row], without: Collection[str] = ()) -> str:
    """The table of fixed sizes, `without` some of its columns, and the table of growth."""
    alone, pairs = _split(rows)
    columns = _ONE_SIZE + _GPU_COLUMNS
    shown = [column not in without for column in columns]
    lines = [list(compress(_cells(row), shown)) for row in alone]
    parts = [_markdown(list(compress(columns, shown)), lines)]
    if pairs:
        growth = _markdown(_GROWTH, list(map(_growth, pairs)))
        parts += ["At sizes that nothing was tuned on, and at ten times each:", growth]
    return "\n\n".join(filter(None, parts))


def chart(results: dict[str, Any]) -> str:
    """SVG: a bar for each speedup, on a logarithmic scale that starts at the fastest baseline."""
    rows = [row for row in results["frames"] + _split(results["rows"])[0] if row.get("ratio")]
    decade = 150
    left = max(round(6.2 * len(row["name"]) - decade * min(math.log10(row["ratio"]), 0)) for row in rows) + 16
    step = 18
    height = 18 * len(rows) + 40
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for power in range(3):
        x = left + power * decade
        parts.append(f'<path d="M{x} 24V{height - 8}" stroke="#ccc"/><text x="{x - 6}" y="16">{10**power}x</text>')
    for number, row in enumerate(rows):
        y = 30 + number * step
        width = decade * math.log10(row["ratio"])
        parts += [
            f'<text x="8" y="{y + 10}">{escape(row["name"])}</text>',
            f'<path d="M{left} {y + 6}h{width:.0f}" stroke="{"#287" if width >= 0 else "#c43"}" stroke-width="12"/>',
            f'<text x="{left + max(width, 0) + 5:.0f}" y="{y + 10}">{_times(row["ratio"])}</text>',
        ]
    size = f'width="{left + 3 * decade - 50}" height="{height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="font:12px sans-serif">'
    return "\n".join([head, *parts, "</svg>\n"])


def _split(rows: list[Row]) -> tuple[list[Row], list[tuple[Row, Row]]]:
    """The rows that stand alone, and the pairs in which one is ten times the other."""
    measured = {row["name"]: row for row in rows if "error" not in row}
    pairs = [(measured[row["tenth"]], row) for row in rows if row.get("tenth") in measured]
    return [row for row in rows if not any(row in pair for pair in pairs)], pairs


def _markdown(columns: Sequence[str], rows: Sequence[list[str]]) -> str:
    lines = columns, ["---"] * 2 + ["---:"] * (len(columns) - 2), *rows
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if rows else ""


def _growth(pair: tuple[Row, Row]) -> list[str]:
    small, large = pair
    changed = [word for word in large["name"].split() if word not in small["name"].split()]
    both = zip(
        *((_number(r["us"]), _times(r["ratio"]) or "none", _number(r["peak_bytes"] / 1e6)) for r in pair), strict=True
    )
    growth = (_times(large[key] / small[key]) for key in ("us", "peak_bytes"))
    return [small["name"], " ".join(changed).rstrip(","), *map(" / ".join, both), *growth]


def _cells(row: Row) -> list[str]:
    if "error" in row:
        return [row["name"], f"failed: {row['error'].splitlines()[0]}"]
    us = row["us"]
    baseline = row["fastest_baseline"]
    cells = [
        row["name"],
        baseline or "none",
        _number(baseline and row["baselines"][baseline]["us"]),
        _number(us),
        _times(row["ratio"]),
    ]
    if "p99_us" in row:
        return [*cells, _number(baseline and row["baselines"][baseline]["p99_us"]), _number(row["p99_us"])]
    if "lower_bound_us" not in row:
        return cells
    busy = sum(kernel["us"] for kernel in row["kernels"].values())
    return [*cells, *map(_number, (row["graph_us"], busy, row["lower_bound_us"], row["peak_bytes"] / 1e6))]


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x" if ratio < 3 else f"{_number(ratio)}x"
