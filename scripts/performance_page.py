"""Puts the JSON that `benchmark.py` wrote, for the GPU or the CPU, into docs/performance.md."""

import argparse
import json
import re
from pathlib import Path

from benchmarks.report import chart, table

DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    results = json.loads(parser.parse_args().json.read_bytes())
    kind, page = "gpu" if "card" in results else "cpu", DOCS / "performance.md"
    section = re.compile(f"(?<=<!-- {kind} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    page.write_text(section.sub(lambda _: table(results) + "\n", page.read_text(), count=1))
    if kind == "gpu":
        (DOCS / "performance.svg").write_text(chart(results))


if __name__ == "__main__":
    main()
