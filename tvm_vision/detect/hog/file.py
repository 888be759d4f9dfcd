"""Files of HOG detectors: those of OpenCV's `HOGDescriptor.save`, and bare lists of weights."""

import io
import os
import re

import numpy as np

from tvm_vision.api.hog.params import HogParams
from tvm_vision.detect import opencv_storage
from tvm_vision.detect.files import as_text, read_file
from tvm_vision.detect.opencv_storage import child, number, size, to_number, within, words

_WORD = re.compile(r"""[^\s,;\[\]"']+""")
_NUMBER_START = re.compile(r"[-+]?(\.?\d|nan$|inf$)", re.IGNORECASE)


def load_hog(path: str | os.PathLike[str]) -> tuple[np.ndarray, HogParams]:
    """Reads a HOG detector, which `hog_detect(image, *load_hog(path))` runs.

    Args:
        path: A file of OpenCV's `HOGDescriptor.save`, or one that holds only the SVM for the default `HogParams`, as
            `.npy` or as text. A `ValueError` says what is wrong with it.

    Returns:
        The SVM, as float32 [D + 1], and its settings.
    """
    with within(os.fspath(path)):
        data = read_file(path)
        if data.startswith(b"PK\x03\x04"):
            raise ValueError("this is a zip archive, such as np.savez writes: save the one array with np.save")
        if data.startswith(b"\x93NUMPY"):
            values, params = _from_npy(data), HogParams()
        elif opencv_storage.is_storage(text := as_text(data)):
            values, params = _from_opencv(text)
        else:
            values, params = _from_text(text), HogParams()
        with np.errstate(over="ignore"):
            svm = np.array(values, "float32")
        if len(svm) != (expected := params.descriptor_size + 1) or not np.isfinite(svm).all():
            raise ValueError(f"expected {expected} finite numbers, got {np.isfinite(svm).sum()} of {len(svm)}")
        return svm, params


def _from_opencv(text: str) -> tuple[list[float], HogParams]:
    hog = opencv_storage.parse(text, "a HOG detector")
    if hog.find("winSize") is None:
        raise ValueError(f"expected a file of HOGDescriptor.save, got <{hog.tag}> with no <winSize>")

    def optional(tag: str) -> float:
        return 0 if hog.find(tag) is None else number(hog, tag, float)

    params = HogParams(
        win_size=size(hog, "winSize"),
        block_size=size(hog, "blockSize"),
        block_stride=size(hog, "blockStride"),
        cell_size=size(hog, "cellSize"),
        nbins=number(hog, "nbins", int),
        gamma=bool(optional("gammaCorrection")),
        signed_gradient=bool(optional("signedGradient")),
        win_sigma=max(optional("winSigma"), 0) or None,
        l2hys_threshold=number(hog, "L2HysThreshold", float),
        nlevels=number(hog, "nlevels", int),
    )
    weights = child(hog, "SVMDetector")
    with within("<SVMDetector>"):
        values = [to_number(word, float) for word in words(weights)]
    has_no_bias = len(values) == params.descriptor_size
    return [*values, 0] if has_no_bias else values, params


def _from_npy(data: bytes) -> list[float]:
    try:
        return np.load(io.BytesIO(data)).astype("float64", casting="same_kind").ravel().tolist()
    except Exception as error:  # NumPy evaluates the header as Python, which can fail in many ways.
        raise ValueError(f"not an array of real numbers ({error})") from None


def _from_text(text: str) -> list[float]:
    """Leaves out `#` comments, and a heading: the lines before the first that begins with a number."""
    values: list[float] = []
    for count, line in enumerate(text.splitlines(), 1):
        row = _WORD.findall(line.partition("#")[0])
        if values or (row and _NUMBER_START.match(row[0])):
            with within(f"line {count}"):
                values += map(float, row)
    if "." not in text and len(values) > HogParams().descriptor_size + 1:
        raise ValueError(f"got {len(values)} whole numbers: write fractions with a decimal point, not a comma")
    return values
