"""RoIAlign on the CPU, from the boxes' `Terms`.

A job pools one box in a run of channels. Jobs come by channels first, so that those which follow one another read the
same few planes. A bin is summed in several channels at once, which share its offsets and weights and keep many loads in
flight. In channels-last features, they are the lanes of vectors.
"""

from collections.abc import Callable, Iterable

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, compute_type, product, select, unravel
from tvm_vision.ops.rcnn.roi_align import PoolRois
from tvm_vision.schedules.common.roi_terms import COLUMNS, ROWS, Terms

from ..schedule import CpuSchedule
from ..vectors import lanes

_RUN = 32
_PLANES = 8
"""The channels of ordinary features that are read together. More could crowd one set of the cache."""
_QUICK_SAMPLES = 1 << 16


@CpuSchedule.program(PoolRois)
def pool_rois(request: PoolRois, schedule: CpuSchedule) -> te.Tensor:
    boxes, channels, height, width = request.shape
    with ir.Program("roi_align") as program:
        pooled, terms = program.array("pooled", request.shape, request.dtype), Terms(program, request, schedule)

        def pool(
            k: Expr, first: Expr, count: int, offset_of: Callable[[Expr], Expr], each: Callable[[int], Iterable]
        ) -> None:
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
                            pooled[k, first + c, y, x] = totals[c]

        grid = tirx.ceildiv(channels, _RUN), boxes
        for job in schedule.each(grid[0] * grid[1], _is_quick(request)):
            run, k = map(ir.let, unravel(job, grid))
            start, stride = ir.let(run * _RUN), ir.let(terms.channel_strides[k])
            with ir.cases() as case:
                with case(tirx.all(stride == 1, start + _RUN <= channels)):
                    pool(k, start, _RUN, lambda c: start + c, lanes)
                with case():
                    for first in ir.loop(start, tirx.min(start + _RUN, channels), _PLANES):
                        # Past the last channel, that one is read again.
                        offsets = [ir.let(tirx.min(first + c, channels - 1) * stride) for c in range(_PLANES)]
                        pool(k, first, _PLANES, offsets.__getitem__, range)
    return pooled.tensor


def _is_quick(request: PoolRois) -> Expr:
    """Without a sampling ratio, a box has about a sample for each cell that it covers, and may cover them all."""
    (boxes, channels, height, width), ratio = request.shape, request.sampling_ratio
    cells = sum(product(*level.features.shape[2:]) for level in request.pyramid.levels)
    samples = select(ratio > 0, product(ratio, ratio, height, width), cells + product(height, width))
    return product(boxes, channels, samples) < _QUICK_SAMPLES
