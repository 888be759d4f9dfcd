"""The `Cascade` class, which finds the boxes that OpenCV's detector finds."""

import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import attrs
import numpy as np

from tvm_vision.api import checks
from tvm_vision.api.call import call, runner
from tvm_vision.api.cascade.detect import PackedCascade, check_levels
from tvm_vision.api.cascade.plan import Plan, Scan, patch_tiles, plan_windows
from tvm_vision.api.kinds import Array
from tvm_vision.api.sliding_window.integral import integral_image
from tvm_vision.api.untraced import untraced
from tvm_vision.detect.grouping import all_groups
from tvm_vision.runtime.place import Place
from tvm_vision.runtime.places import place_of

from . import model, xml_file
from .model import Size, Stage
from .tables import tabulate

_ATLAS_PIXELS = {"cpu": 1 << 22, "gpu": 1 << 25}
"""A memory budget: how many pixels of a pyramid are processed at once. On a GPU, 1080p takes one pass."""
_USUAL_HITS = 1 << 16
"""The initial capacity for hits. An image with more is grouped again, with the capacity that it needs."""

_PlacedScan = tuple[Array, int, int, Array]
"""A scan's levels, the width and height of its atlas, and its tiles, with the arrays on the image's device."""


def _as_window(size: Size) -> Size:
    return checks.size_pair("window", size)


def _as_stages(stages: Iterable[Stage]) -> tuple[Stage, ...]:
    return tuple(stages)


@attrs.frozen(repr=False)
class Cascade:
    """A boosted Haar or LBP cascade, from `Cascade.load` or `train_cascade`. It is immutable.

    Args:
        window: The (width, height) of the smallest object that it can find, from 3 to 255 each way.
        stages: The tests that a window has to pass, in order: each a `Stage` of `tvm_vision.detect.cascade.model`.
    """

    window: Size = attrs.field(converter=_as_window)
    stages: tuple[Stage, ...] = attrs.field(converter=_as_stages)
    _packed: dict[Place, PackedCascade] = attrs.field(init=False, factory=dict, eq=False)

    def __attrs_post_init__(self) -> None:
        model.check(self.window, self.stages)

    def __repr__(self) -> str:
        trees = sum(len(stage.trees) for stage in self.stages)
        return f"<Cascade of {len(self.stages)} stages and {trees} trees, {self.window[0]} x {self.window[1]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.window, self.stages)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads one of OpenCV's Haar or LBP cascades, in the old format or the new.

        Args:
            path: A file of XML, YAML or JSON, gzipped or not. A `ValueError` says what is wrong with it.
        """
        try:
            return cls(*xml_file.read(Path(path)))
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an XML file that OpenCV 4 can load.

        Args:
            path: The file to make. An existing cascade is replaced, and any other file raises `FileExistsError`. A
                failed write leaves the old file as it was.
        """
        xml_file.write(Path(path), self.window, self.stages)

    def pack(self, like: Array = None) -> PackedCascade:
        """The cascade as `cascade_detect_batch` takes it.

        Args:
            like: An array of the library and the device that the tables should have, such as the frames. With None they
                are NumPy's, which suit any call or graph, but which each call on a GPU has to upload.

        Returns:
            The window and the tables.
        """
        packed = tabulate(self.window, self.stages)
        return packed if like is None else _moved(packed, place_of(like, "like"))

    @untraced
    def detect(
        self,
        image: Array,
        *,
        scale: float = 1.1,
        min_neighbors: int = 3,
        min_size: Size | None = None,
        max_size: Size | None = None,
    ) -> tuple[Array, Array]:
        """The boxes of OpenCV's `CascadeClassifier.detectMultiScale`. The call synchronizes with the GPU.

        Args:
            image: uint8 [H, W], or [H, W, C] in gray, BGR or BGRA.
            scale: Each level of the pyramid is smaller than the last by this, which is above 1.
            min_neighbors: A box needs more than this many similar windows. With 0, the windows are returned ungrouped.
            min_size, max_size: The (width, height) of the smallest and the largest boxes to look for. If they leave no
                level, the one nearest to `min_size` is used, as in OpenCV.

        Returns:
            Boxes, int32 [K, 4] as (x, y, w, h), and int32 [K]: how many windows found each.
        """
        place = place_of(image, "image")
        threshold = checks.integer("min_neighbors", min_neighbors)
        image = check_image(place, "image", image)
        size = image.shape[1], image.shape[0]
        plan, grids, scans = _plan(place, size, self.window, *check_levels(scale, min_size, max_size))
        found = [hits for _, hits in self._scan(place, image, scans)]
        hits = found[0] if len(found) == 1 else place.from_numpy(np.concatenate(list(map(place.to_numpy, found))))

        def group(*limits: int) -> list[Any]:
            return runner(place, "group_cascade_hits", {}).run_counted((hits, *size, *grids, threshold, *limits))

        return all_groups(place, group, min(plan.windows, _USUAL_HITS), threshold)

    @untraced
    def classify(self, patches: Array) -> Array:
        """Which patches pass the cascade. The call synchronizes with the GPU.

        Args:
            patches: uint8 [N, H, W], each the size of the window.

        Returns:
            bool [N]
        """
        place = place_of(patches, "patches")
        width, height = self.window
        patches, _ = checks.tensor(place, "patches", patches, ("uint8",), "N", height, width)
        count = patches.shape[0]
        tiles = place.from_numpy(patch_tiles(count, height))
        hits = self._hits(place, place.reshape(patches, (count * height, width)), tiles)
        return place.from_numpy(place.to_numpy(hits)[:, 0] != 0)

    def _scan(self, place: Place, image: Array, scans: list[_PlacedScan]) -> Iterator[tuple[Array, Array]]:
        """For each part of a checked image's pyramid: its atlas [H, W], and the bits of the windows that pass."""
        height, width, *channels = image.shape
        image = place.reshape(call(place, "grey", image)[0] if channels > [1] else image, (height, width, 1))
        for levels, atlas_width, atlas_height, tiles in scans:
            (atlas,) = call(place, "pyramid", image, levels, atlas_width, atlas_height, channels=1)
            atlas = place.reshape(atlas, (atlas_height, atlas_width))
            yield atlas, self._hits(place, atlas, tiles)

    def _hits(self, place: Place, image: Array, tiles: Array) -> Array:
        if place not in self._packed:
            self._packed[place] = _moved(self.pack(), place)
        window, tilted, lbp, tables = self._packed[place]
        kinds = [{}, {"squared": True}, {"tilted": True}][: 1 if lbp else 2 + tilted]
        integrals = [integral_image(image, dtype="int32", channels_last=False, **kind) for kind in kinds]
        return call(place, "cascade_hits", *integrals, tiles, *window, *tables, tilted=tilted, lbp=lbp)[0]


@untraced
def cascade_detect(image: Array, cascade: Cascade, **options: Any) -> tuple[Array, Array]:
    """`cascade.detect(image, **options)`, as a function like the other operators.

    Args:
        image: As in `Cascade.detect`.
        cascade: From `Cascade.load` or `train_cascade`.
        options: The keyword arguments of `Cascade.detect`.
    """
    if not isinstance(cascade, Cascade):
        raise TypeError(f"cascade: expected a Cascade, got {type(cascade).__name__}")
    return cascade.detect(image, **options)


def check_image(place: Place, name: str, image: Array) -> Array:
    image, _ = checks.tensor(place, name, image, ("uint8",))
    if len(image.shape) < 2 or tuple(image.shape)[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(f"{name}: expected shape [H, W], or [H, W, C] with C of 1, 3 or 4, got {list(image.shape)}")
    return image


def scan_image(place: Place, cascade: Cascade, image: Array, scale: float) -> Iterator[tuple[Scan, Array, np.ndarray]]:
    """For each part of a checked image's pyramid: its windows, its atlas [H, W], and the bits of those that pass."""
    plan, _, scans = _plan(place, (image.shape[1], image.shape[0]), cascade.window, scale, (0, 0), None)
    if plan.windows:
        for scan, (atlas, hits) in zip(plan.scans, cascade._scan(place, image, scans), strict=True):
            yield scan, atlas, place.to_numpy(hits)


def _moved(packed: PackedCascade, place: Place) -> PackedCascade:
    return packed._replace(tables=list(map(place.from_numpy, packed.tables)))


@functools.lru_cache(maxsize=32)
def _plan(
    place: Place, size: Size, window: Size, scale: float, min_size: Size, max_size: Size | None
) -> tuple[Plan, tuple[Array, Array, int], list[_PlacedScan]]:
    """A plan, with copies of its grids and its scans on a place's device."""
    plan = plan_windows(size, window, scale, min_size, max_size, _ATLAS_PIXELS["cpu" if place.is_host else "gpu"])
    table, scales, lines = plan.grids
    move = place.from_numpy
    scans = [(move(atlas.levels), atlas.width, atlas.height, move(tiles)) for atlas, tiles in plan.scans]
    return plan, (move(table), move(scales), lines), scans
