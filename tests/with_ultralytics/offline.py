"""Ultralytics from ULTRALYTICS_PATH, with no network and with its settings and runs in a temporary folder."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path

FOLDER = Path(tempfile.mkdtemp(prefix="ultralytics"))
atexit.register(shutil.rmtree, FOLDER)
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(FOLDER), YOLO_VERBOSE="false")
sys.path.append(os.environ["ULTRALYTICS_PATH"])

import ultralytics  # noqa: E402

ultralytics.settings.update(sync=False, runs_dir=str(FOLDER / "runs"), datasets_dir=str(FOLDER / "datasets"))
(ultralytics.utils.USER_CONFIG_DIR / "Arial.ttf").touch()  # Or else `val` would download it.
YOLO = ultralytics.YOLO
