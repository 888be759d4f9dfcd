"""Running a detector on one image or video for `tvm-vision detect`, and reporting what it finds."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import attrs
import numpy as np
from tqdm import tqdm

from .coco import CocoResults
from .detectors import Detection, Detector
from .folders import is_video
from .gallery import Gallery
from .images import MAX_PIXELS, read_image
from .messages import cause, printable
from .records import as_json, as_rows

if TYPE_CHECKING:
    from .video import Frame, Video


class OutputError(RuntimeError):
    """Standard output failed, so there is no point in going on to the next input."""


@attrs.frozen
class Search:
    detector: Detector
    is_json: bool
    gallery: Gallery | None
    coco: CocoResults | None

    def __call__(self, path: Path) -> None:
        (self._video if is_video(path) else self._image)(path)

    def _image(self, path: Path) -> None:
        image = read_image(path)
        found = self._detect(path, None, image)
        if self.gallery:
            self._announce(self.gallery.add_image(path, image, found))

    def _video(self, path: Path) -> None:
        from .video import Video

        with Video(path, MAX_PIXELS) as video:
            results = self._frames(path, video)
            if self.gallery:
                self._announce(self.gallery.add_video(path, video, results))
            else:
                for _ in results:
                    pass
            video.check()

    def _frames(self, path: Path, video: "Video") -> Iterator[tuple["Frame", list[Detection]]]:
        frames = tqdm(video, printable(path.name), video.expected_frames, unit="frame", leave=False, disable=None)
        for number, frame in enumerate(frames):
            yield frame, self._detect(path, number, frame.pixels)

    def _detect(self, path: Path, frame: int | None, image: np.ndarray) -> list[Detection]:
        found = self.detector.detect(image)
        text = (as_json if self.is_json else as_rows)(path, frame, found)
        try:
            with tqdm.external_write_mode():
                print(text, flush=True)
        except OSError as error:
            raise OutputError(f"cannot write to standard output: {cause(error)}") from None
        if self.coco:
            self.coco.add(path, frame, found)
        return found

    def _announce(self, written: Path | None) -> None:
        if written and not self.is_json:
            tqdm.write(f"wrote {printable(written)}", sys.stderr)
