"""Color to gray, as OpenCV converts it."""

from collections.abc import Sequence

from tvm import te

from tvm_vision.language.definition import Inputs, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast

GRAY_WEIGHTS = 3735, 19235, 9798
"""For blue, green and red, in fixed point."""
_WEIGHT_BITS = 15


def gray_level(channels: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
    """The rounded sum, as an int32."""
    total = sum(cast(value, "int32") * weight for value, weight in zip(channels, weights, strict=True))
    return (total + (1 << _WEIGHT_BITS - 1)) >> _WEIGHT_BITS


def to_gray(channels: Sequence[Expr]) -> Expr:
    """A uint8 from BGR."""
    return cast(gray_level(channels, GRAY_WEIGHTS), "uint8")


@register
def grey(inputs: Inputs, schedule: Schedule) -> Results:
    """[H, W] from BGR or BGRA."""
    image = inputs.tensor("image", ["height", "width", "channels"], "uint8")
    inputs.require(image.shape[2] >= 3, "image: expected 3 or 4 channels, got {}", image.shape[2])
    return {"grey": te.compute(image.shape[:2], lambda y, x: to_gray([image[y, x, c] for c in range(3)]), "grey")}
