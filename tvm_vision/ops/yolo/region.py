"""Darknet's region layer: decoding the channels of an anchor-based YOLO head."""

import attrs
from tvm import te, tirx

from tvm_vision.language.definition import Inputs, Request, Results, Schedule, register
from tvm_vision.language.expr import Expr, cast, compute_type, dtype_of, pick, select

OBJECTNESS = 4
"""The channels of a box are x, y, w, h, objectness, and then one for each class."""
FIRST_CLASS = 5


def center(offset: Expr, cell: Expr, scale_xy: Expr) -> Expr:
    """A box's center in cells, from its offset in 0..1. A scale above 1 lets it reach the cell's edges."""
    return cast(cell, dtype_of(offset)) + ((offset - 0.5) * scale_xy + 0.5)


def softmax_terms(logits: te.Tensor) -> tuple[te.Tensor, te.Tensor]:
    """For logits[B, N, 5+C], each box's greatest class logit, and its sum of exp(logit - greatest)."""
    batch, n, channels = logits.shape
    c, d = (te.reduce_axis((0, channels - FIRST_CLASS), name) for name in "cd")
    peak = te.compute((batch, n), lambda b, i: te.max(logits[b, i, FIRST_CLASS + c], c), "peak")
    total = te.compute(
        (batch, n), lambda b, i: te.sum(tirx.exp(logits[b, i, FIRST_CLASS + d] - peak[b, i]), d), "total"
    )
    return peak, total


def softmax(logit: Expr, peak: Expr, total: Expr) -> Expr:
    return tirx.exp(logit - peak) / total


def require_box_channels(inputs: Inputs, label: str, channels: Expr, anchors: Expr) -> None:
    holds = tirx.all(anchors > 0, channels % tirx.max(anchors, 1) == 0, channels >= anchors * FIRST_CLASS)
    inputs.require(holds, label + ": expected {} anchors x (5 + classes) channels, got {}", anchors, channels)


def read_cell(x: te.Tensor, layout: str, b: Expr, cell: Expr, channel: Expr) -> Expr:
    """An element of a head. The grid cell is given by its flat index, so that no division is needed."""
    return x[b, channel, 0, cell] if layout == "NCHW" else x[b, 0, cell, channel]


@attrs.frozen(eq=False)
class Region(Request[te.Tensor]):
    """A head's decoded rows, [B, H*W*A, 5+C] in the type of `x`."""

    x: te.Tensor
    layout: str
    anchors: te.Tensor
    is_softmax: bool
    object_threshold: Expr
    class_threshold: Expr
    scale_xy: Expr

    @property
    def dtype(self) -> str:
        """The type that the arithmetic is done in."""
        return compute_type(dtype_of(self.x))

    @property
    def shape(self) -> tuple[Expr, Expr, Expr]:
        count = self.anchors.shape[0]
        return self.x.shape[0], self.cells * count, self._extent("C") // tirx.max(count, 1)

    @property
    def cells(self) -> Expr:
        return self._extent("H") * self._extent("W")

    def logit(self, b: Expr, cell: Expr, anchor: Expr, channel: Expr) -> Expr:
        return cast(read_cell(self.x, self.layout, b, cell, anchor * self.shape[2] + channel), self.dtype)

    def coordinate(self, logit: Expr, cell: Expr, anchor: Expr, channel: Expr) -> Expr:
        """Channels 0 to 3: cx, cy, w or h, as a fraction of the grid."""
        is_x = channel % 2 == 0
        width = self._extent("W")
        position = center(tirx.sigmoid(logit), select(is_x, cell % width, cell // width), self.scale_xy)
        size = tirx.exp(logit) * cast(self.anchors[anchor, channel % 2], self.dtype)
        return select(channel < 2, position, size) / cast(select(is_x, width, self._extent("H")), self.dtype)

    def class_score(self, objectness: Expr, probability: Expr) -> Expr:
        score = select(objectness < self.object_threshold, 0, objectness) * probability
        return select(score <= self.class_threshold, 0, score)

    def compute(self, schedule: Schedule) -> te.Tensor:
        count = self.anchors.shape[0]
        logits = te.compute(self.shape, lambda b, n, k: self.logit(b, n // count, n % count, k), "logits")
        terms = softmax_terms(logits) if self.is_softmax else ()

        def value(b: Expr, n: Expr, k: Expr) -> Expr:
            logit = logits[b, n, k]
            objectness = tirx.sigmoid(logits[b, n, OBJECTNESS])
            probability = softmax(logit, *(term[b, n] for term in terms)) if terms else tirx.sigmoid(logit)
            parts = (
                self.coordinate(logit, n // count, n % count, k),
                objectness,
                self.class_score(objectness, probability),
            )
            return cast(pick(tirx.max(k - OBJECTNESS + 1, 0), parts), dtype_of(self.x))

        return te.compute(self.shape, value, "rows")

    def _extent(self, axis: str) -> Expr:
        return self.x.shape[self.layout.index(axis)]


@register
def region(
    inputs: Inputs,
    schedule: Schedule,
    *,
    dtype: str = "float32",
    anchor_dtype: str = "float32",
    activation: str = "sigmoid",
    layout: str = "NCHW",
) -> Results:
    names = {"N": "batch", "C": "channels", "H": "height", "W": "width"}
    x = inputs.tensor("x", [names[axis] for axis in layout], dtype)
    anchors = inputs.tensor("anchors", ["anchor_count", 2], anchor_dtype, "constant")
    require_box_channels(inputs, "x", x.shape[layout.index("C")], anchors.shape[0])
    scalars = [inputs.scalar(name, compute_type(dtype)) for name in ("object_threshold", "class_threshold", "scale_xy")]
    return {"rows": schedule(Region(x, layout, anchors, activation == "softmax", *scalars))}
