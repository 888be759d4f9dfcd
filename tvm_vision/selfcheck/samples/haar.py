"""Sample calls of integral images, Haar features and cascades."""

import numpy as np

from . import (
    Sample,
    register,
)
from .cascades import haar_inputs, random_cascade, stump_inputs, textures


@register
def integral_image(rng: np.random.Generator) -> Sample:
    return Sample((textures(rng, 2, 257, 70),), {"dtype": "int32"})


@register
def haar_features(rng: np.random.Generator) -> Sample:
    return Sample(haar_inputs(rng, 100, 150, 12))


@register
def best_stumps(rng: np.random.Generator) -> Sample:
    return Sample(stump_inputs(rng, 40, 1500))


@register
def cascade_detect(rng: np.random.Generator) -> Sample:
    return Sample((textures(rng, 1, 80, 50)[0], random_cascade(rng, (20, 20), (3, 5, 9))))


@register
def cascade_detect_batch(rng: np.random.Generator) -> Sample:
    frames = textures(rng, 2, 60, 40)[..., None]
    cascade = random_cascade(rng, (12, 12), (3, 5, 9, 7))
    return Sample((frames, cascade.pack()), {"scale": 1.4, "min_neighbors": 1})
