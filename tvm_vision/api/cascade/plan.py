"""The windows that OpenCV's cascade detector tries, as tiles of an atlas."""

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


class Scan(NamedTuple):
    """Some levels of a pyramid, and their windows."""

    atlas: Atlas
    tiles: np.ndarray
    """int32 [T, 6]: a `Tile` in each row."""

    def sample(self, hits: np.ndarray, wanted: int, rng: np.random.Generator) -> np.ndarray:
        """int32 [K, 2]: the atlas's (x, y) for up to `wanted` bits of `hits`, drawn at random."""
        counts = np.bitwise_count(hits.view("uint32")).ravel()
        ends = counts.cumsum(dtype=int)
        chosen = rng.choice(ends[-1], min(ends[-1], wanted), replace=False)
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
    """At least one. The grids count the tiles of all, in turn."""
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
    """An image's levels, in atlases of about `atlas_pixels` each, or else all in one."""
    scales = _scales(size, window, scale, min_size, max_size or size)
    sizes = np.rint(np.array(size, "float32") / scales[:, None]).astype(int)
    stripes = max(-(-(sizes[0, 0] + 1 - window[0]) // _STRIPE_WIDTH), 1) if len(sizes) else 1
    fits = (sizes >= window).all(1)
    scales, sizes = scales[fits], sizes[fits]
    steps, pixels, scans = np.where(scales < 2, 2, 1).tolist(), sizes.prod(1), []
    counts = [_count(own, window, step, int(stripes)) for own, step in zip(sizes.tolist(), steps, strict=True)]
    groups = (pixels.cumsum() - 1) // max(atlas_pixels, pixels.max(initial=1))
    for members in (np.flatnonzero(groups == group) for group in np.unique(groups)):
        atlas = pack(sizes[members].tolist())
        tiles = [_tiles(Level(*level), counts[i], steps[i]) for i, level in zip(members, atlas.levels, strict=True)]
        scans.append(Scan(atlas, np.concatenate(tiles)))
    starts = list(itertools.accumulate((-(-columns // TILE) * -(-rows // TILE) for columns, rows in counts), initial=0))
    grids, windows = grids_of(counts, (0, 0), [(step, step) for step in steps], window, scales, starts)
    return Plan(tuple(scans) or (Scan(NO_ATLAS, patch_tiles(0, 0)),), grids, windows)


def patch_tiles(count: int, height: int) -> np.ndarray:
    """One window for each of some patches that lie one below another."""
    tiles = np.tile(np.array(Tile(x=0, y=0, step=1, columns=1, rows=1, continues=0), "int32"), (count, 1))
    tiles[:, 1] = np.arange(count) * height
    return tiles


def _scales(size: Size, window: Size, scale: float, min_size: Size, max_size: Size) -> np.ndarray:
    factors = list(itertools.islice(_factors(size, window, scale), MAX_LEVELS + 1))
    if len(factors) > MAX_LEVELS:
        raise ValueError(f"scale: expected one that gives at most {MAX_LEVELS:,} levels, got {scale}")
    scales = np.array(factors, "float32")
    boxes = np.rint(np.array(window, "float32") * scales[:, None]).astype(int)
    wanted = ((boxes >= min_size) & (boxes <= max_size)).all(1)
    if wanted.any() or not factors:
        return scales[wanted]
    return scales[[np.square(boxes - min_size, dtype="float64").sum(1).argmin()]]


def _factors(size: Size, window: Size, scale: float) -> Iterator[float]:
    factor = 1.0
    while all(math.isfinite(w * factor) and round(w * factor) <= s for w, s in zip(window, size, strict=True)):
        yield factor
        factor *= scale


def _count(size: Size, window: Size, step: int, stripes: int) -> Size:
    """The columns and rows of a level's windows."""
    across, down = size[0] + 1 - window[0], size[1] + 1 - window[1]
    # OpenCV shares the rows among its threads in `stripes` equal parts. Its rounding can leave out the last row.
    return -(-across // step), min(-(-down // step), stripes * max(-(-(down // step) // stripes), 1))


def _tiles(level: Level, count: Size, step: int) -> np.ndarray:
    columns, rows = count
    row, column = (grid.ravel() for grid in np.mgrid[0:rows:TILE, 0:columns:TILE])
    extent = np.minimum(columns - column, TILE), np.minimum(rows - row, TILE)
    fields = Tile(level.x + column * step, level.y + row * step, np.full_like(row, step), *extent, column > 0)
    return np.stack(fields, 1).astype("int32")
