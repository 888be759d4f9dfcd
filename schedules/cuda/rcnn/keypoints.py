"""Heatmap keypoints in two launches: a partial argmax for each of many warps, and then a warp for each heatmap.

The upsampled map is cut into tiles of 32 columns, which the heatmap's warps take round-robin. The host does not know
the boxes, so every heatmap gets enough warps for a large one, and those without a tile exit at once.
"""

import math
from collections.abc import Iterator
from typing import ClassVar

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, unravel
from tvm_vision.ops.images.sampling import Span
from tvm_vision.ops.rcnn.keypoints import HeatmapPeaks, Peak, UpsampledMap

from ..primitives.launch import WARP, kernel
from ..primitives.warp import shuffle_xor
from ..schedule import CudaSchedule

_WARPS = 4
_MIN_SEARCHES = 8
_MAX_SEARCHES = 512


@attrs.frozen
class KeypointsConfig:
    rows: int = 32
    """The rows of a tile."""
    warps: int = 32768
    """About how many warps search all heatmaps together."""

    search_space: ClassVar = {"rows": (16, 32, 64), "warps": (16384, 32768, 65536)}


@CudaSchedule.program(HeatmapPeaks)
def heatmap_peaks(request: HeatmapPeaks, schedule: CudaSchedule) -> te.Tensor:
    config = schedule.config(KeypointsConfig)
    n, points, *_ = request.heatmaps.shape
    share = schedule.device.scaled(config.warps) // tirx.max(n * points, 1)
    shape = n, points, tirx.min(tirx.max(share, _MIN_SEARCHES), _MAX_SEARCHES)
    with ir.Program("heatmap_peaks") as program:
        keypoints = program.array("keypoints", (n, points, 3), request.dtype)
        maxima = program.array("maxima", shape, request.dtype)
        positions = program.array("positions", shape, "int32")
        searches = ir.host_let(shape[2])
        for lane, (i, point, search) in _warps(n, points, searches):
            heatmap = UpsampledMap(request, i, point)
            strips, tiles = _tiles(heatmap, config.rows)
            with ir.when(search < tiles):
                peak = Peak(request.dtype)
                for tile in ir.loop(search, tiles, searches):
                    x, top = ir.let(tile % strips * WARP + lane), ir.let(tile // strips * config.rows)
                    with ir.when(x < heatmap.across.pixels):
                        heatmap.search_column(x, Span(top, tirx.min(top + config.rows, heatmap.down.pixels)), peak)
                _all_reduce(peak)
                with ir.when(lane == 0):
                    maxima[i, point, search], positions[i, point, search] = peak.value.value, peak.position.value
        for lane, (i, point) in _warps(n, points):
            heatmap = UpsampledMap(request, i, point)
            peak = Peak(request.dtype)
            for search in ir.loop(lane, tirx.min(_tiles(heatmap, config.rows)[1], searches), WARP):
                peak.update(ir.let(maxima[i, point, search]), ir.let(positions[i, point, search]))
            _all_reduce(peak)
            with ir.when(lane == 0):
                for column, value in enumerate(heatmap.keypoint(peak)):
                    keypoints[i, point, column] = value
    return keypoints.tensor


def _warps(*shape: Expr) -> Iterator[tuple[Expr, list[Expr]]]:
    """A kernel with a warp for each index of a shape. It yields the lane and the index."""
    count = ir.host_let(math.prod(shape))
    with kernel(tirx.ceildiv(count, _WARPS), _WARPS * WARP) as block:
        number = ir.let(block.index * _WARPS + block.warp)
        with ir.when(number < count):
            yield block.lane, [ir.let(i) for i in unravel(number, shape)]


def _tiles(heatmap: UpsampledMap, rows: int) -> tuple[Expr, Expr]:
    """The number of tiles in a row of them, and in all."""
    strips = ir.let(tirx.ceildiv(heatmap.across.pixels, WARP))
    return strips, ir.let(strips * tirx.ceildiv(heatmap.down.pixels, rows))


def _all_reduce(peak: Peak) -> None:
    for step in ir.unroll(WARP.bit_length() - 1):
        peak.update(shuffle_xor(peak.value.value, 1 << step), shuffle_xor(peak.position.value, 1 << step))
