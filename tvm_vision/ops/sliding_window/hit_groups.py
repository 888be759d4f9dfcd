"""Grouping a detector's hits as OpenCV does, in time about linear in their number.

Hits are listed by level, row and column, so those that are similar to one lie in short runs of a few lines, which
bisection finds. They are joined in a union-find forest, whose roots are the groups' first hits. To find the groups
that others swallow, each is filed under the patch of the image that holds its corner.

Each step is written for a `Team`, and gives the same result whatever the order of the team's threads.
"""

from collections.abc import Callable

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Request, Results, Schedule
from tvm_vision.language.expr import Expr, cast, dtype_of, select
from tvm_vision.language.teams import Team, bisect
from tvm_vision.tables import Grid

from .grids import Grids
from .grouping import Rectangle, mean, swallows

WORD = 32
_ROWS_AT_ONCE = 4
_PATCHES_AT_ONCE = 8
_HITS_IN_A_PATCH = 8
_NONE = -1


@attrs.frozen(eq=False)
class GroupHits(Request[Results]):
    """For each image, the connected sets of more than `threshold` similar hits, in the order of their first hits.

    The results are `boxes` [B, max_output, 4], each the mean of its set, clipped to the image; `scores`, the best
    of each set, or `neighbors`, their sizes, if hits have no score; and `count` [B]. Later rows hold 0. A group that
    another one swallows, or that lies outside the image, is left out. With a threshold of 0 each hit is a group, and
    none is swallowed. An image with more than `max_hits` hits gets no rows, and minus their number for a count.
    """

    batch: Expr
    width: Expr
    height: Expr
    grids: Grids
    word: Callable[[Expr, Grid, Expr, Expr], Expr]
    """`word(b, grid, row, k)`, in a program, is a uint32 with a bit for each hit from column `k * WORD` on."""
    score: Callable[[Expr, Grid, Expr, Expr], Expr] | None
    """`score(b, grid, row, column)`"""
    threshold: Expr
    max_hits: Expr
    max_output: Expr

    def compute(self, schedule: Schedule) -> Results:
        with ir.Program("group_hits") as program:
            hits, team = HitList(program, self), Team()
            groups = GroupList(program, hits)
            for b in schedule.each(self.batch):
                for line in ir.loop(self.grids.lines):
                    hits.count_line(team, b, line)
                hits.place_lines(team, b)
                for line in ir.loop(self.grids.lines):
                    hits.list_line(team, b, line)
                for hit in ir.loop(hits.to_join(b)):
                    hits.join(team, b, hit)
                groups.report(team, b)
        return groups.results


class HitList:
    """Each image's hits, in order. The steps that take a team are run one after another, as they stand here."""

    def __init__(self, program: ir.Program, request: GroupHits) -> None:
        self.request, self._grids, shape = request, request.grids, (request.batch, request.max_hits)
        self._starts = program.array("line_starts", (request.batch, self._grids.lines + 1), "int32")
        self._xs, self._ys, self._levels, self.parents, self.members = (
            program.array(name, shape, "int32") for name in ("hit_xs", "hit_ys", "hit_levels", "parents", "members")
        )
        self.sums = program.array("box_sums", (*shape, 4), "int64")
        self.best = program.array("best_scores", shape, "int32") if request.score else None

    def found(self, b: Expr) -> Expr:
        return self._starts[b, self._grids.lines]

    def listed(self, b: Expr) -> Expr:
        return select(self.found(b) > self.request.max_hits, 0, self.found(b))

    def to_join(self, b: Expr) -> Expr:
        return select(self.request.threshold > 0, self.listed(b), 0)

    def count_line(self, team: Team, b: Expr, line: Expr) -> None:
        (_, grid, row), own = self._locate(line), ir.variable(0)
        for k in team.share(tirx.ceildiv(grid.columns, WORD)):
            own.value += _count_bits(self.request.word(b, grid, row, k))
        _, total = team.scan(own.value)
        with ir.when(team.member == 0):
            self._starts[b, line] = total

    def place_lines(self, team: Team, b: Expr) -> None:
        """Turns each line's count into the number of its first hit."""

        def put(line: Expr, start: Expr) -> None:
            self._starts[b, line] = start

        total = team.lay_out(self._grids.lines, lambda line: self._starts[b, line], put)
        with ir.when(team.member == 0):
            put(self._grids.lines, total)

    def list_line(self, team: Team, b: Expr, line: Expr) -> None:
        start = ir.variable(self._starts[b, line])
        with ir.when(start.value < tirx.min(self._starts[b, line + 1], self.listed(b))):
            level, grid, row = self._locate(line)
            words = ir.let(tirx.ceildiv(grid.columns, WORD))
            for first in ir.loop(0, words, team.size):
                k, bits = ir.let(first + team.member), ir.variable(0, "uint32")
                with ir.when(k < words):
                    bits.value = self.request.word(b, grid, row, k)
                before, total = team.scan(_count_bits(bits.value))
                for i in ir.loop(_count_bits(bits.value)):
                    column = ir.let(k * WORD + lowest_bit(bits.value))
                    self._put(b, ir.let(start.value + before + i), level, grid, (row, column))
                    bits.value &= bits.value - cast(1, "uint32")
                start.value += total

    def join(self, team: Team, b: Expr, hit: Expr) -> None:
        """Joins a hit with the later ones that are similar to it. None of those is smaller, so its own reach holds."""
        grids, box, rows_at_once = self._grids, self.box(b, hit), min(team.size, _ROWS_AT_ONCE)
        reach, level = ir.let(box.reach), ir.variable(self._levels[b, hit] + team.member // rows_at_once)
        is_alike = grids[tirx.min(level.value, grids.count - 1)].width <= box.width + 2 * reach
        with ir.repeat(level.value < grids.count, is_alike):
            grid = grids.read(level.value)
            right, bottom = (
                ir.let(e + reach - size) for e, size in zip(box.edges[2:], (grid.width, grid.height), strict=True)
            )

            def y_of(row: Expr) -> Expr:
                return grids.in_image(level.value, grid.y + row * grid.step_y)

            row = ir.variable(bisect(0, grid.rows, lambda row: y_of(row) >= box.y - reach) + team.member % rows_at_once)
            with ir.repeat(row.value < grid.rows, y_of(row.value) <= bottom):
                self._join_run(team, b, hit, grid.line + row.value, (box.x - reach, right))
                row.value += rows_at_once
            level.value += team.size // rows_at_once

    def add_up(self, team: Team, b: Expr) -> None:
        """Leaves each set's size, sums and best score at its root."""
        for hit in team.share(self.to_join(b)):
            root = self._root(b, hit)
            with ir.when(root != hit):
                team.update("Add", self.members, (b, root), 1)
                for field in range(4):
                    team.update("Add", self.sums, (b, root, field), self.sums[b, hit, field])
                if self.best:
                    team.update("Max", self.best, (b, root), self.best[b, hit])

    def box(self, b: Expr, hit: Expr) -> Rectangle:
        grid = self._grids[ir.let(self._levels[b, hit])]
        return Rectangle(*map(ir.let, (self._xs[b, hit], self._ys[b, hit], grid.width, grid.height)))

    def _locate(self, line: Expr) -> tuple[Expr, Grid, Expr]:
        """A line's level, grid and row."""
        level = self._grids.level_of(line, lambda grid: grid.line)
        grid = self._grids.read(level)
        return level, grid, ir.let(line - grid.line)

    def _put(self, b: Expr, hit: Expr, level: Expr, grid: Grid, window: tuple[Expr, Expr]) -> None:
        """Lists a hit as a set of its own."""
        row, column = window
        corner = grid.x + column * grid.step_x, grid.y + row * grid.step_y
        x, y = (ir.let(self._grids.in_image(level, position)) for position in corner)
        self._xs[b, hit], self._ys[b, hit], self._levels[b, hit] = x, y, level
        self.parents[b, hit], self.members[b, hit] = hit, 1
        for field, value in enumerate((x, y, grid.width, grid.height)):
            self.sums[b, hit, field] = value
        if self.best and self.request.score:
            self.best[b, hit] = _reordered(tirx.reinterpret("int32", ir.let(self.request.score(b, grid, row, column))))

    def _join_run(self, team: Team, b: Expr, hit: Expr, line: Expr, xs: tuple[Expr, Expr]) -> None:
        """Joins a hit with the later ones of a line whose x lies in a range of at most twice its reach.

        Each of those joins its next neighbour unless that is out of reach, and the range has room for only one such
        gap. So it is enough to join the first and the last.
        """
        start, stop = ir.let(tirx.max(self._starts[b, line], hit + 1)), ir.let(self._starts[b, line + 1])
        first = bisect(start, stop, lambda other: self._xs[b, other] >= xs[0])
        last = ir.let(bisect(first, stop, lambda other: self._xs[b, other] > xs[1]) - 1)
        for end in ir.loop(tirx.min(last + 1 - first, 2)):
            self._unite(team, b, hit, select(end == 0, first, last))

    def _unite(self, team: Team, b: Expr, one: Expr, other: Expr) -> None:
        """A root only ever gets a lower parent. If another thread gave it one first, this goes on from there."""
        low, high = ir.variable(self._root(b, one)), ir.variable(self._root(b, other))
        with ir.repeat(low.value != high.value):
            parent, child = ir.let(tirx.min(low.value, high.value)), ir.let(tirx.max(low.value, high.value))
            held = team.replace(self.parents, (b, child), child, parent)
            low.value, high.value = parent, select(held == child, parent, held)

    def _root(self, b: Expr, hit: Expr) -> Expr:
        """Shortens the path on the way. Any ancestor will do for a parent, so threads may do that at the same time."""
        node = ir.variable(hit)
        parent = ir.variable(self.parents[b, node.value])
        with ir.repeat(parent.value != node.value):
            above = ir.let(self.parents[b, parent.value])
            with ir.when(above != parent.value):
                self.parents[b, node.value] = above
            node.value, parent.value = parent.value, above
        return ir.let(node.value)


class GroupList:
    """The last step: from joined hits to the results. A group goes by the number of its root."""

    def __init__(self, program: ir.Program, hits: HitList) -> None:
        self._hits, self._request = hits, (request := hits.request)
        shape, rows = (request.batch, request.max_hits), (request.batch, request.max_output)
        self._roots, self._next = (program.array(name, shape, "int32") for name in ("roots", "next_in_patch"))
        self._is_kept = program.array("is_kept", shape, "uint8")
        self._patches = program.array(
            "first_in_patch", (request.batch, request.max_hits // _HITS_IN_A_PATCH + 1), "int32"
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

    def report(self, team: Team, b: Expr) -> None:
        hits = self._hits
        patches = _Patches(self._request, hits.listed(b))
        for patch in team.share(patches.side * patches.side):
            self._patches[b, patch] = _NONE
        hits.add_up(team, b)
        team.sync()
        groups = self._list(team, b, patches)
        team.sync()
        at_once = min(team.size, _PATCHES_AT_ONCE)
        for job in team.share(select(self._request.threshold > 0, groups, 0) * at_once):
            self._swallow(b, ir.let(self._roots[b, job // at_once]), patches, job % at_once, at_once)
        team.sync()
        self._write(team, b, groups)

    def _mean(self, b: Expr, root: Expr) -> Rectangle:
        """Once a group is listed, its mean stands in place of its sums."""
        return Rectangle(*(ir.let(cast(self._hits.sums[b, root, field], "int32")) for field in range(4)))

    def _list(self, team: Team, b: Expr, patches: "_Patches") -> Expr:
        """Lists and files the sets that are large enough, and returns their number."""
        hits, request = self._hits, self._request

        def is_group(hit: Expr) -> Expr:
            return tirx.all(hits.parents[b, hit] == hit, hits.members[b, hit] > request.threshold)

        def put(hit: Expr, number: Expr) -> None:
            with ir.when(is_group(hit)):
                members, dtype = ir.let(hits.members[b, hit]), dtype_of(request.grids.scales)
                box = Rectangle(*[ir.let(mean(hits.sums[b, hit, field], members, dtype)) for field in range(4)])
                for field, value in enumerate(box):
                    hits.sums[b, hit, field] = value
                inside = box.clipped(request.width, request.height)
                self._roots[b, number], self._is_kept[b, hit] = hit, tirx.min(inside.width, inside.height) > 0
                column, row = patches.at(box.x, box.y)
                self._next[b, hit] = team.update("Exch", self._patches, (b, row * patches.side + column), hit)

        return team.lay_out(ir.let(hits.listed(b)), lambda hit: cast(is_group(hit), "int32"), put)

    def _swallow(self, b: Expr, root: Expr, patches: "_Patches", part: Expr, parts: int) -> None:
        """Drops the groups that one swallows, from a part of the patches that it covers."""
        outer, members = self._mean(b, root), self._hits.members
        edges = outer.widened.edges
        (left, top), (right, bottom) = patches.at(*edges[:2]), patches.at(*edges[2:])
        across = ir.let(right + 1 - left)
        for i in ir.loop(part, across * (bottom + 1 - top), parts):
            other = ir.variable(self._patches[b, (top + i // across) * patches.side + left + i % across])
            with ir.repeat(other.value != _NONE):
                inner = self._mean(b, other.value)
                with ir.when(other.value != root, swallows(outer, members[b, root], inner, members[b, other.value])):
                    self._is_kept[b, other.value] = 0
                other.value = self._next[b, other.value]

    def _write(self, team: Team, b: Expr, groups: Expr) -> None:
        hits, request, (boxes, merits, count) = self._hits, self._request, self._results.values()

        def write(row: Expr, box: Rectangle, merit: Expr) -> None:
            merits[b, row] = merit
            for field, value in enumerate(box):
                boxes[b, row, field] = value

        def put(group: Expr, row: Expr) -> None:
            root = ir.let(self._roots[b, group])
            with ir.when(self._is_kept[b, root] != 0, row < request.max_output):
                merit = (
                    tirx.reinterpret("float32", _reordered(hits.best[b, root])) if hits.best else hits.members[b, root]
                )
                write(row, self._mean(b, root).clipped(request.width, request.height), merit)

        kept = team.lay_out(groups, lambda group: cast(self._is_kept[b, self._roots[b, group]], "int32"), put)
        kept = ir.let(tirx.min(kept, request.max_output))
        for row in team.share(request.max_output - kept):
            write(kept + row, Rectangle(0, 0, 0, 0), 0)
        with ir.when(team.member == 0):
            count[b] = select(hits.found(b) > request.max_hits, -hits.found(b), kept)


class _Patches:
    """An image, cut into `side` x `side` patches. There are more of them where there are more hits."""

    def __init__(self, request: GroupHits, hits: Expr) -> None:
        self.side = ir.let(tirx.max(cast(tirx.sqrt(cast(hits // _HITS_IN_A_PATCH, "float64")), "int32"), 1))
        self._sizes = [ir.let(size // self.side + 1) for size in (request.width, request.height)]

    def at(self, *point: Expr) -> list[Expr]:
        """The column and the row of the patch that is nearest to a point."""
        return [
            ir.let(tirx.min(tirx.max(p, 0) // size, self.side - 1)) for p, size in zip(point, self._sizes, strict=True)
        ]


def lowest_bit(bits: Expr) -> Expr:
    """The position of the lowest bit that is set in a uint32."""
    return _count_bits(~bits & (bits - cast(1, "uint32")))


def _count_bits(bits: Expr) -> Expr:
    return cast(tirx.popcount(bits), "int32")


def _reordered(bits: Expr) -> Expr:
    """From the bits of a float32 to an int32 with the same order, and back."""
    return bits ^ (bits >> 31 & 0x7FFF_FFFF)
