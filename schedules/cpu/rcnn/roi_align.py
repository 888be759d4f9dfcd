"""RoIAlign on the CPU, from the separable weights in `Terms`.

A task pools one box in a chunk of channels. Tasks are ordered by channel first, so that consecutive ones read the same
few planes. A bin is summed in several channels at once, which share its offsets and weights and keep many loads in
flight. With channels-last features, those channels are SIMD lanes. If the terms of all boxes would take too much
scratch memory, the boxes go in batches.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, compute_type, product, select, unravel
from tvm_vision.ops.images.sampling import Span
from tvm_vision.ops.rcnn.roi_align import PoolRois
from tvm_vision.schedules.common.roi_terms import COLUMNS, ROWS, Terms, allowed_terms, slots_per_box

from ..schedule import CpuSchedule
from ..vectors import lanes

_CHUNK = 32
_PLANES = 8
"""How many NCHW channels are read together. More could conflict in one set of the cache."""
_MIN_PARALLEL_SAMPLES = 1 << 16
"""A heuristic: with fewer samples, starting a thread takes longer than the work. `scripts/sweep.py` has both sides."""


@CpuSchedule.program(PoolRois)
def pool_rois(request: PoolRois, schedule: CpuSchedule) -> te.Tensor:
    boxes, channels, *_ = request.shape
    max_slots = tirx.max(allowed_terms(request), slots_per_box(request))
    with ir.Program("roi_align") as program:
        pooled = program.array("pooled", request.shape, request.dtype)
        step = ir.let(max_slots // tirx.max(slots_per_box(request), 1))
        for first in ir.loop(0, boxes, step):
            held = Span(ir.let(first), ir.let(first + tirx.min(boxes - first, step)))
            terms = Terms(program, request, schedule, held, max_slots)
            grid = tirx.ceildiv(channels, _CHUNK), held.size
            for task in schedule.each(grid[0] * grid[1], _is_small(request)):
                chunk, k = map(ir.let, unravel(task, grid))
                _Box(request, pooled, terms, k, ir.let(held.first + k)).pool_chunk(ir.let(chunk * _CHUNK))
    return pooled.tensor


class _Box(NamedTuple):
    request: PoolRois
    pooled: ir.Array
    terms: Terms
    k: Expr
    """Its index in the terms."""
    result_row: Expr

    def pool_chunk(self, start: Expr) -> None:
        channels = self.request.shape[1]
        stride = ir.let(self.terms.channel_strides[self.k])
        with ir.cases() as case:
            with case(tirx.all(stride == 1, start + _CHUNK <= channels)):
                self._pool(start, _CHUNK, lambda c: start + c, lanes)
            with case():
                for first in ir.loop(start, tirx.min(start + _CHUNK, channels), _PLANES):
                    # Past the last channel, that one is read again.
                    offsets = [ir.let(tirx.min(first + c, channels - 1) * stride) for c in range(_PLANES)]
                    self._pool(first, _PLANES, offsets.__getitem__, range)

    def _pool(
        self, first: Expr, count: int, offset_of: Callable[[Expr], Expr], each: Callable[[int], Iterable]
    ) -> None:
        request, pooled, terms, k, result_row = self
        _, channels, height, width = request.shape
        totals = ir.local("totals", count, compute_type(request.dtype))
        address = ir.let(terms.addresses[k])
        for y in ir.loop(height):
            down = terms.slots(k, ROWS, y)
            for x in ir.loop(width):
                across = terms.slots(k, COLUMNS, x)
                for c in each(count):
                    totals[c] = 0
                for i in ir.loop(*down):
                    for j in ir.loop(*across):
                        cell = request.cells(address, terms.offsets[k, i] + terms.offsets[k, j])
                        weight = ir.let(terms.weights[k, i] * terms.weights[k, j])
                        for c in each(count):
                            totals[c] += weight * request.widened(cell[offset_of(c)])
                for c in ir.loop(count):
                    with ir.when(first + c < channels):
                        pooled[result_row, first + c, y, x] = totals[c]


def _is_small(request: PoolRois) -> Expr:
    """Without a sampling ratio, a box has about a sample for each cell that it covers, and may cover them all."""
    boxes, channels, height, width = request.shape
    ratio = request.sampling_ratio
    cells = sum(product(*level.features.shape[2:]) for level in request.pyramid.levels)
    samples = select(ratio > 0, product(ratio, ratio, height, width), cells + product(height, width))
    return product(boxes, channels, samples) < _MIN_PARALLEL_SAMPLES
