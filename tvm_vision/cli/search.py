"""Searching one file for `tvm-vision detect`, and reporting what is found."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from tqdm import tqdm

from .coco import CocoResults, run_lengths
from .detectors import Detection, Detector
from .drawing import Gallery
from .images import read_image
from .messages import printable
from .videos import is_video, read_video

HEADING = f"{'x1':>7} {'y1':>7} {'x2':>7} {'y2':>7} {'score':>8}  {'label':<16} image"


@attrs.frozen
class Search:
    detector: Detector
    is_json: bool
    gallery: Gallery | None
    coco: CocoResults | None

    def __call__(self, path: Path) -> None:
        written = self._video(path) if is_video(path) else self._image(path)
        if written and not self.is_json:
            tqdm.write(f"wrote {printable(written)}", sys.stderr)

    def _image(self, path: Path) -> Path | None:
        found = self._report(path, None, image := read_image(path))
        return self.gallery.add(path, image, found) if self.gallery else None

    def _video(self, path: Path) -> Path | None:
        with contextlib.ExitStack() as stack:
            (frames, rate), written = stack.enter_context(read_video(path)), None
            add = stack.enter_context(self.gallery.video(path, rate)) if self.gallery else None
            for number, frame in enumerate(tqdm(frames, unit="frame", leave=False, disable=None)):
                found = self._report(path, number, frame)
                written = add(frame, found) if add else None
        return written

    def _report(self, path: Path, frame: int | None, image: np.ndarray) -> list[Detection]:
        found = self.detector.detect(image)
        tqdm.write((_as_json if self.is_json else _as_rows)(path, frame, found))
        if self.coco:
            self.coco.add(path, frame, found)
        return found


def _as_json(path: Path, frame: int | None, found: list[Detection]) -> str:
    def fields(d: Detection) -> dict[str, Any]:
        mask = None if d.mask is None else run_lengths(d.mask)
        extras = {"class": d.number, "mask": mask, "keypoints": d.keypoints, "rotated_box": d.rotated_box}
        return _present({"box": d.box, "score": d.score, "label": d.label, **extras})

    return json.dumps(_present({"image": str(path), "frame": frame, "detections": list(map(fields, found))}))


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _as_rows(path: Path, frame: int | None, found: list[Detection]) -> str:
    rows = [f"{' '.join(f'{v:7.0f}' for v in d.box)} {d.score:8.4g}  {printable(d.label):<16}" for d in found]
    source = printable(path if frame is None else f"{path}#{frame}")
    return "\n".join(f"{row} {source}" for row in rows or [f"{'':42}{'(nothing)':<16}"])
