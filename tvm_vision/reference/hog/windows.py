"""Histograms of oriented gradients, as OpenCV's CPU code has them. `params` is a `HogParams`, or has its fields."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tvm_vision.results import HogBoxes

from ..images.pyramid import resize
from ..registry import register
from ..sliding_window.grouping import group_rectangles, in_rows

Size = tuple[int, int]

_PEOPLE = SimpleNamespace(
    win_size=(64, 128),
    block_size=(16, 16),
    block_stride=(8, 8),
    cell_size=(8, 8),
    nbins=9,
    gamma=True,
    signed_gradient=False,
    win_sigma=None,
    l2hys_threshold=0.2,
    nlevels=64,
)


@register
def hog(image: np.ndarray, params: Any = _PEOPLE, *, win_stride: Size | None = None, order: str = "columns") -> Any:
    if image.ndim == 4:
        shape = hog(np.zeros(image.shape[1:], "uint8"), params, win_stride=win_stride).shape
        each = [hog(one, params, win_stride=win_stride, order=order) for one in image]
        return np.array(each, "float32").reshape(len(image), *shape)
    windows = _windows(image, params, win_stride or params.block_stride, (0, 0))
    windows = windows if order == "columns" else windows.swapaxes(2, 3)
    return windows.astype("float32").reshape(math.prod(windows.shape[:2]), math.prod(windows.shape[2:]))


@register
def hog_scores(image: np.ndarray, svm: Any, params: Any = _PEOPLE, *, win_stride: Size | None = None) -> Any:
    if image.ndim == 4:
        shape = hog_scores(np.zeros(image.shape[1:], "uint8"), svm, params, win_stride=win_stride).shape
        each = [hog_scores(one, svm, params, win_stride=win_stride) for one in image]
        return np.array(each, "float32").reshape(len(image), *shape)
    return _scores(_windows(image, params, win_stride or params.block_stride, (0, 0)), svm)


@register
def hog_detect(
    image: np.ndarray,
    svm: Any,
    params: Any = _PEOPLE,
    *,
    scale: float = 1.05,
    win_stride: Size | None = None,
    padding: Size = (0, 0),
    hit_threshold: float = 0.0,
    group_threshold: int = 2,
) -> tuple[np.ndarray, np.ndarray]:
    stride = np.array(win_stride or params.block_stride)
    size = np.array(image.shape[1::-1])
    step = np.gcd(stride, params.block_stride)
    pad = np.ceil(padding / step).astype(int) * step
    boxes, scores = [], []
    factor = 1.0
    for level in range(params.nlevels if scale > 1 else 1):
        width, height = np.rint(size / factor).astype(int)
        if not image.size or (level and (width < params.win_size[0] or height < params.win_size[1])):
            break
        grid = _scores(_windows(resize(image, (width, height)), params, tuple(stride), tuple(pad)), svm)
        for row, column in np.argwhere(grid >= np.float32(hit_threshold)):
            boxes.append(np.rint(np.array([*((column, row) * stride - pad), *params.win_size]) * factor))
            scores.append(grid[row, column])
        factor *= scale
    grouped, members = group_rectangles(np.array(boxes, int).reshape(-1, 4), group_threshold, "float64", tuple(size))
    return grouped, np.array([max(scores[i] for i in group) for group in members], "float32")


@register
def hog_detect_batch(
    frames: np.ndarray, svm: Any, params: Any = _PEOPLE, *, max_output: int = 100, **options: Any
) -> HogBoxes:
    return HogBoxes(*in_rows([hog_detect(frame, svm, params, **options) for frame in frames], max_output, "float32"))


def _scores(windows: np.ndarray, svm: Any) -> np.ndarray:
    svm = np.asarray(svm, "float32").astype("float64").ravel()
    return (np.einsum("rcijk,ijk->rc", windows, svm[:-1].reshape(windows.shape[2:])) + svm[-1]).astype("float32")


def _windows(image: np.ndarray, params: Any, stride: Size, padding: Size) -> np.ndarray:
    """[row, column, block x, block y, value]"""
    size = np.add(image.shape[1::-1], np.multiply(padding, 2))
    block_range = np.subtract(params.win_size, params.block_size)
    if (size < params.win_size).any():
        columns, rows = np.maximum((size - params.win_size) // stride + 1, 0)
        length = np.prod(np.floor_divide(params.block_size, params.cell_size)) * params.nbins
        return np.zeros((rows, columns, *(block_range // params.block_stride + 1), length))
    step = np.gcd(stride, params.block_stride)
    blocks = _blocks(_votes(image, params, padding), params, step)
    skip_x, skip_y = stride // step
    apart_x, apart_y = params.block_stride // step
    windows = sliding_window_view(blocks, tuple(block_range[::-1] // step[::-1] + 1), (0, 1))
    return windows[::skip_y, ::skip_x, :, ::apart_y, ::apart_x].transpose(0, 1, 4, 3, 2)


def _votes(image: np.ndarray, params: Any, padding: Size) -> np.ndarray:
    """[y, x, bin]. Rounding decides which channel is strongest, so that choice is made in float32."""
    pixels = np.atleast_3d(image)[..., :3].astype("float32")
    pixels = np.sqrt(pixels) if params.gamma else pixels
    pixels = np.pad(pixels, [(padding[1] + 1,) * 2, (padding[0] + 1,) * 2, (0, 0)], "reflect")
    # Ties go to blue, except in the last width % 4 columns, where they go to red.
    differences = np.stack([pixels[1:-1, 2:] - pixels[1:-1, :-2], pixels[2:, 1:-1] - pixels[:-2, 1:-1]])
    tail = differences.shape[2] // 4 * 4
    differences[:, :, tail:] = differences[:, :, tail:, ::-1].copy()
    strongest = np.square(differences).sum(0, keepdims=True).argmax(-1, keepdims=True)
    dx, dy = np.take_along_axis(differences, strongest, -1)[..., 0].astype("float64")
    c = np.minimum(abs(dx), abs(dy)) / (np.maximum(abs(dx), abs(dy)) + 2.22e-16)
    angle = 0.9997878412794807 * c - 0.3258083974640975 * c**3 + 0.1555786518463281 * c**5 - 0.04432655554792128 * c**7
    angle = np.where(abs(dy) > abs(dx), np.pi / 2 - angle, angle)
    angle = np.where(dx < 0, np.pi - angle, angle)
    angle = np.where(dy < 0, 2 * np.pi - angle, angle)
    lower, upper_fraction = np.divmod(angle * params.nbins / (2 * np.pi if params.signed_gradient else np.pi) - 0.5, 1)
    votes = np.zeros((*dx.shape, params.nbins))
    y, x = np.indices(dx.shape)
    for bins, fraction in ((lower, 1 - upper_fraction), (lower + 1, upper_fraction)):
        votes[y, x, bins.astype(int) % params.nbins] += np.hypot(dx, dy) * fraction
    return votes


def _blocks(votes: np.ndarray, params: Any, step: np.ndarray) -> np.ndarray:
    """[y, x, value] for the blocks that are `step` apart."""
    sigma = params.win_sigma or sum(params.block_size) / 8

    def weights(block: int, cell: int) -> np.ndarray:
        pixel = np.arange(block)
        centers = cell * (np.arange(block // cell)[:, None] + 0.5)
        return np.exp(-((pixel - block / 2) ** 2) / (2 * sigma**2)) * np.maximum(
            1 - abs(pixel + 0.5 - centers) / cell, 0
        )

    along, down = map(weights, params.block_size, params.cell_size)
    patches = sliding_window_view(votes, params.block_size[::-1], (0, 1))[:: step[1], :: step[0]]
    blocks = np.einsum("yxbpq,jp,iq->yxijb", patches, down, along, optimize=True).reshape(*patches.shape[:2], -1)
    blocks = blocks / (np.linalg.norm(blocks, axis=-1, keepdims=True) + 0.1 * blocks.shape[-1])
    blocks = np.minimum(blocks, params.l2hys_threshold)
    return blocks / (np.linalg.norm(blocks, axis=-1, keepdims=True) + 1e-3)
