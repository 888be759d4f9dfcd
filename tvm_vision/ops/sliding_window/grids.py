"""The sliding windows of an image pyramid: a grid on each level."""

from collections.abc import Callable

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs
from tvm_vision.language.expr import Expr, cast, dtype_of
from tvm_vision.language.search import partition_point
from tvm_vision.tables import Grid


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
        return cls(table, inputs.tensor("scales", ["level_count"], scale_dtype, "constant"), inputs.count("lines"))

    @property
    def count(self) -> Expr:
        return self.table.shape[0]

    def __getitem__(self, level: Expr) -> Grid:
        return Grid(*(self.table[level, field] for field in range(len(Grid._fields))))

    def read(self, level: Expr) -> Grid:
        return Grid(*map(ir.let, self[level]))

    def level_of(self, number: Expr, first_of: Callable[[Grid], Expr]) -> Expr:
        """The level that a row or a tile belongs to, given `first_of`, the index of a level's first one."""
        return ir.let(partition_point(1, self.count, lambda level: first_of(self[level]) <= number) - 1)

    def in_image(self, level: Expr, position: Expr) -> Expr:
        """A level's x or y in the image's pixels."""
        return cast(tirx.nearbyint(cast(position, dtype_of(self.scales)) * self.scales[level]), "int32")
