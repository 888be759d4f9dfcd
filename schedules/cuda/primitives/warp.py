"""Warp-level primitives. Every lane has to reach each of these calls."""

from collections.abc import Callable

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, as_expr, bits_of, cast, dtype_of, select

from .launch import WARP, Block

_ALL_LANES = cast(0xFFFF_FFFF, "uint32")


def sync_warp() -> None:
    ir.do(tirx.call_extern("void", "__syncwarp"))


def ballot(condition: Expr) -> Expr:
    """A bit for each lane where the condition holds."""
    return ir.let(tirx.call_extern("uint32", "__ballot_sync", _ALL_LANES, as_expr(condition)))


def shuffle(value: Expr, lane: Expr) -> Expr:
    """Another lane's value."""
    return _shuffle("__shfl_sync", value, lane)


def shuffle_xor(value: Expr, distance: int) -> Expr:
    """A butterfly shuffle: the value of lane `lane ^ distance`."""
    return _shuffle("__shfl_xor_sync", value, distance)


def warp_scan(block: Block, value: Expr, lanes: int = WARP) -> Expr:
    """An inclusive Kogge-Stone prefix sum over the first `lanes` lanes."""
    for step in range((lanes - 1).bit_length()):
        value = ir.let(value + select(block.lane >= 1 << step, _shuffle("__shfl_up_sync", value, 1 << step), 0))
    return value


def warp_reduce(value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """A butterfly all-reduce."""
    value = ir.let(value)
    for distance in (16, 8, 4, 2, 1):
        value = ir.let(combine(value, shuffle_xor(value, distance)))
    return value


def warp_min(value: Expr, arch: str) -> Expr:
    """The minimum of all lanes' integers, in every lane. From sm_80 on, one instruction does it for 32 bits."""
    if bits_of(dtype_of(value)) > 32 or arch.endswith("_75"):
        return warp_reduce(value, tirx.min)
    return ir.let(tirx.call_extern(dtype_of(value), "__reduce_min_sync", _ALL_LANES, as_expr(value)))


def _shuffle(intrinsic: str, value: Expr, argument: Expr) -> Expr:
    return ir.let(tirx.call_extern(dtype_of(value), intrinsic, _ALL_LANES, as_expr(value), argument))
