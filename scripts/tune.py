"""`tvm-vision tune`, writing to the logs that ship with the package."""

import sys
from pathlib import Path

from tvm_vision.cli import main

if __name__ == "__main__":
    sys.exit(main(["tune", "--output", str(Path(__file__).parents[1] / "tuning_logs"), *sys.argv[1:]]))
