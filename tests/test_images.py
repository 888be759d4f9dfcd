"""Finding images and reading them, as people have them."""

import os
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from tests.images import PORTRAIT
from tvm_vision.cli.folders import find_images
from tvm_vision.cli.images import read_image

COLOR, GRAY = np.array(PORTRAIT), np.array(PORTRAIT.convert("L"))
DEEP = GRAY.astype("uint16") * 257
STORED = {
    1: GRAY,
    2: GRAY[:, ::-1],
    3: GRAY[::-1, ::-1],
    4: GRAY[::-1],
    5: GRAY.T,
    6: GRAY.T[::-1],
    7: GRAY.T[::-1, ::-1],
    8: GRAY.T[:, ::-1],
}


def tiff(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels, **options)


def sideways(kind, count, resolution):
    """With an XResolution of this type. The fraction -1/0 lies at offset 38."""
    tags = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, kind, count, resolution)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + struct.pack("<Iii", 0, -1, 0)
    return lambda path: PORTRAIT.rotate(90, expand=True).save(path, quality=98, exif=exif)


def packed_tiff(bits):
    rows = np.packbits(DEEP[..., None] >> np.arange(15, 15 - bits, -1) & 1).tobytes()
    height, width = GRAY.shape
    tags = {256: width, 257: height, 258: bits, 259: 1, 262: 1, 273: 8, 277: 1, 278: height, 279: len(rows)}
    directory = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    data = b"II*\0" + struct.pack("<I", 8 + len(rows)) + rows + struct.pack("<H", len(tags)) + directory + bytes(4)
    return lambda path: path.write_bytes(data)


READABLE = {
    "Café au lait.JPG": sideways(3, 1, b"H"),
    "resolution as text.jpg": sideways(2, 3, b"72"),
    "resolution of -1 over 0.jpg": sideways(10, 1, bytes([38])),
    "cmyk.jpeg": lambda path: PORTRAIT.convert("CMYK").save(path, quality=98),
    "palette.gif": PORTRAIT.quantize().save,
    "alpha.PNG": PORTRAIT.convert("RGBA").save,
    "gray with alpha.png": PORTRAIT.convert("LA").save,
    "lossless.webp": lambda path: PORTRAIT.save(path, lossless=True),
    "16-bit.png": Image.fromarray(DEEP).save,
    "16-bit.pgm": Image.fromarray(DEEP).save,
    "12-bit.pgm": lambda path: path.write_bytes(b"P5 240 200 4095\n" + (DEEP >> 4).astype(">u2").tobytes()),
    "16-bit color.tiff": lambda path: cv2.imwrite(path, COLOR[..., ::-1].astype("uint16") * 257),
    "16-bit big-endian.tif": tiff(DEEP, byteorder=">"),
    "16-bit sideways.tif": tiff(np.rot90(DEEP), extratags=[(274, "H", 1, 6)]),
    "16-bit min-is-white.tif": tiff(~DEEP, photometric="miniswhite"),
    "16-bit min-is-white zipped.tif": tiff(~DEEP, photometric="miniswhite", compression="zlib"),
    "min-is-white.tif": tiff(~GRAY, photometric="miniswhite"),
    "12-bit.tif": packed_tiff(12),
    "planes.tif": tiff(COLOR.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
    "zipped planes.tif": tiff(np.stack([DEEP] * 3), photometric="rgb", planarconfig="separate", compression="zlib"),
}
REFUSED = {
    "int32": (tiff(GRAY.astype("int32")), "no agreed white"),
    "uint32": (tiff(GRAY.astype("uint32") << 24), "no agreed white"),
    "int16": (tiff(GRAY.astype("int16")), "no agreed white"),
    "int8": (tiff(GRAY.view("int8")), "no agreed white"),
    "float32": (tiff(GRAY.astype("float32")), "no agreed white"),
    "14 bits": (packed_tiff(14), "not an image in a known format and bit depth"),
    "12 bits in 16": (tiff(DEEP >> 4), f"reach only {DEEP.max() >> 4}"),
    "8 bits in 16": (tiff(GRAY.astype("uint16")), f"reach only {GRAY.max()}"),
    "16-bit planes": (tiff(np.stack([DEEP] * 3), photometric="rgb", planarconfig="separate"), "separate planes"),
}


@pytest.mark.parametrize("name", READABLE)
def test_an_image_reads_as_it_looks(tmp_path, name):
    READABLE[name](tmp_path / name)
    assert find_images([tmp_path]) == [tmp_path / name]
    assert np.abs(read_image(tmp_path / name, "L") - GRAY.astype(int)).mean() < 2.5


@pytest.mark.parametrize("kind", REFUSED)
def test_an_image_that_would_be_misread_is_refused(tmp_path, kind):
    save, cause = REFUSED[kind]
    save(tmp_path / "scan.tif")
    with pytest.raises(ValueError, match=rf"scan\.tif: .*{cause}"):
        read_image(tmp_path / "scan.tif")


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp", "a.avif", "raw.tif", "tiff_lzw.tif"])
def test_every_orientation_is_rotated_upright(tmp_path, name):
    for orientation, pixels in STORED.items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        options = {"compression": Path(name).stem} if name.endswith("tif") else {"quality": 98}
        Image.fromarray(pixels).save(tmp_path / name, exif=exif, **options)
        assert np.abs(read_image(tmp_path / name, "L") - GRAY.astype(int)).mean() < 2.5


@pytest.mark.parametrize(("mode", "value", "options"), [("RGBA", 9, {}), ("I;16", 9000, {"transparency": 9000})])
def test_transparent_parts_are_white(tmp_path, mode, value, options):
    Image.new(mode, (2, 2), value).save(tmp_path / "clear.png", **options)
    assert (read_image(tmp_path / "clear.png") == 255).all()


@pytest.mark.parametrize("name", ["Café au lait.JPG", "alpha.PNG", "palette.gif", "12-bit.pgm", "planes.tif"])
def test_a_damaged_image_is_read_or_named(tmp_path, rng, name):
    READABLE[name](path := tmp_path / name)
    whole, errors = np.fromfile(path, "uint8"), []
    for _ in range(100):
        damaged = whole.copy()
        damaged[rng.integers(200, size=3)] = rng.integers(256, size=3)
        damaged.tofile(path)
        try:
            assert read_image(path).shape[2] == 3
        except ValueError as error:
            errors.append(str(error))
    assert errors
    assert all(error.startswith(f"{path}: ") for error in errors)


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return [folder / name for name in names]


def test_linked_folders_are_followed_once(tmp_path):
    touch(tmp_path, "photos/a.png", "elsewhere/b.png", "unrelated/c.png")
    photos = tmp_path / "photos"
    for name, target in {"linked": "../elsewhere", "linked again": "linked", "up": "..", "knot": "knot"}.items():
        (photos / name).symlink_to(target)
    (tmp_path / "elsewhere" / "back").symlink_to(photos)
    os.mkfifo(photos / "pipe.png")
    assert find_images([photos]) == [photos / "a.png", photos / "linked" / "b.png"]


def test_what_cannot_be_opened_is_not_passed_over(tmp_path, monkeypatch):
    def iterdir(folder):
        if folder.name == "locked":
            raise PermissionError
        return (folder / name for name in os.listdir(folder))

    touch(tmp_path, "locked/a.png")
    (tmp_path / "broken.png").symlink_to("gone.png")
    monkeypatch.setattr(Path, "iterdir", iterdir)
    assert find_images([tmp_path]) == [tmp_path / "broken.png", tmp_path / "locked"]


def test_a_result_is_an_input_only_when_named_without_its_source(tmp_path):
    source, *results = touch(tmp_path, "a.tif", "a.detections.png", "out/a.detections-2.jpg")
    assert find_images([tmp_path]) == find_images([*results, source]) == [source]
    assert find_images(results) == results
