"""Seeded inputs for the Viola-Jones operators."""

import numpy as np
from scipy.ndimage import gaussian_filter

from tvm_vision import reference
from tvm_vision.api.cascade.haar import haar_feature_set
from tvm_vision.detect.cascade import Cascade
from tvm_vision.detect.cascade.model import CODES, Block, Feature, LbpNode, Node, Rectangle, Size, Stage


def textures(rng: np.random.Generator, count: int, width: int, height: int) -> np.ndarray:
    """uint8 [count, height, width]: blurred noise."""
    blurred = gaussian_filter(rng.standard_normal((count, height, width), "float32"), 1.5, axes=(1, 2))
    return (128 + 250 * blurred).clip(0, 255).astype("uint8")


def labeled_patches(rng: np.random.Generator, count: int, side: int, contrast: float) -> tuple[np.ndarray, np.ndarray]:
    """Patches, and uint8 labels. The first third are 1, and have one texture blended in."""
    patches = textures(rng, count + 1, side, side)
    labels = np.arange(count) < count // 3
    blended = patches[1:] + contrast * labels[:, None, None] * (patches[0] - 128.0)
    return blended.clip(0, 255).astype("uint8"), labels.astype("uint8")


def haar_inputs(rng: np.random.Generator, features: int, samples: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    every = haar_feature_set(side, side)
    chosen = np.sort(rng.choice(len(every), features, replace=False))
    return reference.integral_image(labeled_patches(rng, samples, side, 1)[0]), every[chosen]


def stump_inputs(rng: np.random.Generator, features: int, samples: int, spread: float = 30) -> tuple[np.ndarray, ...]:
    """Values that lean toward their labels, their order, the labels and weights."""
    labels = rng.integers(2, size=samples, dtype="uint8")
    weights = rng.lognormal(0, 1, samples)
    values = (spread * (rng.normal(size=(features, samples)) + rng.normal(size=(features, 1)) * labels)).astype("int32")
    return values, values.argsort(stable=True), labels, weights / weights.sum()


def random_cascade(
    rng: np.random.Generator, window: Size, trees: tuple[int, ...], *, depth: int = 1, tilted: bool = False
) -> Cascade:
    """Each stage has that many `trees`, and passes about half of the windows of a texture."""

    def feature() -> Feature:
        is_tilted = tilted and rng.random() < 0.5
        w, h = rng.integers(1, min(window) // 2, 2).tolist()
        left, bottom = (h, w + h) if is_tilted else (0, h)
        weights = [[1.0, -1.0], [2.0, -1.0, -1.0]][rng.integers(2)]
        corners = rng.integers((left, 0), (window[0] - w, window[1] - bottom), (len(weights), 2), endpoint=True)
        placed = zip(corners.tolist(), weights, strict=True)
        return Feature(tuple(Rectangle(x, y, w, h, weight) for (x, y), weight in placed), is_tilted)

    def node(levels: int) -> Node:
        leaf = rng.uniform(0.1, 1)
        sides = [node(levels - 1) if levels > 1 and rng.random() < 0.6 else value for value in (leaf, -leaf)]
        return Node(feature(), rng.normal(0, 0.002), *sides)

    return Cascade(window, tuple(Stage(tuple(node(depth) for _ in range(count)), 0.0) for count in trees))


def random_lbp_cascade(rng: np.random.Generator, window: Size, trees: tuple[int, ...], *, depth: int = 1) -> Cascade:
    """As `random_cascade`, of local binary patterns."""

    def node(levels: int) -> LbpNode:
        leaf = rng.uniform(0.1, 1)
        size = rng.integers(1, np.floor_divide(window, 3), endpoint=True)
        block = Block(*rng.integers(window - 3 * size, endpoint=True).tolist(), *size.tolist())
        sides = [node(levels - 1) if levels > 1 and rng.random() < 0.6 else value for value in (leaf, -leaf)]
        return LbpNode(block, frozenset(rng.permutation(CODES)[: CODES // 2].tolist()), *sides)

    return Cascade(window, tuple(Stage(tuple(node(depth) for _ in range(count)), 0.0) for count in trees))
