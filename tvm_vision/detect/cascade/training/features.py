"""The features that training chooses from."""

import numpy as np

from tvm_vision.api.cascade.haar import haar_feature_set
from tvm_vision.detect.cascade.model import Feature, Rectangle, Size


def feature_pool(window: Size, limit: int, rng: np.random.Generator) -> np.ndarray:
    """`haar_feature_set`, or a sample of it. The middle of three cells counts twice, so that brightness cancels."""
    features = haar_feature_set(*window)
    if limit < len(features):
        features = features[np.sort(rng.choice(len(features), limit, replace=False))]
    is_used = features[:, :, 1, 2] > 0
    has_three = is_used[:, 1] & ~is_used[:, 0]
    features[has_three, 0, 1] = features[has_three, 0, 0]
    return features


def as_weighted(feature: np.ndarray) -> Feature:
    """A feature in OpenCV's form, which has the same values.

    The rectangle around all the cells gets the weight -1, and each positive cell gets 1 more than it had, to cancel
    that.
    """
    cells = feature.reshape(-1, 4)[feature.reshape(-1, 4)[:, 2] > 0]
    left, top = cells[:, :2].min(0).tolist()
    right, bottom = (cells[:, :2] + cells[:, 2:]).max(0).tolist()
    whole = Rectangle(left, top, right - left, bottom - top, -1.0)
    positive, counts = np.unique(feature[0][feature[0, :, 2] > 0], axis=0, return_counts=True)
    parts = zip(positive.tolist(), counts.tolist(), strict=True)
    return Feature((whole, *(Rectangle(x, y, w, h, 1.0 + count) for (x, y, w, h), count in parts)))
