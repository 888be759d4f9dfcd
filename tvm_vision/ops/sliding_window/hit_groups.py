"""OpenCV's groupRectangles by union-find, in time about linear in the number of hits.

Hits are listed by level, row and column, so the ones similar to a hit lie in short ranges of a few rows, which binary
search finds. Similar hits are joined in a union-find forest, whose roots are the groups' first hits. To find groups
nested in others, each is put in a bucket of a uniform grid over the image, by its top left corner.

A `global_row` is a row of windows, numbered through all levels. Each step is written for a `ThreadGroup`, and gives
the same result in whatever order its threads run.
"""

from collections.abc import Callable

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Request, Results, Schedule
from tvm_vision.language.expr import Expr, cast, dtype_of, select
from tvm_vision.language.search import partition_point
from tvm_vision.language.thread_group import ThreadGroup
from tvm_vision.results import INVALID_TABLES
from tvm_vision.tables import Grid

from .grids import Grids
from .grouping import Rectangle, absorbs, mean

WORD = 32
_ROWS_AT_ONCE = 4
_BUCKETS_AT_ONCE = 8
_HITS_PER_BUCKET = 8
_NONE = -1


@attrs.frozen(eq=False)
class GroupHits(Request[Results]):
    """For each image, the connected sets of more than `threshold` similar hits, in the order of their first hits.

    The results are `boxes` [B, max_output, 4], each the mean of its set, clipped to the image; `scores`, the best
    of each set, or `neighbors`, their sizes, if hits have no score; and `count` [B]. Later rows hold 0. A group that
    another one absorbs, or that lies outside the image, is left out. With a threshold of 0 each hit is a group, and
    none is absorbed. An image with more than `max_hits` hits gets no rows, and minus their number for a count.
    """

    batch: Expr
    width: Expr
    height: Expr
    grids: Grids
    word: Callable[[Expr, Grid, Expr, Expr], Expr]
    """`word(b, grid, row, k)` is the uint32 bit mask of the hits from column `k * WORD` on. It may emit statements."""
    score: Callable[[Expr, Grid, Expr, Expr], Expr] | None
    """`score(b, grid, row, column)`"""
    threshold: Expr
    max_hits: Expr
    max_output: Expr
    is_valid: Expr
    """Whether the operator's tables passed `CheckTables`. If not, every count is -2^31."""

    def compute(self, schedule: Schedule) -> Results:
        with ir.Program("group_hits") as program:
            hits = HitList(program, self)
            threads = ThreadGroup()
            groups = GroupList(program, hits)
            for b in schedule.each(self.batch):
                for global_row in ir.loop(self.grids.total_rows):
                    hits.count_row(threads, b, global_row)
                hits.scan_rows(threads, b)
                for global_row in ir.loop(self.grids.total_rows):
                    hits.list_row(threads, b, global_row)
                for hit in ir.loop(hits.to_join(b)):
                    hits.join(threads, b, hit)
                groups.report(threads, b)
        return groups.results


class HitList:
    """Each image's hits in order. The methods that take `threads` are run in the order in which they are defined."""

    def __init__(self, program: ir.Program, request: GroupHits) -> None:
        self.request = request
        self._grids = request.grids
        shape = (request.batch, request.max_hits)
        self._starts = program.array("row_starts", (request.batch, self._grids.total_rows + 1), "int32")
        self._xs, self._ys, self._levels, self.parents, self.members = (
            program.array(name, shape, "int32") for name in ("hit_xs", "hit_ys", "hit_levels", "parents", "members")
        )
        self.sums = program.array("box_sums", (*shape, 4), "int64")
        self.best = program.array("best_scores", shape, "int32") if request.score else None

    def found(self, b: Expr) -> Expr:
        return self._starts[b, self._grids.total_rows]

    def listed(self, b: Expr) -> Expr:
        return select(self.found(b) > self.request.max_hits, 0, self.found(b))

    def to_join(self, b: Expr) -> Expr:
        return select(self.request.threshold > 0, self.listed(b), 0)

    def count_row(self, threads: ThreadGroup, b: Expr, global_row: Expr) -> None:
        _, grid, row = self._locate(global_row)
        subtotal = ir.variable(0)
        for k in threads.strided(tirx.ceildiv(grid.columns, WORD)):
            subtotal.value += _count_bits(self.request.word(b, grid, row, k))
        _, total = threads.scan(subtotal.value)
        with ir.when(threads.rank == 0):
            self._starts[b, global_row] = total

    def scan_rows(self, threads: ThreadGroup, b: Expr) -> None:
        """An exclusive scan, which turns each row's count into the index of its first hit."""

        def put(global_row: Expr, start: Expr) -> None:
            self._starts[b, global_row] = start

        total = threads.assign_offsets(self._grids.total_rows, lambda global_row: self._starts[b, global_row], put)
        with ir.when(threads.rank == 0):
            put(self._grids.total_rows, total)

    def list_row(self, threads: ThreadGroup, b: Expr, global_row: Expr) -> None:
        start = ir.variable(self._starts[b, global_row])
        with ir.when(start.value < tirx.min(self._starts[b, global_row + 1], self.listed(b))):
            level, grid, row = self._locate(global_row)
            words = ir.let(tirx.ceildiv(grid.columns, WORD))
            for first in ir.loop(0, words, threads.size):
                k = ir.let(first + threads.rank)
                bits = ir.variable(0, "uint32")
                with ir.when(k < words):
                    bits.value = self.request.word(b, grid, row, k)
                before, total = threads.scan(_count_bits(bits.value))
                for i in ir.loop(_count_bits(bits.value)):
                    column = ir.let(k * WORD + lowest_bit(bits.value))
                    self._put(b, ir.let(start.value + before + i), level, grid, (row, column))
                    bits.value &= bits.value - cast(1, "uint32")
                start.value += total

    def join(self, threads: ThreadGroup, b: Expr, hit: Expr) -> None:
        """Joins a hit with the similar hits after it. None of those is smaller, so its own tolerance applies."""
        grids = self._grids
        box = self.box(b, hit)
        rows_at_once = min(threads.size, _ROWS_AT_ONCE)
        tolerance = ir.let(box.tolerance)
        level = ir.variable(self._levels[b, hit] + threads.rank // rows_at_once)
        is_similar_size = grids[tirx.min(level.value, grids.count - 1)].width <= box.width + 2 * tolerance
        with ir.repeat(level.value < grids.count, is_similar_size):
            grid = grids.read(level.value)
            right, bottom = (
                ir.let(e + tolerance - size) for e, size in zip(box.edges[2:], (grid.width, grid.height), strict=True)
            )

            def y_of(row: Expr) -> Expr:
                return grids.in_image(level.value, grid.y + row * grid.step_y)

            first_row = partition_point(0, grid.rows, lambda row: y_of(row) < box.y - tolerance)
            row = ir.variable(first_row + threads.rank % rows_at_once)
            with ir.repeat(row.value < grid.rows, y_of(row.value) <= bottom):
                self._join_range(threads, b, hit, grid.first_row + row.value, (box.x - tolerance, right))
                row.value += rows_at_once
            level.value += threads.size // rows_at_once

    def accumulate(self, threads: ThreadGroup, b: Expr) -> None:
        """Accumulates each set's size, coordinate sums and best score at its root."""
        for hit in threads.strided(self.to_join(b)):
            root = self._root(b, hit)
            with ir.when(root != hit):
                threads.atomic("Add", self.members, (b, root), 1)
                for field in range(4):
                    threads.atomic("Add", self.sums, (b, root, field), self.sums[b, hit, field])
                if self.best:
                    threads.atomic("Max", self.best, (b, root), self.best[b, hit])

    def box(self, b: Expr, hit: Expr) -> Rectangle:
        grid = self._grids[ir.let(self._levels[b, hit])]
        return Rectangle(*map(ir.let, (self._xs[b, hit], self._ys[b, hit], grid.width, grid.height)))

    def _locate(self, global_row: Expr) -> tuple[Expr, Grid, Expr]:
        """The level, the grid and the row within it, for a row that is numbered through all levels."""
        level = self._grids.level_of(global_row, lambda grid: grid.first_row)
        grid = self._grids.read(level)
        return level, grid, ir.let(global_row - grid.first_row)

    def _put(self, b: Expr, hit: Expr, level: Expr, grid: Grid, window: tuple[Expr, Expr]) -> None:
        """Lists a hit as a set of its own."""
        row, column = window
        corner = grid.x + column * grid.step_x, grid.y + row * grid.step_y
        x, y = (ir.let(self._grids.in_image(level, position)) for position in corner)
        self._xs[b, hit], self._ys[b, hit] = x, y
        self._levels[b, hit] = level
        self.parents[b, hit] = hit
        self.members[b, hit] = 1
        for field, value in enumerate((x, y, grid.width, grid.height)):
            self.sums[b, hit, field] = value
        if self.best and self.request.score:
            self.best[b, hit] = _ordered_bits(
                tirx.reinterpret("int32", ir.let(self.request.score(b, grid, row, column)))
            )

    def _join_range(self, threads: ThreadGroup, b: Expr, hit: Expr, global_row: Expr, xs: tuple[Expr, Expr]) -> None:
        """Joins a hit with the later hits of one row whose x lies in a range of at most twice its tolerance.

        Each of those joins its next neighbor unless the gap exceeds the tolerance, and the range can hold only one such
        gap. So it is enough to join the first and the last.
        """
        start, stop = ir.let(tirx.max(self._starts[b, global_row], hit + 1)), ir.let(self._starts[b, global_row + 1])
        first = partition_point(start, stop, lambda other: self._xs[b, other] < xs[0])
        last = ir.let(partition_point(first, stop, lambda other: self._xs[b, other] <= xs[1]) - 1)
        for end in ir.loop(tirx.min(last + 1 - first, 2)):
            self._unite(threads, b, hit, select(end == 0, first, last))

    def _unite(self, threads: ThreadGroup, b: Expr, one: Expr, other: Expr) -> None:
        """Lock-free union: a root only ever gets a lower parent. If another thread gave it one first, this retries."""
        low, high = ir.variable(self._root(b, one)), ir.variable(self._root(b, other))
        with ir.repeat(low.value != high.value):
            parent, child = ir.let(tirx.min(low.value, high.value)), ir.let(tirx.max(low.value, high.value))
            old_parent = threads.compare_and_swap(self.parents, (b, child), child, parent)
            low.value, high.value = parent, select(old_parent == child, parent, old_parent)

    def _root(self, b: Expr, hit: Expr) -> Expr:
        """Find, with path splitting. Any ancestor is a valid parent, so threads may shorten paths concurrently."""
        node = ir.variable(hit)
        parent = ir.variable(self.parents[b, node.value])
        with ir.repeat(parent.value != node.value):
            above = ir.let(self.parents[b, parent.value])
            with ir.when(above != parent.value):
                self.parents[b, node.value] = above
            node.value = parent.value
            parent.value = above
        return ir.let(node.value)


class GroupList:
    """The last step: from the union-find forest to the results. A group is identified by its root."""

    def __init__(self, program: ir.Program, hits: HitList) -> None:
        self._hits = hits
        self._request = request = hits.request
        shape = (request.batch, request.max_hits)
        rows = (request.batch, request.max_output)
        self._roots, self._next = (program.array(name, shape, "int32") for name in ("roots", "next_in_bucket"))
        self._is_kept = program.array("is_kept", shape, "uint8")
        self._buckets = program.array(
            "first_in_bucket", (request.batch, request.max_hits // _HITS_PER_BUCKET + 1), "int32"
        )
        name, dtype = ("scores", "float32") if hits.best else ("neighbors", "int32")
        self._results = {
            "boxes": program.array("boxes", (*rows, 4), "int32"),
            name: program.array(name, rows, dtype),
            "count": program.array("count", (request.batch,), "int32"),
        }

    @property
    def results(self) -> Results:
        return {name: array.tensor for name, array in self._results.items()}

    def report(self, threads: ThreadGroup, b: Expr) -> None:
        hits = self._hits
        buckets = _Buckets(self._request, hits.listed(b))
        for bucket in threads.strided(buckets.side * buckets.side):
            self._buckets[b, bucket] = _NONE
        hits.accumulate(threads, b)
        threads.sync()
        groups = self._list(threads, b, buckets)
        threads.sync()
        at_once = min(threads.size, _BUCKETS_AT_ONCE)
        for task in threads.strided(select(self._request.threshold > 0, groups, 0) * at_once):
            self._drop_absorbed(b, ir.let(self._roots[b, task // at_once]), buckets, task % at_once, at_once)
        threads.sync()
        self._write(threads, b, groups)

    def _mean(self, b: Expr, root: Expr) -> Rectangle:
        """Once a group is listed, its mean has replaced its sums."""
        return Rectangle(*(ir.let(cast(self._hits.sums[b, root, field], "int32")) for field in range(4)))

    def _list(self, threads: ThreadGroup, b: Expr, buckets: "_Buckets") -> Expr:
        """Lists the sets that are large enough, puts each in its bucket, and returns their number."""
        hits = self._hits
        request = self._request

        def is_group(hit: Expr) -> Expr:
            return tirx.all(hits.parents[b, hit] == hit, hits.members[b, hit] > request.threshold)

        def put(hit: Expr, number: Expr) -> None:
            with ir.when(is_group(hit)):
                members = ir.let(hits.members[b, hit])
                dtype = dtype_of(request.grids.scales)
                box = Rectangle(*[ir.let(mean(hits.sums[b, hit, field], members, dtype)) for field in range(4)])
                for field, value in enumerate(box):
                    hits.sums[b, hit, field] = value
                inside = box.clipped(request.width, request.height)
                self._roots[b, number] = hit
                self._is_kept[b, hit] = tirx.min(inside.width, inside.height) > 0
                column, row = buckets.at(box.x, box.y)
                self._next[b, hit] = threads.atomic("Exch", self._buckets, (b, row * buckets.side + column), hit)

        return threads.assign_offsets(ir.let(hits.listed(b)), lambda hit: cast(is_group(hit), "int32"), put)

    def _drop_absorbed(self, b: Expr, root: Expr, buckets: "_Buckets", part: Expr, parts: int) -> None:
        """Drops the groups that this one absorbs, searching one of `parts` parts of the buckets that it covers."""
        outer = self._mean(b, root)
        members = self._hits.members
        edges = outer.widened.edges
        left, top = buckets.at(*edges[:2])
        right, bottom = buckets.at(*edges[2:])
        across = ir.let(right + 1 - left)
        for i in ir.loop(part, across * (bottom + 1 - top), parts):
            other = ir.variable(self._buckets[b, (top + i // across) * buckets.side + left + i % across])
            with ir.repeat(other.value != _NONE):
                inner = self._mean(b, other.value)
                with ir.when(other.value != root, absorbs(outer, members[b, root], inner, members[b, other.value])):
                    self._is_kept[b, other.value] = 0
                other.value = self._next[b, other.value]

    def _write(self, threads: ThreadGroup, b: Expr, groups: Expr) -> None:
        hits = self._hits
        request = self._request
        boxes, confidences, count = self._results.values()

        def write(row: Expr, box: Rectangle, confidence: Expr) -> None:
            confidences[b, row] = confidence
            for field, value in enumerate(box):
                boxes[b, row, field] = value

        def put(group: Expr, row: Expr) -> None:
            root = ir.let(self._roots[b, group])
            with ir.when(self._is_kept[b, root] != 0, row < request.max_output):
                confidence = (
                    tirx.reinterpret("float32", _ordered_bits(hits.best[b, root]))
                    if hits.best
                    else hits.members[b, root]
                )
                write(row, self._mean(b, root).clipped(request.width, request.height), confidence)

        kept = threads.assign_offsets(groups, lambda group: cast(self._is_kept[b, self._roots[b, group]], "int32"), put)
        kept = ir.let(tirx.min(kept, request.max_output))
        for row in threads.strided(request.max_output - kept):
            write(kept + row, Rectangle(0, 0, 0, 0), 0)
        with ir.when(threads.rank == 0):
            reported = select(hits.found(b) > request.max_hits, -hits.found(b), kept)
            count[b] = select(request.is_valid, reported, INVALID_TABLES)


class _Buckets:
    """A uniform grid of `side` x `side` buckets over an image. It is finer where there are more hits."""

    def __init__(self, request: GroupHits, hits: Expr) -> None:
        self.side = ir.let(tirx.max(cast(tirx.sqrt(cast(hits // _HITS_PER_BUCKET, "float64")), "int32"), 1))
        self._sizes = [ir.let(size // self.side + 1) for size in (request.width, request.height)]

    def at(self, *point: Expr) -> list[Expr]:
        """The column and the row of the bucket nearest to a point."""
        return [
            ir.let(tirx.min(tirx.max(p, 0) // size, self.side - 1)) for p, size in zip(point, self._sizes, strict=True)
        ]


def lowest_bit(bits: Expr) -> Expr:
    """The position of the lowest bit that is set in a uint32."""
    return _count_bits(~bits & (bits - cast(1, "uint32")))


def _count_bits(bits: Expr) -> Expr:
    return cast(tirx.popcount(bits), "int32")


def _ordered_bits(bits: Expr) -> Expr:
    """Maps the bits of a float32 to an int32 with the same order. It is its own inverse."""
    return bits ^ (bits >> 31 & 0x7FFF_FFFF)
