"""Training stage after stage."""

import sys

import attrs
import numpy as np
from tqdm import tqdm

from tvm_vision.detect.cascade import Cascade
from tvm_vision.detect.cascade.model import ACCEPT_ALL
from tvm_vision.runtime.place import Place

from .boosting import Booster, StageRecord, Stump
from .checkpoint import Checkpoint
from .features import feature_pool
from .matrix import SortedMatrix
from .negatives import draw, mine, passing

_ENOUGH_CONTRAST = "a standard deviation above 10, which the detector needs"


@attrs.frozen
class Settings:
    """The options that decide which stumps are chosen. A checkpoint made with other values is refused."""

    hit_rate: float
    false_alarm_rate: float
    max_stumps: int
    negatives_per_stage: int
    max_features: int
    seed: int


@attrs.define(eq=False)
class Trainer:
    place: Place
    positives: np.ndarray
    negatives: np.ndarray | list[np.ndarray]
    """Patches, or images to mine."""
    settings: Settings
    memory: int
    checkpoint: Checkpoint | None
    progress: bool
    _features: np.ndarray = attrs.field(init=False)
    _records: list[StageRecord] = attrs.field(init=False, factory=list)

    def train(self, stages: int) -> Cascade:
        rng = np.random.default_rng(self.settings.seed)
        self._features = feature_pool(self._window, self.settings.max_features, rng)
        self._records, begun = self.checkpoint.read(len(self._features)) if self.checkpoint else ([], [])
        self._save(begun)  # A path that cannot be written shows before any work is done.
        if self._records or begun:
            self._say(f"Resuming after {len(self._records)} stages and {len(begun)} stumps.")
        with tqdm(
            total=stages, initial=min(len(self._records), stages), unit="stage", disable=not self.progress
        ) as bar:
            while len(self._records) < stages and (record := self._next_stage(begun, bar)):
                self._records.append(record)
                self._save(begun := [])
                bar.update()
        if not self._records:
            raise ValueError("no feature tells the positives from the negatives with this hit_rate and max_stumps")
        return self._cascade(self._records[:stages])

    @property
    def _window(self) -> tuple[int, int]:
        return self.positives.shape[2], self.positives.shape[1]

    def _cascade(self, records: list[StageRecord]) -> Cascade:
        return Cascade(self._window, tuple(record.stage(self._features) for record in records) or (ACCEPT_ALL,))

    def _next_stage(self, begun: list[Stump], bar: tqdm) -> StageRecord | None:
        bar.set_postfix_str("finding negatives")
        positives, negatives = self._samples()
        if not len(negatives):
            self._say(f"Stopping after {len(self._records)} stages: no negative passes them.")
            return None
        bar.set_postfix_str("sorting features")
        labels = np.arange(len(positives) + len(negatives)) < len(positives)
        matrix = SortedMatrix(self.place, np.concatenate([positives, negatives]), labels, self._features, self.memory)
        booster = Booster(matrix, labels, self.settings.hit_rate)
        for count in range(self.settings.max_stumps):
            if (stump := begun[count] if count < len(begun) else booster.propose()) is None:
                break
            booster.add(stump)
            if count >= len(begun):
                self._save(booster.record.stumps)
            bar.set_postfix_str(f"{count + 1} stumps, false alarms {booster.false_alarm_rate:.1%}")
            if booster.false_alarm_rate <= self.settings.false_alarm_rate:
                break
        if booster.false_alarm_rate == 1:
            self._say(f"Stopping after {len(self._records)} stages: another would reject no negative.")
            return None
        self._say(
            f"Stage {len(self._records) + 1}: {len(booster.record.stumps)} stumps pass {booster.hit_rate:.1%} of "
            f"{len(positives):,} positives and {booster.false_alarm_rate:.1%} of {len(negatives):,} negatives."
        )
        return booster.record

    def _samples(self) -> tuple[np.ndarray, np.ndarray]:
        """The positives and negatives that pass the stages so far. Each stage is seeded anew, so that it can resume."""
        cascade = self._cascade(self._records)
        wanted = self.settings.negatives_per_stage
        rng = np.random.default_rng([self.settings.seed, len(self._records) + 1])
        if not len(positives := passing(self.place, cascade, self.positives)):
            raise ValueError(f"positives: expected a patch with {_ENOUGH_CONTRAST}, got none")
        if isinstance(self.negatives, list):
            negatives = mine(self.place, cascade, self.negatives, wanted, rng)
        else:
            negatives = draw(passing(self.place, cascade, self.negatives), wanted, rng)
        if not self._records:
            if not len(negatives):
                raise ValueError(
                    f"negatives: expected a window of the positives' size with {_ENOUGH_CONTRAST}, got none"
                )
            if low_contrast := len(self.positives) - len(positives):
                self._say(f"Leaving out {low_contrast:,} positives without {_ENOUGH_CONTRAST}.")
        return positives, negatives

    def _save(self, begun: list[Stump]) -> None:
        if self.checkpoint:
            self.checkpoint.write(self._records, begun)

    def _say(self, message: str) -> None:
        if self.progress:
            tqdm.write(message, sys.stderr)
