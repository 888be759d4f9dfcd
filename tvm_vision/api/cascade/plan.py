"""The windows that OpenCV's cascade detector scans, as tiles of an atlas."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tvm_vision.runtime.signature import MAX_ELEMENTS
from tvm_vision.tables import TILE, Level, Tile

from ..sliding_window.atlas import NO_ATLAS, Atlas, Size, pack
from ..sliding_window.grids import Grids, grids_of

MAX_LEVELS = 1000
_STRIPE_WIDTH = 32
"""OpenCV makes one parallel stripe for each 32 columns of windows on the first level."""


class Scan(NamedTuple):
    """Some levels of a pyramid, packed into one atlas, and their windows."""

    atlas: Atlas
    tiles: np.ndarray
    """int32 [T, 6]: a `Tile` in each row."""

    def sample(self, hits: np.ndarray, is_in_range: int, rng: np.random.Generator) -> np.ndarray:
        """int32 [K, 2]: the atlas's (x, y) for up to `is_in_range` bits of `hits`, drawn at random."""
        counts = np.bitwise_count(hits.view("uint32")).ravel()
        ends = counts.cumsum(dtype=int)
        chosen = rng.choice(ends[-1], min(ends[-1], is_in_range), replace=False)
        words = ends.searchsorted(chosen, "right")
        within = chosen - ends[words] + counts[words]
        return self._origins(words, (_bits(hits, words).cumsum(1) > within[:, None]).argmax(1))

    def _origins(self, words: np.ndarray, columns: np.ndarray) -> np.ndarray:
        x, y, step = self.tiles[words // TILE, :3].T
        return np.stack([x + columns * step, y + words % TILE * step], 1).astype("int32")


def _bits(hits: np.ndarray, words: np.ndarray) -> np.ndarray:
    return np.unpackbits(hits.reshape(-1, 1)[words].view("uint8"), 1, bitorder="little")


class Plan(NamedTuple):
    scans: tuple[Scan, ...]
    """At least one. The grids number the tiles through all scans."""
    grids: Grids
    windows: int


@functools.lru_cache(maxsize=32)
def plan_windows(
    size: Size,
    window: Size,
    scale: float,
    min_size: Size = (0, 0),
    max_size: Size | None = None,
    atlas_pixels: int = MAX_ELEMENTS**2,
) -> Plan:
    """Plans an image's pyramid, in atlases of about `atlas_pixels` each. By default all levels share one."""
    scales = _scales(size, window, scale, min_size, max_size or size)
    sizes = np.rint(np.array(size, "float32") / scales[:, None]).astype(int)
    stripes = max(-(-(sizes[0, 0] + 1 - window[0]) // _STRIPE_WIDTH), 1) if len(sizes) else 1
    fits = (sizes >= window).all(1)
    scales, sizes = scales[fits], sizes[fits]
    steps = np.where(scales < 2, 2, 1).tolist()
    pixels = sizes.prod(1)
    scans = []
    counts = [
        _count(level_size, window, step, int(stripes)) for level_size, step in zip(sizes.tolist(), steps, strict=True)
    ]
    groups = (pixels.cumsum() - 1) // max(atlas_pixels, pixels.max(initial=1))
    for members in (np.flatnonzero(groups == group) for group in np.unique(groups)):
        atlas = pack(sizes[members].tolist())
        tiles = [_tiles(Level(*level), counts[i], steps[i]) for i, level in zip(members, atlas.levels, strict=True)]
        scans.append(Scan(atlas, np.concatenate(tiles)))
    starts = list(itertools.accumulate((-(-columns // TILE) * -(-rows // TILE) for columns, rows in counts), initial=0))
    grids, windows = grids_of(counts, (0, 0), [(step, step) for step in steps], window, scales, starts)
    return Plan(tuple(scans) or (Scan(NO_ATLAS, patch_tiles(0, 0)),), grids, windows)


def patch_tiles(count: int, height: int) -> np.ndarray:
    """A one-window tile for each of `count` patches that are stacked vertically."""
    tiles = np.tile(np.array(Tile(x=0, y=0, step=1, columns=1, rows=1, continues=0), "int32"), (count, 1))
    tiles[:, 1] = np.arange(count) * height
    return tiles


def _scales(size: Size, window: Size, scale: float, min_size: Size, max_size: Size) -> np.ndarray:
    factors = list(itertools.islice(_factors(size, window, scale), MAX_LEVELS + 1))
    if len(factors) > MAX_LEVELS:
        raise ValueError(f"scale: expected one that gives at most {MAX_LEVELS:,} levels, got {scale}")
    scales = np.array(factors, "float32")
    boxes = np.rint(np.array(window, "float32") * scales[:, None]).astype(int)
    is_in_range = ((boxes >= min_size) & (boxes <= max_size)).all(1)
    if is_in_range.any() or not factors:
        return scales[is_in_range]
    return scales[[np.square(boxes - min_size, dtype="float64").sum(1).argmin()]]


def _factors(size: Size, window: Size, scale: float) -> Iterator[float]:
    factor = 1.0
    while all(math.isfinite(w * factor) and round(w * factor) <= s for w, s in zip(window, size, strict=True)):
        yield factor
        factor *= scale


def _count(size: Size, window: Size, step: int, stripes: int) -> Size:
    """The columns and rows of a level's windows."""
    across, down = size[0] + 1 - window[0], size[1] + 1 - window[1]
    # OpenCV splits the rows among its threads in `stripes` equal parts. Its rounding can leave out the last row.
    return -(-across // step), min(-(-down // step), stripes * max(-(-(down // step) // stripes), 1))


def _tiles(level: Level, count: Size, step: int) -> np.ndarray:
    columns, rows = count
    row, column = (grid.ravel() for grid in np.mgrid[0:rows:TILE, 0:columns:TILE])
    extent = np.minimum(columns - column, TILE), np.minimum(rows - row, TILE)
    fields = Tile(level.x + column * step, level.y + row * step, np.full_like(row, step), *extent, column > 0)
    return np.stack(fields, 1).astype("int32")
