"""Sorting on the CPU, with a row for each thread: insertion sort for short rows, and LSD radix sort for the others.

Top-k first bounds the k-th key from the minima of about 2k groups, and keeps only the items within that bound. Both of
those passes are vectorized. A radix select then narrows the rest before it is sorted.
"""

from collections.abc import Callable

from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of, product, select
from tvm_vision.ops.sort.keys import last_key
from tvm_vision.ops.sort.sorting import Sort

from ..schedule import CpuSchedule
from ..vectors import lanes
from ..workers import Workers

_MAX_INSERTION_LENGTH = 40
"""A heuristic: up to this length, insertion sort costs less than the 256-bin histograms of the radix passes."""
_BITS = 8
_DIGITS = 1 << _BITS
_CHUNK = 32
_MIN_PARALLEL_ITEMS = 1 << 18
"""A heuristic: scanning this many items takes about as long as starting and joining a thread."""
_COST_OF_SORTING = 16
"""The estimated cost of sorting an item, relative to scanning it."""


class SortedList:
    """One worker's list of keys and indices. It is double-buffered: each radix pass moves it to the other side."""

    def __init__(self, arrays: tuple[ir.Array, ir.Array], worker: Expr) -> None:
        self._keys, self._indices = arrays
        self._worker = worker
        self._side = ir.variable(0)
        self._count = ir.variable(0)

    @staticmethod
    def arrays(program: ir.Program, workers: Workers, length: Expr, key_type: str) -> tuple[ir.Array, ir.Array]:
        shape = 2, workers.count, length
        return program.array("list_keys", shape, key_type), program.array("list_indices", shape, "int32")

    @property
    def count(self) -> Expr:
        return self._count.value

    def key(self, i: Expr) -> Expr:
        return self._keys[self._side.value, self._worker, i]

    def index(self, i: Expr) -> Expr:
        return self._indices[self._side.value, self._worker, i]

    def append(self, key: Expr, index: Expr) -> None:
        self._put(self._side.value, self.count, key, index)
        self._count.value += 1

    def prefilter(self, key_at: Callable[[Expr], Expr], length: Expr, top_k: Expr, max_key: Expr = None) -> None:
        """Fills an empty list from a row, in order, and leaves out most items that are not among the first `top_k`.

        It leaves out every item whose key is greater than `max_key`.
        """
        bound = self._bound(key_at, length, top_k)
        bound = bound if max_key is None else ir.let(tirx.min(bound, max_key))
        keys = ir.local("run", _CHUNK, self._keys.dtype)
        for lane in lanes(_CHUNK):
            keys[lane] = 0
        for start in ir.loop(0, length, _CHUNK):
            minimum = ir.variable(last_key(self._keys.dtype))
            size = ir.let(tirx.min(length - start, _CHUNK))
            for i in ir.loop(size):
                keys[i] = key_at(start + i)
                minimum.value = tirx.min(minimum.value, keys[i])
            # A key that equals the bound loses to all that are listed already.
            with ir.when(tirx.any(minimum.value < bound, tirx.all(minimum.value == bound, self.count < top_k))):
                self._append_within(bound, keys, start, size)

    def _append_within(self, bound: Expr, keys: ir.Array, start: Expr, size: Expr) -> None:
        """Appends a chunk's keys that do not exceed the bound. If they are few, it visits only their bits in a mask."""
        within = ir.variable(0, "uint32")
        for i in ir.loop(_CHUNK):
            within.value |= cast(tirx.all(i < size, keys[i] <= bound), "uint32") << cast(i, "uint32")
        with ir.cases() as case:
            with case(tirx.popcount(within.value) > _CHUNK // 2):
                for i in ir.loop(size):
                    self._put(self._side.value, self.count, keys[i], start + i)
                    self._count.value += cast(keys[i] <= bound, "int32")
            with case(), ir.repeat(within.value != 0):
                rest = ir.let(within.value & within.value - 1)
                lowest = ir.let(cast(tirx.popcount((within.value ^ rest) - 1), "int32"))
                self.append(keys[lowest], start + lowest)
                within.value = rest

    def sort(self, top_k: Expr | None = None) -> None:
        """A stable sort. With `top_k`, only that many leading items are sure to be in order."""
        if top_k is not None:
            self._radix_select(top_k)
        with ir.cases() as case:
            with case(self.count <= _MAX_INSERTION_LENGTH):
                self._insertion_sort()
            with case():
                for shift in ir.loop(0, bits_of(self._keys.dtype), _BITS):
                    self._pass(shift)

    def _put(self, side: Expr, i: Expr, key: Expr, index: Expr) -> None:
        self._keys[side, self._worker, i], self._indices[side, self._worker, i] = key, index

    def _bound(self, key_at: Callable[[Expr], Expr], length: Expr, top_k: Expr) -> Expr:
        """A key that at least `top_k` items do not exceed.

        The items are interleaved among more than 2k groups, and the bound is the k-th smallest of the groups' minima.
        """
        key_type = self._keys.dtype
        spare = (1 - self._side.value, self._worker)
        bound = ir.variable(last_key(key_type))
        fits_one_chunk = tirx.all(top_k < _CHUNK // 2, length >= _CHUNK)
        with ir.when(tirx.any(fits_one_chunk, top_k < length // 4 - _CHUNK // 2)):
            groups = ir.let((2 * top_k // _CHUNK + 1) * _CHUNK)
            for group in ir.loop(groups):
                self._keys[*spare, group] = bound.value
            for start in ir.loop(0, length, groups):
                for group in ir.loop(tirx.min(length - start, groups)):
                    self._keys[*spare, group] = tirx.min(self._keys[*spare, group], key_at(start + group))
            with ir.cases() as case:
                for find, condition in ((_kth_by_ranking, groups == _CHUNK), (_kth_by_bisection, None)):
                    with case(condition):
                        bound.value = find(lambda group: self._keys[*spare, group], groups, top_k, key_type)
        return ir.let(bound.value)

    def _insertion_sort(self) -> None:
        for i in ir.loop(1, self.count):
            key, index = ir.let(self.key(i)), ir.let(self.index(i))
            hole = ir.variable(i)
            with ir.repeat(hole.value > 0, self.key(tirx.max(hole.value - 1, 0)) > key):
                self._put(self._side.value, hole.value, self.key(hole.value - 1), self.index(hole.value - 1))
                hole.value -= 1
            self._put(self._side.value, hole.value, key, index)

    def _histogram(self, shift: Expr, counted: Callable[[Expr], Expr] = lambda _: True) -> ir.Array:
        counts = ir.local("counts", _DIGITS, "int32")
        for digit in ir.loop(_DIGITS):
            counts[digit] = 0
        for i in ir.loop(self.count):
            counts[_digit(self.key(i), shift)] += cast(counted(self.key(i)), "int32")
        return counts

    def _pass(self, shift: Expr) -> None:
        offsets = self._histogram(shift)
        with ir.when(offsets[_digit(self.key(0), shift)] < self.count):
            position = ir.variable(0)
            for digit in ir.loop(_DIGITS):
                size = ir.let(offsets[digit])
                offsets[digit] = position.value
                position.value += size
            for i in ir.loop(self.count):
                key = ir.let(self.key(i))
                slot = ir.let(offsets[_digit(key, shift)])
                offsets[_digit(key, shift)] = slot + 1
                self._put(1 - self._side.value, slot, key, self.index(i))
            self._side.value = 1 - self._side.value

    def _radix_select(self, top_k: Expr) -> None:
        """Radix select: drops items that cannot be among the first `top_k`, for as long as that saves work."""
        key_type = self._keys.dtype
        prefix = ir.variable(0, key_type)
        remaining = ir.variable(top_k)
        unknown_bits = ir.variable(bits_of(key_type))
        with ir.repeat(unknown_bits.value > 0, self.count > _MAX_INSERTION_LENGTH, self.count // 2 > top_k):
            unknown_bits.value -= _BITS
            shift = cast(ir.let(unknown_bits.value), key_type)
            counts = self._histogram(shift, lambda key: key >= prefix.value)
            digit = ir.variable(0)
            with ir.repeat(counts[digit.value] < remaining.value):
                remaining.value -= counts[digit.value]
                digit.value += 1
            prefix.value |= cast(digit.value, key_type) << shift
            count = ir.let(self.count)
            self._count.value = 0
            for i in ir.loop(count):
                with ir.when(self.key(i) >> shift <= prefix.value >> shift):
                    self.append(self.key(i), self.index(i))


def _kth_by_bisection(key_at: Callable[[Expr], Expr], count: Expr, k: Expr, key_type: str) -> Expr:
    """The k-th smallest key, found bit by bit."""
    found = ir.variable(0, key_type)
    for bit_index in ir.loop(bits_of(key_type)):
        bit = cast(1, key_type) << cast(bits_of(key_type) - 1 - bit_index, key_type)
        trial = ir.let(found.value | bit)
        below = ir.variable(0)
        for i in ir.loop(count):
            below.value += cast(key_at(i) < trial, "int32")
        found.value = select(below.value < k, trial, found.value)
    return found.value


def _kth_by_ranking(key_at: Callable[[Expr], Expr], count: Expr, k: Expr, key_type: str) -> Expr:
    """The k-th smallest of one chunk of keys. All pairs are compared, in steps that do not wait for one another."""
    keys = ir.local("minima", _CHUNK, key_type)
    ranks = ir.local("ranks", _CHUNK, "int32")
    for lane in lanes(_CHUNK):
        keys[lane] = key_at(lane)
        ranks[lane] = 0
    for i in ir.loop(count):
        other = ir.let(key_at(i))
        for lane in lanes(_CHUNK):
            ranks[lane] += cast(other < keys[lane], "int32")
    found = ir.variable(0, key_type)
    for i in ir.loop(_CHUNK):
        found.value = tirx.max(found.value, select(ranks[i] < k, keys[i], 0))
    return found.value


def _digit(key: Expr, shift: Expr) -> Expr:
    return cast(key >> cast(shift, dtype_of(key)), "int32") & (_DIGITS - 1)


@CpuSchedule.program(Sort)
def sort(request: Sort, schedule: CpuSchedule) -> list[te.Tensor]:
    with ir.Program("sort") as program:
        results = [program.array(f"sorted_{p.name}", request.result_shape, dtype_of(p)) for p in request.payloads]
        cost = cast(request.length, "int64") + product(request.result_shape[request.axis], _COST_OF_SORTING)
        workers = Workers(request.rows, product(request.rows, cost) < _MIN_PARALLEL_ITEMS)
        arrays = SortedList.arrays(program, workers, request.length, dtype_of(request.keys))
        for worker, row in workers:
            items = SortedList(arrays, worker)
            if request.top_k is None:
                for i in ir.loop(request.length):
                    items.append(request.keys[request.position(row, i)], i)
            else:
                items.prefilter(lambda i: request.keys[request.position(row, i)], request.length, request.top_k)
            items.sort(request.top_k)
            for rank in ir.loop(request.result_shape[request.axis]):
                for result, payload in zip(results, request.payloads, strict=True):
                    result[request.position(row, rank)] = payload[request.position(row, items.index(rank))]
    return [result.tensor for result in results]
