"""What a mask head should predict: RoIAlign of each RoI's own mask, as if that had been resized with its image."""

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.definition import Inputs, Let, Results, Schedule, register
from tvm_vision.language.expr import Expr, as_expr, cast
from tvm_vision.language.tabulate import Fields, Tabulate

from ..images.sampling import Tap
from ..rcnn.roi_bins import Bins


@register
def mask_targets(inputs: Inputs, schedule: Schedule, *, dtype: str = "uint8", box_dtype: str = "float32") -> Results:
    """[K, 1, height, width], for one image. Its RoIs [K, 5] are in the pixels of the resized image."""
    masks = inputs.tensor("masks", ["g", "mask_height", "mask_width"], dtype, "strided")
    rois = inputs.tensor("rois", ["k", 5], box_dtype)
    matches = inputs.tensor("matches", rois.shape[:1], "int32")
    resized = [inputs.count(f"resized_{side}", least=1) for side in ("height", "width")]
    size = [inputs.count(f"output_{side}", least=1) for side in ("height", "width")]
    count, *given = masks.shape
    inputs.require(tirx.min(count, tirx.min(*given)) > 0, "masks: expected at least one mask of one pixel")

    def pooled(let: Let, k: Expr, _: Expr, i: Expr, j: Expr) -> Fields:
        g = let(tirx.max(tirx.min(matches[k], count - 1), 0))
        rows, columns = (
            Bins.across(rois[k, low], rois[k, low + 2], bins, length, cast(0, "int32"), as_expr(False))
            for low, bins, length in zip((2, 1), size, resized, strict=True)
        )
        down, across = rows.on_map(i), columns.on_map(j)
        steps = [let(cast(old, "float32") / cast(new, "float32")) for old, new in zip(given, resized, strict=True)]
        total = ir.variable(0, box_dtype)
        for y in ir.loop(*down):
            row = _nearest(rows.tap(i, y), steps[0], given[0])
            for x in ir.loop(*across):
                column = _nearest(columns.tap(j, x), steps[1], given[1])
                total.value += row.blend(lambda y: column.blend(lambda x: cast(masks[g, y, x], box_dtype)))
        samples = tirx.max(cast(rows.samples, box_dtype) * cast(columns.samples, box_dtype), 1)
        return {"mask_targets": total.value / samples}

    return schedule(Tabulate((rois.shape[0], 1, *size), pooled))


def _nearest(tap: Tap, step: Expr, length: Expr) -> Tap:
    """From pixels of the resized mask to those that PyTorch's "nearest" interpolation would have copied there."""
    low, high = (ir.let(tirx.min(cast(cast(i, "float32") * step, "int32"), length - 1)) for i in (tap.low, tap.high))
    return Tap(low, high, tap.weight)
