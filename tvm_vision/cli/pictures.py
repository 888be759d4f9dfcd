"""Finding picture files, and reading them as a viewer would show them."""

import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 80_000_000
_SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pbm",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}


def find_pictures(paths: Iterable[Path]) -> list[Path]:
    """Each file as it was named, and for each folder the pictures anywhere below it, leaving out hidden ones."""
    found: list[Path] = []
    for path in paths:
        found += sorted(file for file in path.rglob("*") if _is_picture(file, path)) if path.is_dir() else [path]
    return list(dict.fromkeys(found))


def read_picture(path: Path, mode: str = "RGB") -> np.ndarray:
    """uint8 pixels in a Pillow mode, turned upright, with transparent parts white. A `ValueError` names the file."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return np.array(_opaque(_eight_bit(ImageOps.exif_transpose(picture))).convert(mode))
    except Image.DecompressionBombError:
        raise ValueError(f"{path}: larger than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise ValueError(f"{path}: not a picture in a known format") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _is_picture(file: Path, folder: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
    return file.suffix.lower() in _SUFFIXES and not is_hidden and not file.is_dir()


def _eight_bit(picture: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit grey at 255, where it has to be scaled."""
    if picture.mode == "F":
        raise ValueError("floating-point pixels have no fixed range: save it with 8 or 16 bits")
    if picture.mode.startswith("I"):
        return Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype("uint8"))
    return picture


def _opaque(picture: Image.Image) -> Image.Image:
    if not picture.has_transparency_data:
        return picture
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
