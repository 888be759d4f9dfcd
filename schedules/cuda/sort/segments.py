"""The input and output of a segmented sort, which every method shares."""

from collections.abc import Callable, Iterator

import attrs
from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast, select
from tvm_vision.ops.sort.keys import last_key


@attrs.frozen(eq=False)
class Segments:
    """`count` rows of `length` items, each sorted independently. With `top_k`, only the first k ranks are output.

    `key_at(row, index)` reads a key. `emit(row, rank, index)` is called once for each rank that is output.
    """

    count: Expr
    length: Expr
    key_at: Callable[[Expr, Expr], Expr]
    key_bits: int
    emit: Callable[[Expr, Expr, Expr], None]
    top_k: Expr | None = None

    @property
    def key_type(self) -> str:
        return f"uint{max(self.key_bits, 32)}"

    @property
    def k(self) -> Expr:
        """How many ranks of each row are output."""
        return self.length if self.top_k is None else self.top_k

    def evaluated(self) -> "Segments":
        """A copy whose sizes are evaluated once, by `ir.host_let`. It compiles faster, but cannot size an array."""
        top_k = None if self.top_k is None else ir.host_let(self.top_k)
        return attrs.evolve(self, count=ir.host_let(self.count), length=ir.host_let(self.length), top_k=top_k)

    def key(self, row: Expr, index: Expr) -> Expr:
        return cast(self.key_at(row, ir.let(index)), self.key_type)

    def items(
        self, row: Expr, start: Expr, stop: Expr, step: Expr, in_flight: int, index_of: Callable[[Expr], Expr] = ir.let
    ) -> Iterator[tuple[Expr, Expr]]:
        """A loop over the key and the index at `index_of(i)`, for i in a range, which loads `in_flight` keys at a time.

        It may run past the end of the row. Those items have the last key, and so follow all others.
        """
        keys = ir.local("keys", in_flight, self.key_type)
        step = ir.let(step)
        for base in ir.loop(start, stop, step * in_flight):
            for i in ir.unroll(in_flight):
                keys[i] = self.key(row, tirx.min(index_of(base + i * step), self.length - 1))
            for i in ir.unroll(in_flight):
                index = ir.let(index_of(base + i * step))
                yield ir.let(select(index < self.length, keys[i], last_key(self.key_type))), index

    def emit_if_in_top_k(self, row: Expr, rank: Expr, index: Expr) -> None:
        with ir.when(True if self.top_k is None else rank < self.top_k):
            self.emit(row, rank, index)
