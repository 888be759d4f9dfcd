"""The windows of a whole pyramid: a grid on each level."""

from collections.abc import Callable

import attrs
from tvm import te, tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs
from tvm_vision.language.expr import Expr, cast, dtype_of
from tvm_vision.language.teams import bisect
from tvm_vision.tables import Grid


@attrs.frozen(eq=False)
class Grids:
    table: te.Tensor
    """A `Grid` for each level."""
    scales: te.Tensor
    """For each level, how many of the image's pixels one of its own stands for. Boxes are worked out in its type."""
    lines: Expr

    @classmethod
    def declare(cls, inputs: Inputs, scale_dtype: str) -> "Grids":
        """Takes the fields of an `api.plans.grids.Grids` as the operator's next arguments."""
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
        """In a program, the level of a line or a tile, given how to tell a level's first."""
        return ir.let(bisect(1, self.count, lambda level: first_of(self[level]) > number) - 1)

    def in_image(self, level: Expr, position: Expr) -> Expr:
        """A level's x or y in the image's pixels."""
        return cast(tirx.nearbyint(cast(position, dtype_of(self.scales)) * self.scales[level]), "int32")
