"""The stumps chosen so far, on disk. All else follows from them, the data and the seed."""

import hashlib
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tvm_vision.detect.files import read_file
from tvm_vision.writing import check_writable, locked, replace_file

from .boosting import StageRecord, Stump

FORMAT = 1
_IMAGES_KEY = "pictures"
"""What the file calls the digest of the training images."""


class Checkpoint:
    def __init__(self, path: Path, settings: dict[str, Any], arrays: Iterable[np.ndarray]) -> None:
        check_writable(path)
        digest = hashlib.sha256()
        for array in arrays:
            digest.update(str(array.shape).encode())
            digest.update(array.tobytes())
        self._path = path
        self._settings = settings | {_IMAGES_KEY: digest.hexdigest()}

    def read(self, features: float = math.inf) -> tuple[list[StageRecord], list[Stump]]:
        """The finished stages, and the stumps of the next. There are none if the file is missing or empty."""
        try:
            data = read_file(self._path) if self._path.exists() else b""
            return self._parse(json.loads(data), features) if data else ([], [])
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            cause = error if type(error) is ValueError else f"it is damaged, or not a checkpoint ({error})"
            raise ValueError(f"cannot resume from {self._path}: {cause}. Delete it or name another") from None

    def write(self, stages: list[StageRecord], stumps: list[Stump]) -> None:
        """Reads the file first, since another run may have written it. One that is as far along is left alone."""
        saved = {"format": FORMAT, "settings": self._settings, "stages": stages, "stumps": stumps}
        with locked(self._path.resolve().parent):
            old_stages, old_stumps = self.read()
            if (len(stages), len(stumps)) > (len(old_stages), len(old_stumps)):
                replace_file(self._path, json.dumps(saved).encode())

    def _parse(self, saved: Any, features: float) -> tuple[list[StageRecord], list[Stump]]:
        if saved["format"] != FORMAT:
            raise ValueError(f"its format is {saved['format']!r}, and this version reads format {FORMAT}")
        if changed := [name for name, value in self._settings.items() if saved["settings"][name] != value]:
            raise ValueError(f"it was made with other {' and '.join(changed).replace(_IMAGES_KEY, 'images')}")
        stages = [StageRecord(_stumps(stumps, features), float(threshold)) for stumps, threshold in saved["stages"]]
        if not all(stage.stumps and math.isfinite(stage.threshold) for stage in stages):
            raise ValueError("it holds a stage without stumps or without a finite threshold")
        return stages, _stumps(saved["stumps"], features)


def _stumps(rows: Any, features: float) -> list[Stump]:
    stumps = [Stump(int(feature), float(threshold), float(vote)) for feature, threshold, vote in rows]
    for stump in stumps:
        if not (0 <= stump.feature < features and math.isfinite(stump.threshold + stump.vote)):
            raise ValueError(f"it holds the impossible stump {list(stump)}")
    return stumps
