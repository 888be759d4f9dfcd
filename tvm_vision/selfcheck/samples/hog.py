"""Sample calls of the HOG operators."""

import numpy as np

from . import (
    Sample,
    linear_svm,
    random_image,
    register,
)


@register
def hog(rng: np.random.Generator) -> Sample:
    return Sample((_images(rng),), {}, 1e-5)


@register
def hog_scores(rng: np.random.Generator) -> Sample:
    return Sample((_images(rng), linear_svm(rng)), {}, 1e-5)


@register
def hog_detect(rng: np.random.Generator) -> Sample:
    return Sample((random_image(rng, 200, 170), linear_svm(rng)), {"hit_threshold": -0.4}, 1e-5)


@register
def hog_detect_batch(rng: np.random.Generator) -> Sample:
    frames = np.stack([random_image(rng, 120, 150, 1) for _ in range(2)])
    return Sample((frames, linear_svm(rng)), {"scale": 1.1, "hit_threshold": -0.4}, 1e-5)


def _images(rng: np.random.Generator) -> np.ndarray:
    return np.stack([random_image(rng, 290, 170, 1) for _ in range(2)])
