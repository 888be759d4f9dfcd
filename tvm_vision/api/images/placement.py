"""The arguments that say how large the images are, and how they were letterboxed."""

from typing import Any

from tvm_vision.runtime.place import Place
from tvm_vision.runtime.signature import MAX_ELEMENTS

from .. import checks


def placement(
    place: Place, input_wh: Any, image_wh: Any, letterbox: str, clip: bool
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments and the structural options that say how boxes get back to their images."""
    width, height = checks.size_pair("input_wh", input_wh)
    scalars = width, height, clip is True or checks.flag("clip", clip)
    letterbox = checks.choice("letterbox", letterbox)
    if image_wh is None:
        return scalars, {}
    sizes, dtype = image_sizes(place, image_wh)
    return sizes + scalars, {"letterbox": letterbox, "size_dtype": dtype}


def image_sizes(place: Place, image_wh: Any) -> tuple[tuple[Any, ...], str | None]:
    """The arguments that hold the images' sizes, and the array's type if they are not scalars."""
    if image_wh is None:
        raise TypeError("image_wh: expected (width, height) or shape [B, 2], got None")
    if place.prefers_scalars and _is_one_size(image_wh):
        return tuple(image_wh), None
    if checks.is_host_value(image_wh) or place.is_host:
        given = image_wh if checks.is_host_value(image_wh) else place.to_numpy(place.take("image_wh", image_wh)[0])
        values = checks.host_array("image_wh", given, "float64")
        for size in values.ravel().tolist():
            if not (1 <= size <= MAX_ELEMENTS and size.is_integer()):
                raise ValueError(f"image_wh: expected whole numbers of at least 1, got {values.tolist()}")
    if checks.is_host_value(image_wh):
        sizes, dtype = values.astype("int32"), "int32"
    else:
        sizes, dtype = checks.tensor(place, "image_wh", image_wh, checks.NUMBERS)
    if len(sizes.shape) == 1 and not checks.differ(sizes.shape[0], 2):
        sizes = checks.reshaped(place, sizes, (1, 2))
    return (sizes,), dtype


def _is_one_size(size: Any) -> bool:
    """Whether it is a plain (width, height), which can go with the launch."""
    if type(size) not in (tuple, list) or len(size) != 2:
        return False
    width, height = size
    return type(width) is type(height) is int and 1 <= width <= MAX_ELEMENTS and 1 <= height <= MAX_ELEMENTS
