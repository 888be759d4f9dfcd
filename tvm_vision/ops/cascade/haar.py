"""The values of Haar features on many small images."""

from typing import NamedTuple

import attrs
from tvm import te, tirx

from tvm_vision.language.definition import Inputs, Request, Results, Schedule, register
from tvm_vision.language.expr import STORED, Expr, cast, select

from .hits import inner_corners, norm_factor

CORNERS = 16


class Corner(NamedTuple):
    cell: Expr
    """Its flat index in an integral image."""
    sign: Expr


@attrs.frozen(eq=False)
class HaarFeatures(Request[te.Tensor]):
    """[F, N]: for each feature and integral image, the signed sum of the feature's corners, wrapped to int32.

    With `scales` [N], the sum is converted to float32 and multiplied by its sample's scale.
    """

    integral: te.Tensor
    features: te.Tensor
    scales: te.Tensor | None = None

    @property
    def shape(self) -> tuple[Expr, Expr]:
        return self.features.shape[0], self.integral.shape[0]

    @property
    def dtype(self) -> str:
        return "int32" if self.scales is None else "float32"

    @property
    def cells(self) -> Expr:
        return self.integral.shape[1] * self.integral.shape[2]

    def entry(self, sample: Expr, cell: Expr) -> Expr:
        return cast(self.integral[sample, 0, cell], "uint32")

    def corner(self, feature: Expr, number: Expr) -> Corner:
        """One of a feature's `CORNERS`. It is clamped to the table, so a bad feature cannot read out of bounds."""
        negative = number // 8
        rectangle = number // 4 % 2
        far = (number % 2, number // 2 % 2)

        def coordinate(axis: int) -> Expr:
            start, size = (cast(self.features[feature, negative, rectangle, i], "uint32") for i in (axis, axis + 2))
            last = cast(self.integral.shape[2 - axis] - 1, "uint32")
            return cast(tirx.min(start + select(far[axis] == 1, size, 0), last), "int32")

        return Corner(coordinate(1) * self.integral.shape[2] + coordinate(0), 1 - (negative + sum(far)) % 2 * 2)

    def value(self, total: Expr, sample: Expr) -> Expr:
        total = cast(total, "int32")
        return total if self.scales is None else cast(total, "float32") * self.scales[sample]

    def compute(self, schedule: Schedule) -> te.Tensor:
        number = te.reduce_axis((0, CORNERS), "corner")

        def total(feature: Expr, sample: Expr) -> Expr:
            cell, sign = self.corner(feature, number.var)
            return te.sum(cast(sign, "uint32") * self.entry(sample, cell), number)

        totals = te.compute(self.shape, total, "totals")
        return te.compute(self.shape, lambda feature, n: self.value(totals[feature, n], n), "values", STORED)


@register
def haar_features(inputs: Inputs, schedule: Schedule, *, dtype: str = "int32", feature_dtype: str = "int32") -> Results:
    integral = inputs.tensor("integral", ["samples", "rows", "columns"], dtype)
    features = inputs.tensor("features", ["feature_count", 2, 2, 4], feature_dtype, "constant")
    message = "integral: expected at least one row and one column, got [{}, {}, {}]"
    inputs.require(tirx.min(*integral.shape[1:]) > 0, message, *integral.shape)
    return {"values": schedule(HaarFeatures(integral, features))}


@register
def normalised_features(inputs: Inputs, schedule: Schedule) -> Results:
    """Haar features with variance normalization, as a cascade compares them with its thresholds. For training."""
    sums, squares = (inputs.tensor(name, ["samples", "rows", "columns"], "int32") for name in ("sums", "squares"))
    features = inputs.tensor("features", ["feature_count", 2, 2, 4], "int32")
    samples, rows, columns = sums.shape
    message = "sums: expected integral images of at least 3 x 3 pixels, got [{}, {}, {}]"
    inputs.require(tirx.min(rows, columns) > 3, message, *sums.shape)

    def scale(n: Expr) -> Expr:
        corners = inner_corners(columns - 1, rows - 1, columns)
        return norm_factor(
            (columns - 3) * (rows - 3), [sums[n, 0, c] for c in corners], [squares[n, 0, c] for c in corners]
        )

    return {"values": schedule(HaarFeatures(sums, features, te.compute([samples], scale, "scales", STORED)))}
