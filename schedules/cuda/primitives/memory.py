"""Atomics, vectorized loads and stores, and cache hints."""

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
_LOAD_VOLATILE = "template <class T> __device__ inline T load_volatile(T* p) { return *(volatile T*)p; }\n"


def atomic(operation: str, target: Expr, value: Expr) -> Expr:
    """`atomicAdd`, `atomicOr` and so on, by the name's suffix. Returns the old value."""
    dtype = dtype_of(target)
    if (operation, dtype) == ("Add", "int64"):
        arguments = tirx.address_of(target), cast(value, dtype)
        return ir.let(cuda_func_call("add_64", *arguments, source_code=_ADD_64, return_type=dtype))
    return ir.let(tirx.call_extern(dtype, f"atomic{operation}", tirx.address_of(target), cast(value, dtype)))


def load_volatile(element: Expr) -> Expr:
    """A load that sees what other blocks of this launch have written by atomics."""
    address = tirx.address_of(element)
    return ir.let(cuda_func_call("load_volatile", address, source_code=_LOAD_VOLATILE, return_type=dtype_of(element)))


def memory_fence() -> None:
    """`__threadfence`: a release before setting a flag, or an acquire after seeing it. Barriers extend its reach."""
    ir.do(tirx.call_extern("void", "__threadfence"))


def store_streaming(target: Expr, value: Expr) -> None:
    """A streaming store (`__stcs`) for large results. It is evicted first, so that inputs stay in the cache."""
    ir.do(tirx.call_extern("void", "__stcs", tirx.address_of(target), cast(value, dtype_of(target))))


def store_through(target: Expr, value: Expr) -> None:
    """A write-through store (`__stwt`). In pinned host memory, it is visible before the kernel ends."""
    ir.do(tirx.call_extern("void", "__stwt", tirx.address_of(target), cast(value, dtype_of(target))))


def load_vector(first: Expr, count: int) -> list[Expr]:
    """A vectorized load of consecutive elements of scratch memory: at most 16 bytes, aligned to their total size."""
    buffer = tirx.decl_buffer([count], dtype_of(first), "together", layout=None)
    ir.alias(buffer, first, alignment=count * bits_of(dtype_of(first)) // 8)
    return [ir.let(buffer[i]) for i in range(count)]


def load_readonly(element: Expr) -> Expr:
    """A read-only load (`__ldg`). The compiler cannot infer that for a raw address."""
    return tirx.call_extern(dtype_of(element), "__ldg", tirx.address_of(element))


def clear(block: Block, first: Expr, count: Expr) -> None:
    """A block-wide memset of `count` elements: 8-byte words, and the unaligned elements before and after them."""
    size = max(bits_of(dtype_of(first)) // 8, 1)
    start = ir.let(ir.address(first))
    per_word = _WORD_BYTES // size
    before = ir.let(tirx.min((_WORD_BYTES - cast(start % _WORD_BYTES, "int32")) % _WORD_BYTES // size, count))
    whole = ir.let((count - before) // per_word)
    words = ir.at_address("words", start + cast(before * size, "uint64"), "uint64")
    unaligned = ir.at_address("odd", start, f"uint{size * 8}")
    for i in block.strided(whole):
        words[i] = 0
    position = ir.let(block.thread + cast(block.thread >= before, "int32") * whole * per_word)
    with ir.when(position < count):
        unaligned[position] = 0


def load_at_byte(first: Expr, offset: Expr) -> Expr:
    """The int32 at a byte offset from an element."""
    start = tirx.address_of(first)
    return cuda_func_call("load_at_byte", start, offset, source_code=_LOAD_AT_BYTE, return_type="int32")
