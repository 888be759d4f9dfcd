"""A sample call of DETR's post-processing."""

import numpy as np

from . import Sample, register


def detr_outputs(rng: np.random.Generator, batch: int, queries: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """float32 logits and boxes, where a tenth of the queries have found an object.

    Logits are multiples of 1/8, so sigmoids are equal or well apart, and rounding cannot change their order.
    """
    logits = rng.normal(-5, 1, (batch, queries, classes))
    is_found = (rng.random((batch, queries, 1)) < 0.1) & (
        rng.integers(classes, size=(batch, queries, 1)) == range(classes)
    )
    logits = np.where(is_found, rng.uniform(-1, 4, logits.shape), logits)
    boxes = rng.uniform([0, 0, 0.02, 0.02], [1, 1, 0.4, 0.4], (batch, queries, 4))
    return ((logits * 8).round() / 8).astype("float32"), boxes.astype("float32")


@register
def detr_detect(rng: np.random.Generator) -> Sample:
    return Sample((*detr_outputs(rng, 2, 300, 20), [(640, 480), (333, 500)]), {}, 1e-5)
