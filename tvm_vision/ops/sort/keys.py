"""Order-preserving unsigned integer keys, as in a radix sort. Every sort ascends by key, and breaks ties by index."""

from tvm import tirx

from tvm_vision.language.expr import Expr, as_expr, bits_of, cast, dtype_of, select

_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80_0000, "float64": 0x7FF0 << 48}


def last_key(dtype: str) -> Expr:
    """The greatest key of an unsigned type."""
    return cast(2 ** bits_of(dtype) - 1, dtype)


def ascending_key(value: Expr) -> Expr:
    """A key as wide as `value`. -0 and +0 share a key, and every NaN has the last one."""
    dtype = dtype_of(value)
    if dtype == "bool":
        return cast(value, "uint8")
    unsigned = f"uint{bits_of(dtype)}"
    if dtype == unsigned:
        return as_expr(value)
    if dtype not in _INFINITY:
        return cast(value, unsigned) ^ cast(2 ** (bits_of(dtype) - 1), unsigned)
    is_nan, key = _float_key(value)
    return select(is_nan, last_key(unsigned), key)


def score_key(score: Expr) -> Expr:
    """The key of a float that puts the best score first and NaN last."""
    is_nan, key = _float_key(score)
    last = last_key(dtype_of(key))
    return select(is_nan, last, last - cast(1, dtype_of(key)) - key)


def _float_key(value: Expr) -> tuple[Expr, Expr]:
    """Whether a float is NaN, and its ascending key if it is not."""
    dtype = dtype_of(value)
    unsigned = f"uint{bits_of(dtype)}"
    sign = cast(2 ** (bits_of(dtype) - 1), unsigned)
    bits = tirx.reinterpret(unsigned, as_expr(value))
    magnitude = bits & cast(2 ** (bits_of(dtype) - 1) - 1, unsigned)
    return magnitude > cast(_INFINITY[dtype], unsigned), select(bits >= sign, sign - magnitude, sign + magnitude)


def passes(score: Expr, threshold: Expr | None) -> Expr:
    """`score > threshold`, where a threshold of NaN or None lets every number pass."""
    if threshold is None:
        key = ascending_key(score)
        return key < last_key(dtype_of(key))
    return score_key(score) < score_key(threshold)


def precedes(key: Expr, index: Expr, other_key: Expr, other_index: Expr) -> Expr:
    """Whether one item comes before another: by key, and then by index."""
    if dtype_of(key) == "uint64":
        return tirx.any(key < other_key, tirx.all(key == other_key, index < other_index))
    return pack_key(key, index) < pack_key(other_key, other_index)


def pack_key(key: Expr, index: Expr) -> Expr:
    """A key of up to 32 bits and its index, packed into one uint64 that has the same order."""
    return (cast(key, "uint64") << cast(32, "uint64")) | cast(cast(index, "uint32"), "uint64")
