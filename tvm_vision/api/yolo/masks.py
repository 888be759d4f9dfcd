"""Masks from prototypes."""

from tvm_vision.runtime.places import place_of

from .. import checks
from ..call import runner
from ..kinds import Array, Size
from ..registry import operator


@operator
def prototype_masks(coefficients: Array, prototypes: Array, boxes: Array, input_wh: Size) -> Array:
    """The instance masks of YOLACT and of YOLO's segmentation models, for boxes that are already selected.

    A mask's logits are a weighted sum of the prototypes, and 0 outside its box. They are upsampled bilinearly, and the
    mask is where they are `>` 0. `yolov8_segment` also selects the boxes.

    Args:
        coefficients: Floats [K, P]: each mask's weights.
        prototypes: Floats [P, h, w], which cover the input.
        boxes: [K, 4] as x1, y1, x2, y2 in input pixels. Scaled to the prototypes, a box holds the cells with
            `x1 <= x < x2` and `y1 <= y < y2`.
        input_wh: The (width, height) of the network's input.

    Returns:
        bool [K, height, width].
    """
    place = place_of(coefficients, "coefficients")
    coefficients, coefficient_dtype = checks.tensor(place, "coefficients", coefficients, checks.FLOATS)
    prototypes, prototype_dtype = checks.tensor(place, "prototypes", prototypes, checks.FLOATS)
    boxes, box_dtype = checks.tensor(place, "boxes", boxes, checks.NUMBERS)
    width, height = checks.size_pair("input_wh", input_wh)
    options = {"coefficient_dtype": coefficient_dtype, "prototype_dtype": prototype_dtype, "box_dtype": box_dtype}
    return runner(place, "prototype_masks", options).run((coefficients, prototypes, boxes, width, height))[0]
