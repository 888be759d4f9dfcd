"""Reading an image as a viewer would show it, or saying why not."""

import warnings
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from .messages import cause

MAX_PIXELS = 80_000_000

_Tag = ExifTags.Base
# `ImageOps.exif_transpose` also writes the other tags again, and fails on those that cameras get wrong.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_UNSIGNED, _MIN_IS_WHITE, _PLANES = 1, 0, 2
"""Values of TIFF's SampleFormat, PhotometricInterpretation and PlanarConfiguration."""


def read_image(path: Path, mode: str = "RGB") -> np.ndarray:
    """uint8 pixels in a Pillow mode, rotated upright, with transparent parts white. A `ValueError` names the file."""
    try:
        # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles one that is stored sideways.
        with warnings.catch_warnings(action="ignore"), open(path, "rb") as file, Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()  # This rotates a TIFF upright, and drops its tag.
            pixels = _opaque(_eight_bit(image)).convert(mode)
            transpose = _UPRIGHT.get(image.getexif().get(_Tag.Orientation, 1))
            return np.array(pixels if transpose is None else pixels.transpose(transpose))
    except Image.DecompressionBombError:
        raise ValueError(f"{path}: larger than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise ValueError(f"{path}: not an image in a known format and bit depth") from None
    except Exception as error:  # A decoder may raise anything at a damaged file.
        raise ValueError(f"{path}: {cause(error)}") from error


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow brings color down to 8 bits, but leaves deep gray as it was stored."""
    tiff = getattr(image, "tag_v2", {})
    bits = max(tiff.get(_Tag.BitsPerSample, [16]))
    is_wide = image.mode == "F" or (image.mode == "I" and image.format != "PPM")  # A PGM comes scaled to 16 bits.
    if is_wide or set(tiff.get(_Tag.SampleFormat, [])) - {_UNSIGNED}:
        raise ValueError("signed, 32-bit and floating-point pixels have no agreed white: save it with 8 or 16 bits")
    has_planes = tiff.get(_Tag.PlanarConfiguration) == _PLANES and len(image.getbands()) > 1
    if has_planes and bits > 8 and image.info["compression"] == "raw":
        raise ValueError("uncompressed 16-bit color in separate planes is not supported: save it compressed")
    if not image.mode.startswith("I"):
        return image
    stored = np.asarray(image)
    if bits == 16 and 0 < stored.max() < 1 << 12:
        raise ValueError(f"its 16-bit pixels reach only {stored.max()}, which is black: scale them to the full range")
    gray = (stored >> (bits - 8)).astype("uint8")
    if "transparency" in image.info:
        gray[stored == image.info["transparency"]] = 255
    return Image.fromarray(~gray if tiff.get(_Tag.PhotometricInterpretation) == _MIN_IS_WHITE else gray)


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
