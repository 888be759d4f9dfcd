"""The benchmark's figures as a Markdown table."""

from typing import Any

_HEAD = """\
| Workload | Ours, us | Fastest peer | Its us | Ratio | Floor, us | Over floor | On the GPU, us | Peak MB |
| --- | ---: | --- | ---: | ---: | ---: | ---: | ---: | ---: |"""


def table(results: dict[str, Any]) -> str:
    machine = (
        f"{results['card']}, PyTorch {results['torch']}. The least launch takes {results['launch_us']:.1f} us, "
        f"and a copy moves {results['bytes_per_us'] / 1e6:.2f} TB/s."
    )
    return "\n".join([machine, "", _HEAD, *(f"| {' | '.join(_cells(row))} |" for row in results["rows"])])


def _cells(row: dict[str, Any]) -> list[str]:
    if "error" in row:
        return [row["name"], "failed", row["error"].splitlines()[0]]
    peer = row["fastest_peer"]
    against = [peer, _number(row["peers"][peer]["us"]), f"{row['ratio']:.1f}x"] if peer else ["none", "", ""]
    floor = [_number(row["floor_us"]), f"{row['us'] / row['floor_us']:.1f}x"]
    busy = sum(kernel["us"] for kernel in row["kernels"].values())
    return [row["name"], _number(row["us"]), *against, *floor, _number(busy), _number(row["peak_bytes"] / 1e6)]


def _number(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:,.0f}"
