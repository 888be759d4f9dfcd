"""Discrete AdaBoost for one stage of a cascade."""

import math
from typing import NamedTuple

import numpy as np

from tvm_vision.detect.cascade.model import Node, Stage

from .features import as_weighted
from .matrix import SortedMatrix

_MIN_ERROR = 1e-6
"""Errors count as at least this, so that votes are finite. A stump whose error is this close to 0.5 is useless."""


class Stump(NamedTuple):
    feature: int
    threshold: float
    vote: float
    """What it adds to the stage's total for a value below the threshold. Any other value subtracts as much."""


class StageRecord(NamedTuple):
    """A stage, or as much of one as has been trained."""

    stumps: list[Stump]
    threshold: float = 0.0

    def stage(self, features: np.ndarray) -> Stage:
        trees = (Node(as_weighted(features[s.feature]), s.threshold, s.vote, -s.vote) for s in self.stumps)
        return Stage(tuple(trees), self.threshold)


class Booster:
    """Adds stumps to a stage, and keeps its threshold where `hit_rate` of the positives pass."""

    def __init__(self, matrix: SortedMatrix, labels: np.ndarray, hit_rate: float) -> None:
        self._matrix = matrix
        self._labels = labels
        self._hit_rate = hit_rate
        self._weights = np.where(labels, 0.5 / labels.sum(), 0.5 / (~labels).sum())
        self._totals = np.zeros(len(labels))
        self.record = StageRecord([])
        self.hit_rate = self.false_alarm_rate = 1.0

    def propose(self) -> Stump | None:
        """The best next stump, unless none is better than chance."""
        feature, rank, polarity = self._matrix.best_split(self._weights)
        values = self._matrix.values(feature)
        ordered = np.sort(values)
        below, above = ordered[max(rank - 1, 0)], ordered[rank]
        threshold = middle if (middle := (below + above) / 2) > below else above
        error = max(self._weights[((values < threshold) == (polarity > 0)) != self._labels].sum(), _MIN_ERROR)
        if error > 0.5 - _MIN_ERROR:
            return None
        return Stump(feature, float(threshold), float(np.float32(polarity * math.log((1 - error) / error) / 2)))

    def add(self, stump: Stump) -> None:
        votes = np.where(self._matrix.values(stump.feature) < np.float32(stump.threshold), stump.vote, -stump.vote)
        self._totals += votes
        self._weights *= np.exp(np.where(self._labels, -votes, votes))
        self._weights /= self._weights.sum()
        self.record = StageRecord([*self.record.stumps, stump], self._threshold())
        passes = self._totals >= Stage((), self.record.threshold).least_total
        self.hit_rate, self.false_alarm_rate = passes[self._labels].mean(), passes[~self._labels].mean()

    def _threshold(self) -> float:
        """The stage's threshold: midway from the last positive that has to pass down to the next negative.

        That leaves a margin for positives that training has not seen.
        """
        positives, negatives = np.sort(self._totals[self._labels]), self._totals[~self._labels]
        last = positives[-max(math.ceil(self._hit_rate * len(positives) - 1e-9), 1)]
        rejected = negatives[negatives < last]
        threshold = np.float32((last + rejected.max()) / 2 if len(rejected) else last)
        return float(threshold if threshold <= last else np.nextafter(threshold, np.float32("-inf")))
