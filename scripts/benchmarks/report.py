"""The benchmark's figures as a Markdown table, and as a chart."""

import math
from typing import Any
from xml.sax.saxutils import escape

_GPU_COLUMNS = "Floor, us", "Over floor", "Kernels, us", "Python, us", "New shape, us", "Peak MB"


def table(results: dict[str, Any]) -> str:
    columns = ["Workload", "Fastest peer", "Its us", "Ours, us", "Ratio"]
    if "card" in results:
        columns += _GPU_COLUMNS
        machine = (
            f"{results['card']}, PyTorch {results['torch']}. The least launch takes {results['launch_us']:.1f} us, "
            f"and a copy moves {results['bytes_per_us'] / 1e6:.2f} TB/s."
        )
    else:
        machine = f"{results['processor']}. {results['versions']}."
    lines = columns, ["---"] * 2 + ["---:"] * (len(columns) - 2), *map(_cells, results["rows"])
    return "\n".join([machine, "", *(f"| {' | '.join(cells)} |" for cells in lines)])


def chart(results: dict[str, Any]) -> str:
    """SVG: a bar for each ratio, on a logarithmic scale that starts at the fastest peer."""
    rows = [row for row in results["rows"] if row.get("ratio")]
    left, decade, step, height = 330, 190, 18, 18 * len(rows) + 40
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for power in range(3):
        x = left + power * decade
        parts.append(f'<path d="M{x} 24V{height - 8}" stroke="#ccc"/><text x="{x - 6}" y="16">{10**power}x</text>')
    for number, row in enumerate(rows):
        y, width = 30 + number * step, decade * math.log10(row["ratio"])
        parts += [
            f'<text x="8" y="{y + 10}">{escape(row["name"])}</text>',
            f'<path d="M{left} {y + 6}h{width:.0f}" stroke="{"#287" if width >= 0 else "#c43"}" stroke-width="12"/>',
            f'<text x="{left + max(width, 0) + 5:.0f}" y="{y + 10}">{_times(row["ratio"])}</text>',
        ]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="800" height="{height}" style="font:12px sans-serif">'
    return "\n".join([head, *parts, "</svg>\n"])


def _cells(row: dict[str, Any]) -> list[str]:
    if "error" in row:
        return [row["name"], f"failed: {row['error'].splitlines()[0]}"]
    us, peer = row["us"], row["fastest_peer"]
    cells = [row["name"], peer or "none", _number(peer and row["peers"][peer]["us"]), _number(us), _times(row["ratio"])]
    if "floor_us" not in row:
        return cells
    busy = sum(kernel["us"] for kernel in row["kernels"].values())
    python = us - row["module_us"] if "module_us" in row else None
    figures = busy, python, row.get("checked_us"), row["peak_bytes"] and row["peak_bytes"] / 1e6
    return [*cells, _number(row["floor_us"]), _times(us / row["floor_us"]), *map(_number, figures)]


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x" if ratio < 3 else f"{_number(ratio)}x"
