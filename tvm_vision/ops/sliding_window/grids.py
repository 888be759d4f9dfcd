"""The sliding windows of an image pyramid: a grid on each level."""

from collections.abc import Callable

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs
from tvm_vision.language.expr import Expr, as_int64, cast, dtype_of, product, select
from tvm_vision.language.search import partition_point
from tvm_vision.tables import Grid, Level

from ..images.pyramid import Pyramid

_MAX_COORDINATE = 1 << 29
"""Grouping adds up to four coordinates in int32."""
_SPARE_PIXELS = 64
"""How far past a row's last window the unused bits of its mask of hits can point."""

_Field = Callable[[Grid], Expr]


@attrs.frozen(eq=False)
class Grids:
    table: te.Tensor
    """A `Grid` for each level."""
    scales: te.Tensor
    """Each level's scale factor: image pixels per level pixel. Boxes are computed in its type."""
    total_rows: Expr
    """The number of rows of windows, over all levels."""

    @classmethod
    def declare(cls, inputs: Inputs, scale_dtype: str) -> "Grids":
        """Declares the fields of an `api.sliding_window.grids.Grids` as the operator's next arguments."""
        table = inputs.tensor("grids", ["level_count", len(Grid._fields)], "int32", "constant")
        grids = cls(table, inputs.tensor("scales", ["level_count"], scale_dtype, "constant"), inputs.count("lines"))
        message = "lines: expected 0 without grids, got {}"
        inputs.require(tirx.any(grids.count > 0, grids.total_rows == 0), message, grids.total_rows)
        inputs.require_rows(grids.count, grids._is_ordinary, "grids: row {} or its scale has a number out of range")
        message = "grids: expected consecutive rows of windows that add up to lines, but not at row {}"
        grids.require_consecutive(
            inputs, lambda grid: grid.first_row, lambda grid: grid.rows, grids.total_rows, message
        )
        return grids

    def require_consecutive(
        self, inputs: Inputs, first_of: _Field, count_of: _Field, total: Expr, message: str
    ) -> None:
        """Requires that the levels' rows, or tiles, are numbered one after another from 0 to `total`."""

        def holds(level: Expr) -> Expr:
            grid = self.unchecked(level)
            following = self.unchecked(tirx.min(level + 1, self.count - 1))
            end = select(level + 1 < self.count, first_of(following), total)
            return tirx.all(first_of(grid) + count_of(grid) == end, tirx.any(level > 0, first_of(grid) == 0))

        inputs.require_rows(self.count, holds, message)

    def require_planned_for(self, inputs: Inputs, pyramid: Pyramid, window: tuple[Expr, Expr]) -> None:
        """Requires that each level is the frame divided by the factor that its boxes are the window multiplied by."""
        height, width = pyramid.image.shape[-3:-1]

        def holds(number: Expr) -> Expr:
            level = Level(*as_int64(pyramid.level(number)))
            grid = self.unchecked(number)
            across = level.width, grid.width, product(width, window[0])
            down = level.height, grid.height, product(height, window[1])
            return tirx.all(_is_rounded_product(*across), _is_rounded_product(*down))

        inputs.require_rows(self.count, holds, "levels: row {} was planned for another frame size or window")

    @property
    def count(self) -> Expr:
        return self.table.shape[0]

    def __getitem__(self, level: Expr) -> Grid:
        return Grid(*(self.table[level, field] for field in range(len(Grid._fields))))

    def unchecked(self, level: Expr) -> Grid:
        """In int64, for a requirement."""
        return Grid(*as_int64(self[level]))

    def read(self, level: Expr) -> Grid:
        return Grid(*map(ir.let, self[level]))

    def level_of(self, number: Expr, first_of: _Field) -> Expr:
        """The level that a row or a tile belongs to, given `first_of`, the index of a level's first one."""
        return ir.let(partition_point(1, self.count, lambda level: first_of(self[level]) <= number) - 1)

    def in_image(self, level: Expr, position: Expr) -> Expr:
        """A level's x or y in the image's pixels."""
        return cast(tirx.nearbyint(cast(position, dtype_of(self.scales)) * self.scales[level]), "int32")

    def _is_ordinary(self, level: Expr) -> Expr:
        """Whether a grid has windows, whose boxes are no smaller than the last level's and cannot overflow."""
        grid = self.unchecked(level)
        previous = self.unchecked(tirx.max(level - 1, 0))
        scale = cast(self.scales[level], "float64")

        def along(origin: Expr, count: Expr, step: Expr, size: Expr, previous_size: Expr) -> Expr:
            extent = cast(tirx.max(origin, 0 - origin) + (count - 1) * step + _SPARE_PIXELS, "float64")
            has_windows = tirx.all(count > 0, step > 0, size > 0, size >= previous_size)
            return tirx.all(has_windows, size <= _MAX_COORDINATE, extent * scale <= _MAX_COORDINATE)

        across = along(grid.x, grid.columns, grid.step_x, grid.width, previous.width)
        down = along(grid.y, grid.rows, grid.step_y, grid.height, previous.height)
        return tirx.all(scale >= 1, across, down)


def _is_rounded_product(a: Expr, b: Expr, exact: Expr) -> Expr:
    """Whether `a * b` could be `exact`, had the two not been rounded to integers."""
    return tirx.all(a * b - exact <= a + b, exact - a * b <= a + b)
