"""Atomic updates, wide loads and stores, and those that steer the cache."""

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, bits_of, cast, dtype_of

from .launch import Block

_WORD_BYTES = 8

_ADD_64 = (
    "__device__ inline long long add_64(void* p, unsigned long long n) { return atomicAdd((decltype(&n))p, n); }\n"
)
_LOAD_AT_BYTE = (
    "__device__ inline int load_at_byte(const void* p, int n) { return *(const int*)((const char*)p + n); }\n"
)


def atomic(operation: str, target: Expr, value: Expr) -> Expr:
    """Applies "Add", "Or" or the like to an element that other threads may be updating, and returns what it held."""
    dtype = dtype_of(target)
    if (operation, dtype) == ("Add", "int64"):
        arguments = tirx.address_of(target), cast(value, dtype)
        return ir.let(cuda_func_call("add_64", *arguments, source_code=_ADD_64, return_type=dtype))
    return ir.let(tirx.call_extern(dtype, f"atomic{operation}", tirx.address_of(target), cast(value, dtype)))


def stream_out(target: Expr, value: Expr) -> None:
    """Stores to an element of a large result, and marks it to be evicted first, so that inputs stay in the cache."""
    ir.do(tirx.call_extern("void", "__stcs", tirx.address_of(target), cast(value, dtype_of(target))))


def write_through(target: Expr, value: Expr) -> None:
    """Stores to an element that may be in the host's memory, where it then shows before the kernel has ended."""
    ir.do(tirx.call_extern("void", "__stwt", tirx.address_of(target), cast(value, dtype_of(target))))


def load_together(first: Expr, count: int) -> list[Expr]:
    """Neighbouring elements of scratch memory, in one load. They fill at most 16 bytes, and are aligned to match."""
    buffer = tirx.decl_buffer([count], dtype_of(first), "together", layout=None)
    ir.alias(buffer, first, alignment=count * bits_of(dtype_of(first)) // 8)
    return [ir.let(buffer[i]) for i in range(count)]


def load_unchanging(element: Expr) -> Expr:
    """An element of global memory that the kernel never writes, which a compiler cannot tell from a bare address."""
    return tirx.call_extern(dtype_of(element), "__ldg", tirx.address_of(element))


def clear(block: Block, first: Expr, count: Expr) -> None:
    """A block zeroes `count` elements from `first` on: whole words, and the odd elements before and after them."""
    size, start = max(bits_of(dtype_of(first)) // 8, 1), ir.let(ir.address(first))
    per_word = _WORD_BYTES // size
    before = ir.let(tirx.min((_WORD_BYTES - cast(start % _WORD_BYTES, "int32")) % _WORD_BYTES // size, count))
    whole = ir.let((count - before) // per_word)
    words = ir.at_address("words", start + cast(before * size, "uint64"), "uint64")
    odd = ir.at_address("odd", start, f"uint{size * 8}")
    for i in block.share(whole):
        words[i] = 0
    position = ir.let(block.thread + cast(block.thread >= before, "int32") * whole * per_word)
    with ir.when(position < count):
        odd[position] = 0


def load_at_byte(first: Expr, offset: Expr) -> Expr:
    """The int32 that lies so many bytes after an element."""
    start = tirx.address_of(first)
    return cuda_func_call("load_at_byte", start, offset, source_code=_LOAD_AT_BYTE, return_type="int32")
