"""From images to a network's input."""

from collections.abc import Sequence

from tvm_vision.options import Letterbox
from tvm_vision.runtime.places import place_of

from .. import checks
from ..call import call, runner
from ..kinds import Array, Constant, DType, Size
from ..registry import operator
from .placement import placement

_UINT8 = ("uint8",)
_LIST_LENGTHS = (1, 4, 16, 64)
"""A list is filled up to the next of these, so that few variants serve all lengths."""


@operator
def letterbox(
    images: Array | Sequence[Array],
    input_wh: Size,
    *,
    letterbox: Letterbox = "ultralytics",
    pad: float = 114.0,
    swap_rb: bool = True,
    scale: float = 1 / 255,
    dtype: DType = "float32",
) -> Array:
    """Fits images into a network's input. It is within one grey level of OpenCV's linear resize.

    Args:
        images: uint8 [B, H, W, 3], or one image [H, W, 3], or a list of up to 64 images of any sizes.
        input_wh: The (width, height) of the network's input.
        letterbox: As in `unletterbox`.
        pad: The grey level around an image.
        swap_rb: Whether the first and last colours change places, which makes RGB from BGR.
        scale: What every level is multiplied by, `pad` too.
        dtype: The type of float to return.

    Returns:
        [B, 3, height, width]. `unletterbox`, and the `image_wh` of the YOLO functions, lead back to the images.
    """
    width, height = checks.size_pair("input_wh", input_wh)
    scalars = width, height, checks.real("pad", pad), checks.flag("swap_rb", swap_rb), checks.real("scale", scale)
    if dtype not in checks.FLOATS:
        dtype = checks.choice("dtype", checks.dtype_name(dtype), checks.FLOATS)
    if isinstance(images, (list, tuple)):
        if not 0 < (count := len(images)) <= _LIST_LENGTHS[-1]:
            raise ValueError(f"images: expected a list of 1 to {_LIST_LENGTHS[-1]} images, got {count}")
        place, length = place_of(images[0], "images[0]"), next(n for n in _LIST_LENGTHS if n >= count)
        given = [checks.tensor(place, f"images[{i}]", image, _UINT8)[0] for i, image in enumerate(images)]
        arguments = *given, *given[:1] * (length - count), count, *scalars
    else:
        place = place_of(images, "images")
        batch = checks.tensor(place, "images", images, _UINT8)[0]
        length, arguments = (1, (batch, 1, *scalars)) if len(batch.shape) == 3 else (0, (batch, *scalars))
    return runner(place, "letterbox", {"dtype": dtype, "letterbox": letterbox, "list_length": length}).run(arguments)[0]


@operator
def unletterbox(
    boxes: Array, input_wh: Size, image_wh: Constant, *, clip: bool = True, letterbox: Letterbox = "ultralytics"
) -> Array:
    """Takes boxes from the network's input pixels to those of the original images.

    Args:
        boxes: Floats [B, M, 4] as x1, y1, x2, y2. Rows of zeros, which pad `Detections`, stay zero.
        input_wh: The (width, height) of the network's input.
        image_wh: The (width, height) of the images, or [B, 2] with one for each.
        clip: Whether boxes are clipped to their image.
        letterbox: How an image was fitted into the input: centred, with the rounding of Darknet or of Ultralytics; in
            the top left corner, as in YOLOX; or stretched to fill it.

    Returns:
        [B, M, 4]: float64 if `boxes` is, and otherwise float32.
    """
    place = place_of(boxes, "boxes")
    boxes, dtype = checks.tensor(place, "boxes", boxes, checks.FLOATS)
    if image_wh is None:
        raise TypeError("image_wh: expected (width, height) or shape [B, 2], got None")
    sizes, options = placement(place, input_wh, image_wh, letterbox, clip)
    return call(place, "unletterbox", boxes, *sizes, dtype=dtype, **options)[0]
