"""Bit masks over the lanes of a warp, or over 32 boxes."""

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, as_expr, bits_of, cast, dtype_of

from .launch import WARP

_AND = '__device__ inline int opaque_and(int a, int b) { asm("and.b32 %0, %0, %1;" : "+r"(a) : "r"(b)); return a; }\n'


def bit(position: Expr) -> Expr:
    return cast(1, "uint32") << cast(position, "uint32")


def bits_below(position: Expr) -> Expr:
    return bit(position) - cast(1, "uint32")


def has_bit(bits: Expr, position: Expr) -> Expr:
    return as_expr((bits & bit(position)) != 0)


def has_fixed_bit(bits: Expr, position: int) -> Expr:
    """One instruction tests several bits of an int32. NVRTC would prevent that by turning plain masks into shifts."""
    return as_expr(cuda_func_call("opaque_and", bits, 1 << position, source_code=_AND, return_type="int32") != 0)


def count_bits(bits: Expr) -> Expr:
    return cast(tirx.popcount(bits), "int32")


def bit_length(bits: Expr) -> Expr:
    width = bits_of(dtype_of(bits))
    return width - tirx.call_pure_extern("int32", "__clzll" if width == 64 else "__clz", bits)


def pop_bit(bits: ir.Variable) -> Expr:
    """Clears the lowest bit that is set, and returns its position."""
    position = ir.let(tirx.call_pure_extern("int32", "__ffs", bits.value) - 1)
    bits.value &= bits.value - cast(1, "uint32")
    return position


def first_bits(count: Expr) -> Expr:
    """A word with its lowest `count` bits set: none if that is negative, and all from 32 up."""
    return cast((cast(1, "uint64") << tirx.min(tirx.max(count, 0), WARP)) - cast(1, "uint64"), "uint32")
