"""Sample calls for pooling boxes and pasting masks."""

import numpy as np

from . import Sample, register, scores

FPN_SCALES = (1 / 4, 1 / 8, 1 / 16, 1 / 32)


@register
def roi_align(rng: np.random.Generator) -> Sample:
    features = rng.standard_normal((2, 10, 19, 31), "float32")
    return Sample((features, indexed_proposals(rng, 2, 6, 496, 304), (7, 6), 1 / 16), {}, 1e-5)


@register
def multiscale_roi_align(rng: np.random.Generator) -> Sample:
    features = feature_pyramid(rng, 2, 6, 640, 448)
    boxes = indexed_proposals(rng, 2, 9, 640, 448)
    return Sample((features, boxes, 7, FPN_SCALES, 2), {"canonical_scale": 112}, 1e-5)


@register
def paste_masks(rng: np.random.Generator) -> Sample:
    return Sample((scores(rng, 5, 14, 14), proposals(rng, 5, 301, 170), (301, 170)))


def proposals(rng: np.random.Generator, n: int, width: int, height: int) -> np.ndarray:
    """float32 [n, 4]: boxes of many sizes around 110 pixels, clipped to an image."""
    center = rng.uniform(0.05, 0.95, (n, 2)) * (width, height)
    half = 55 * rng.lognormal(0, 0.65, (n, 1)) * rng.lognormal(0, 0.3, (n, 2))
    return np.hstack([center - half, center + half]).clip(0, (width, height) * 2).astype("float32")


def indexed_proposals(rng: np.random.Generator, batch: int, n: int, width: int, height: int) -> np.ndarray:
    """float32 [batch * n, 5], with the image first."""
    return np.insert(proposals(rng, batch * n, width, height), 0, np.arange(batch).repeat(n), axis=1)


def feature_pyramid(rng: np.random.Generator, batch: int, channels: int, width: int, height: int) -> list[np.ndarray]:
    """The levels of `FPN_SCALES`, for an image of this size."""
    sizes = np.ceil(np.outer(FPN_SCALES, (height, width))).astype(int)
    return [rng.standard_normal((batch, channels, *size), "float32") for size in sizes]
