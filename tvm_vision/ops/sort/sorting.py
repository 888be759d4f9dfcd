"""argsort, sort and topk."""

from collections.abc import Sequence

import attrs
from tvm import te

from tvm_vision.language.definition import Inputs, Request, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, dtype_of, select, unravel
from tvm_vision.language.stages import stored

from .keys import ascending_key, last_key, precedes


@attrs.frozen(eq=False)
class Sort(Request[list[te.Tensor]]):
    """Each payload, reordered along `axis` by ascending key and then by index.

    Keys and payloads share one shape. With `top_k`, at most the length of that axis, the results stop there.
    """

    keys: te.Tensor
    payloads: list[te.Tensor]
    axis: int
    top_k: Expr | None = None

    @property
    def length(self) -> Expr:
        return self.keys.shape[self.axis]

    @property
    def rows(self) -> Expr:
        """The number of independent sequences to sort."""
        count = cast(1, "int32")
        for extent in self._across:
            count *= extent
        return count

    @property
    def result_shape(self) -> list[Expr]:
        across = self._across
        return [*across[: self.axis], self.length if self.top_k is None else self.top_k, *across[self.axis :]]

    def position(self, row: Expr, i: Expr) -> tuple[Expr, ...]:
        """Where item `i` of a row is, as an index into the keys."""
        indices = unravel(row, self._across)
        return *indices[: self.axis], i, *indices[self.axis :]

    def compute(self, schedule: Schedule) -> list[te.Tensor]:
        """A rank sort: an item's rank is the number of items that precede it, which takes quadratic time."""
        other, item = (te.reduce_axis((0, self.length), name) for name in ("other", "item"))

        def along(index: Sequence[Expr], i: Expr) -> tuple[Expr, ...]:
            return *index[: self.axis], i, *index[self.axis + 1 :]

        def rank(*index: Expr) -> Expr:
            is_before = precedes(keys[along(index, other)], other, keys[index], index[self.axis])
            return te.sum(cast(is_before, "int32"), other)

        def item_of_rank(*index: Expr) -> Expr:
            return te.sum(select(ranks[along(index, item)] == index[self.axis], cast(item, "int32"), 0), item)

        def reordered(payload: te.Tensor) -> te.Tensor:
            return te.compute(order.shape, lambda *index: payload[along(index, order[index])], f"sorted_{payload.name}")

        keys = stored(self.keys)
        ranks = te.compute(keys.shape, rank, "ranks")
        order = te.compute(self.result_shape, item_of_rank, "order")
        return [reordered(payload) for payload in self.payloads]

    @property
    def _across(self) -> list[Expr]:
        return [extent for axis, extent in enumerate(self.keys.shape) if axis != self.axis]


@register
def argsort(
    inputs: Inputs, schedule: Schedule, *, dtype: str = "float32", index_dtype: str = "int64", rank: int = 2
) -> Results:
    x, axis = _declare(inputs, dtype, rank)
    keys = sort_keys(x, inputs.scalar("descending", "int32"))
    (indices,) = schedule(Sort(keys, [positions_along(x, axis, index_dtype)], axis))
    return {"indices": indices}


@register
def sort(
    inputs: Inputs, schedule: Schedule, *, dtype: str = "float32", index_dtype: str = "int64", rank: int = 2
) -> Results:
    x, axis = _declare(inputs, dtype, rank)
    keys = sort_keys(x, inputs.scalar("descending", "int32"))
    values, indices = schedule(Sort(keys, [x, positions_along(x, axis, index_dtype)], axis))
    return {"values": values, "indices": indices}


@register
def topk(
    inputs: Inputs, schedule: Schedule, *, dtype: str = "float32", index_dtype: str = "int64", rank: int = 2
) -> Results:
    x, axis = _declare(inputs, dtype, rank)
    k = inputs.count("k", at_most=x.shape[axis])
    keys = sort_keys(x, inputs.scalar("largest", "int32"))
    values, indices = schedule(Sort(keys, [x, positions_along(x, axis, index_dtype)], axis, top_k=k))
    return {"values": values, "indices": indices}


def _declare(inputs: Inputs, dtype: str, rank: int) -> tuple[te.Tensor, int]:
    """The input and its sorted axis. Any rank and axis can be reshaped to one of these three forms."""
    shape = {1: ["length"], 2: ["rows", "length"], 3: ["rows", "length", "columns"]}[rank]
    return inputs.tensor("x", shape, dtype), shape.index("length")


def sort_keys(x: te.Tensor, descending: Expr) -> te.Tensor:
    def key(*index: Expr) -> Expr:
        ascending = ascending_key(x[index])
        return ascending ^ select(descending != 0, last_key(dtype_of(ascending)), 0)

    return te.compute(x.shape, key, "keys")


def positions_along(x: te.Tensor, axis: int, dtype: str) -> te.Tensor:
    return te.compute(x.shape, lambda *index: cast(index[axis], dtype), "positions")
