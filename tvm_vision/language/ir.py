"""A thin layer over TVM's IR builder, so that a program reads like the code it generates.

Python runs once, while the IR is being built. These helpers emit the statements that run later:

    total = ir.variable(0)                  # int total = 0;
    for i in ir.loop(n):                    # for (int i = 0; i < n; ++i) {
        item = ir.let(values[i])            #     int item = values[i];
        with ir.when(item > 0):             #     if (item > 0)
            total.value += item             #         total += item;

An expression is a formula, evaluated again wherever it is used. `let` evaluates it once and keeps the value.
The host side of a CUDA program has `when`, `cases`, `host_let` and `host_loop`, but no variables.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from tvm import te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from .expr import Expr, as_expr, bits_of, cast, dtype_of
from .stages import inline_stages

Shape = Sequence[Expr]


class Array:
    """Memory that a program indexes by dimension. Stored values are converted to its type."""

    tensor: te.Tensor
    """For an array of a finished `Program`: how later stages refer to it."""

    def __init__(self, buffer: tirx.Buffer, shape: Shape) -> None:
        self.buffer = buffer
        self.shape = tuple(shape)
        self.dtype = str(buffer.ty.dtype)

    def __getitem__(self, index: Any) -> Expr:
        return tirx.BufferLoad(self.buffer, self._position(index))

    def __setitem__(self, index: Any, value: Expr) -> None:
        T.buffer_store(self.buffer, cast(value, self.dtype), self._position(index))

    def _position(self, index: Any) -> list[Expr]:
        indices = [cast(i, "int32") for i in (index if isinstance(index, tuple) else (index,))]
        if len(indices) != len(self.shape):
            raise IndexError(f"{len(indices)} indices for an array of {len(self.shape)} dimensions")
        if len(self.buffer.ty.shape) == len(indices):
            return indices
        flat = indices[0]
        for i, extent in zip(indices[1:], self.shape[1:], strict=True):
            flat = flat * extent + i
        return [flat]


class Variable:
    """A scalar that can be assigned to, through `value`."""

    def __init__(self, dtype: str) -> None:
        self._memory = local("var", 1, dtype)

    @property
    def value(self) -> Expr:
        return self._memory[0]

    @value.setter
    def value(self, value: Expr) -> None:
        self._memory[0] = value


def variable(initial: Expr, dtype: str | None = None) -> Variable:
    result = Variable(dtype or dtype_of(initial))
    result.value = initial
    return result


def let(value: Expr) -> Expr:
    """Evaluates an expression here, once, and returns a read of the result."""
    value = as_expr(value)
    if isinstance(value, tirx.IntImm | tirx.Var):
        return value
    # TVM would paste the formula of a `Bind` into all its uses, and then take many seconds to simplify them.
    return variable(value).value


def host_let(size: Expr) -> Expr:
    """`let` for the host side, of a size or a condition. TVM would simplify the formula anew wherever it is used."""
    size = as_expr(size)
    if isinstance(size, tirx.IntImm | tirx.Var):
        return size
    # TVM's simplifier inlines a signed binding, but leaves an unsigned one alone.
    dtype = dtype_of(size)
    if dtype != "int64":
        return cast(T.Bind(cast(size, "uint32")), dtype)
    # TVM's runtime cannot pass a uint64 to a kernel, so the result is made of two halves.
    bits = T.Bind(cast(size, "uint64"))
    high, low = (cast(T.Bind(cast(half, "uint32")), "int64") for half in (bits >> 32, bits))
    return (high << 32) + low


def local(name: str, shape: int | Sequence[int], dtype: str) -> Array:
    """An array private to the thread. On a GPU it stays in registers if only `unroll` loops index it."""
    return allocate(name, shape, dtype, "local")


def allocate(name: str, shape: int | Sequence[int], dtype: str, scope: str) -> Array:
    # The buffer is flat because TVM trims each dimension to the part in use, padding included.
    shape = (shape,) if isinstance(shape, int) else shape
    buffer = T.alloc_buffer((math.prod(shape),), dtype, scope=scope, layout=None)
    return Array(IRBuilder.name(name, buffer), shape)


def alias(buffer: tirx.Buffer, start: Expr, alignment: int = 0) -> None:
    """Makes `buffer` a view of the memory at the element `start`. The CUDA compiler may assume its `alignment`."""
    address = tirx.address_of(start)
    if alignment:
        address = tirx.call_extern("handle", "__builtin_assume_aligned", address, alignment)
    include(tirx.DeclBuffer(buffer, data=T.Bind(tirx.reinterpret(buffer.data.ty, address))))


def address(element: Expr) -> Expr:
    """The address of an element of an array or argument, as a uint64. It has to be assigned directly to a variable.

    In a bfloat16 array, only the first element's address is available on every target.
    """
    return tirx.call_intrin("uint64", "tirx.address_of", as_expr(element))


def at_address(name: str, start: Expr, dtype: str) -> Array:
    """A flat view of the memory at an `address`, which has to be aligned for `dtype`."""
    buffer = tirx.decl_buffer([2**31 - 1], dtype, name, data_alignment=bits_of(dtype) // 8, layout=None)
    include(tirx.DeclBuffer(buffer, data=T.Bind(tirx.reinterpret(buffer.data.ty, start))))
    return Array(buffer, buffer.ty.shape)


def include(statement: tirx.Stmt) -> None:
    T.add_to_parent(statement)


@contextmanager
def aside() -> Iterator[IRBuilder]:
    """Collects statements without adding them to the program. The builder's `get` returns them, for `include`."""
    # A builder needs a scope to put statements in. No pass knows this attribute.
    with IRBuilder() as builder, T.attr(tirx.const(0), "aside", 0):
        yield builder


def do(call: Expr) -> None:
    """Evaluates a call for its side effect."""
    T.evaluate(call)


@contextmanager
def when(*conditions: Expr) -> Iterator[None]:
    """Runs the body if all conditions hold. Each is evaluated only if those before it hold."""
    with ExitStack() as frames:
        for condition in conditions:
            frames.enter_context(T.If(as_expr(condition)))
            frames.enter_context(T.Then())
        yield


@contextmanager
def cases() -> Iterator[Callable[..., Any]]:
    """An if/elif/else chain. It yields `case`, for `with case(condition):` and a last `with case():`."""
    with ExitStack() as chain:

        @contextmanager
        def case(condition: Expr = None) -> Iterator[None]:
            if condition is None:
                yield
                return
            chain.enter_context(T.If(as_expr(condition)))
            with T.Then():
                yield
            chain.enter_context(T.Else())
            do(0)

        yield case


def choose(index: Expr, choices: Sequence[Sequence[Expr]]) -> list[Expr]:
    """Evaluates `choices[index]` here, once. An index out of range takes the first."""
    chosen = [variable(value) for value in choices[0]]
    for number, values in enumerate(choices[1:], 1):
        with when(index == number):
            for target, value in zip(chosen, values, strict=True):
                target.value = value
    return [target.value for target in chosen]


def loop(start: Expr, stop: Expr = None, step: Expr = 1) -> Iterator[Expr]:
    """A serial loop like `range`, with a positive step. The bounds are evaluated once."""
    start, stop = (0, start) if stop is None else (start, stop)
    start = let(start)
    with T.serial(0, let(tirx.ceildiv(as_expr(stop) - start, step))) as i:
        yield start + i * step


def host_loop(count: Expr) -> Iterator[Expr]:
    """A loop around kernel launches, where `loop` cannot be used because it keeps its bounds in variables."""
    with T.serial(0, count) as i:
        yield i


def unroll(count: int) -> Iterator[Expr]:
    """A fully unrolled loop."""
    with T.unroll(0, count) as i:
        yield i


def parallel(count: Expr) -> Iterator[Expr]:
    """A loop whose iterations are distributed over CPU threads."""
    with T.parallel(0, count) as i:
        yield i


@contextmanager
def repeat(*conditions: Expr) -> Iterator[None]:
    """A while loop: runs the body as long as all conditions hold."""
    with T.While(tirx.all(*conditions)):
        yield


class Program:
    """One stage of an operator, written as statements in a `with` block.

    The statements may read any `te.Tensor`; elementwise stages are inlined where they are read. They write to the
    program's arrays. Those that the operator does not return are placed in its scratch memory.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._arrays: list[Array] = []
        self._frames = ExitStack()

    def array(self, name: str, shape: Shape, dtype: str) -> Array:
        extents = [cast(extent, "int32") for extent in shape]
        self._arrays.append(Array(tirx.decl_buffer(extents, dtype, name, layout=None), extents))
        return self._arrays[-1]

    def __enter__(self) -> Self:
        self._builder = self._frames.enter_context(aside())
        return self

    def __exit__(self, *error: Any) -> None:
        self._frames.__exit__(*error)
        if error[0] is not None:
            return
        body, inputs = inline_stages(self._builder.get())
        buffers = [array.buffer for array in self._arrays]
        shapes = [array.shape for array in self._arrays]
        stage = te.extern(shapes, inputs, lambda *_: body, name=self._name, out_buffers=buffers)
        for array, tensor in zip(self._arrays, stage if len(buffers) > 1 else [stage], strict=True):
            array.tensor = tensor
