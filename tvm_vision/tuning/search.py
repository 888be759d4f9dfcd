"""The search, by coordinate descent: each single change to the best settings, and then the helpful ones together."""

import importlib.util
import itertools
import math
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import NamedTuple

import attrs
import tvm
from tqdm import tqdm
from tvm.support.popen_pool import PopenPoolExecutor, PopenWorker

from tvm_vision.api.call import choose_again
from tvm_vision.compiler import logs
from tvm_vision.compiler.cache import entry_folder, remove_abandoned_builds
from tvm_vision.compiler.logs import Record
from tvm_vision.compiler.settings import best, config_key, gains, tuned, user_logs
from tvm_vision.compiler.tunables import Change
from tvm_vision.compiler.variant import Settings, Variant

from . import trial
from .capture import Tracker, Workload, capture
from .outcome import TuningOutcome

_COMPILE_SECONDS = 600
_LONGEST_BUDGET = 1e8
_HELPFUL_GAIN = 1.02


class _Candidate(NamedTuple):
    workload: Workload
    variant: Variant

    @property
    def module(self) -> Path:
        """It is in the cache, so that another size, a later run and the user's calls need not compile it again."""
        return entry_folder(self.variant, self.workload.target)


@attrs.define
class Search:
    jobs: int
    timeout: float = 60
    """Seconds for one candidate to be checked and timed."""
    folder: Path = attrs.field(factory=user_logs)
    """The folder of the logs."""
    tracker: Tracker | None = None
    _builds: dict[Path, Future[None]] = attrs.field(factory=dict, init=False)
    _worker: PopenWorker = attrs.field(factory=PopenWorker, init=False)

    def run(self, functions: Mapping[str, Callable[[], object]], budget: float) -> list[TuningOutcome]:
        """Tunes the calls of some named functions until nothing is left to try, or `budget` seconds are over."""
        if missing := [name for name in ("cloudpickle", "psutil") if not importlib.util.find_spec(name)]:
            raise RuntimeError(f"tuning needs the tune extra: run `pip install {' '.join(missing)}`")
        self._require_server()
        deadline = time.monotonic() + min(budget, _LONGEST_BUDGET)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as inputs:
            named = tqdm(functions.items(), "running", unit="workload", leave=False, disable=None)
            workloads = [w for name, function in named for w in capture(function, name, Path(inputs), self.tracker)]
            self._search(workloads, deadline)
        return list(map(self._outcome, workloads))

    def _search(self, workloads: list[Workload], deadline: float) -> None:
        pool = PopenPoolExecutor(self.jobs, _COMPILE_SECONDS)
        try:
            # The settings in use are always timed, or a short search could replace them with worse ones.
            in_use = {w: tuned(w.variant, str(w.target), w.elements).settings for w in workloads}
            first = [c for w in workloads for c in itertools.chain(*self._missing([w], [{}, in_use[w]]))]
            self._run_round(list(dict.fromkeys(first)), pool, None)
            while time.monotonic() < deadline and (candidates := self._next_round(workloads)):
                self._run_round(candidates, pool, deadline)
        finally:
            for build in self._builds.values():
                build.cancel()
            self._worker.kill()
            pool.shutdown(wait=False)
            choose_again()
            remove_abandoned_builds()

    def _next_round(self, workloads: list[Workload]) -> list[_Candidate]:
        """Searches each workload alone and with its size class, round-robin so that a short budget reaches all."""
        classes = defaultdict(list)
        for w in workloads:
            classes[w.target, w.variant.operator, logs.size_class(w.elements)].append(w)
        groups = [[w] for w in workloads] + [group for group in classes.values() if len(group) > 1]
        turns = itertools.zip_longest(*map(self._untried, groups), fillvalue=[])
        return list(dict.fromkeys(candidate for turn in turns for candidates in turn for candidate in candidates))

    def _untried(self, group: list[Workload]) -> list[list[_Candidate]]:
        changes = list({repr(change): change for workload in group for change in workload.changes}.values())
        rounds = (self._missing(group, proposals) for proposals in _proposals(changes, self._records(group)))
        return next(filter(None, rounds), [])

    def _missing(self, group: list[Workload], proposals: list[Settings]) -> list[list[_Candidate]]:
        """For each proposal that the log lacks for any workload, those trials."""
        done = {(record.workload, config_key(record.config)) for record in self._records(group)}

        def trials(settings: Settings) -> list[_Candidate]:
            left = [workload for workload in group if (workload.name, config_key(settings)) not in done]
            return [_Candidate(workload, attrs.evolve(workload.variant, settings=settings)) for workload in left]

        return list(filter(None, map(trials, proposals)))

    def _run_round(self, candidates: list[_Candidate], pool: PopenPoolExecutor, deadline: float | None) -> None:
        """While there is time, compiling is over before timing starts, because the two would disturb each other."""
        for c in candidates:
            if c.module not in self._builds and not c.module.exists():
                self._builds[c.module] = pool.submit(trial.build, c.variant, c.workload.target)
        # A fifth of the time is reserved for timing. Builds that have not begun by then are postponed.
        stop = deadline and deadline - (deadline - time.monotonic()) / 5
        running = [build for build in self._builds.values() if not build.done()]
        for build in tqdm(running, "compiling", unit="module", leave=False, disable=None):
            wait([build], stop and max(stop - time.monotonic(), 0))
        self._builds = {module: build for module, build in self._builds.items() if not build.cancel()}
        for c in tqdm(candidates, "timing", unit="trial", leave=False, disable=None):
            is_ready = self._builds[c.module].done() if c.module in self._builds else c.module.exists()
            if is_ready and time.monotonic() < (deadline or math.inf):
                self._try(c)

    def _try(self, candidate: _Candidate) -> None:
        workload, variant = candidate
        us = None
        error = None
        # A failure may be the fault of a server that died, so it has to happen twice.
        for _ in range(2 if self.tracker else 1):
            try:
                if build := self._builds.get(candidate.module):
                    build.result()
                job = workload, candidate.module, self.tracker, self.timeout
                self._worker.send(trial.measure, job, timeout=self.timeout)
                us = max(round(self._worker.recv(), 2), 0.01)
                error = None
                break
            except Exception as failure:
                # After a fault on a GPU, every later call of that process fails.
                self._worker.kill()
                self._require_server()
                error = _summary(failure)
        if error and not variant.settings:
            raise RuntimeError(f"{workload.name} fails with the default settings: {error}")
        record = Record(
            operator=variant.operator,
            size=logs.size_class(workload.elements),
            elements=workload.elements,
            options=variant.options,
            workload=workload.name,
            config=variant.settings,
            us=us,
            error=error,
            device=workload.device,
            tvm=tvm.__version__,
        )
        logs.append(self._log(workload), record)

    def _outcome(self, workload: Workload) -> TuningOutcome:
        records = self._records([workload])
        times = {config_key(r.config): r.us for r in records if r.us}
        settings = best(records)
        about = workload.name, workload.variant.operator, workload.elements
        trials = len(records), sum(record.us is None for record in records)
        return TuningOutcome(*about, settings, times[config_key(settings)], times["{}"], *trials, self._log(workload))

    def _records(self, group: Sequence[Workload]) -> list[Record]:
        wanted = {(w.name, w.elements, w.device, tvm.__version__) for w in group}
        return [r for r in logs.read(self._log(group[0])) if (r.workload, r.elements, r.device, r.tvm) in wanted]

    def _log(self, workload: Workload) -> Path:
        return logs.log_path(self.folder, str(workload.target))

    def _require_server(self) -> None:
        if self.tracker and not trial.count_servers(self.tracker):
            raise RuntimeError(f"the tracker has no server with the key {self.tracker.key!r}")


def _proposals(changes: list[Change], known: list[Record]) -> Iterator[list[Settings]]:
    """Rounds of settings, each to be started once the one before it is complete."""
    found = gains(known)
    yield [{}, *(_changed({}, change) for change in changes)]
    helpful = sorted(changes, key=lambda change: found.get(config_key(_changed({}, change)), 0))
    together: Settings = {}
    for change in helpful:
        if found.get(config_key(_changed({}, change)), 0) >= _HELPFUL_GAIN:
            together = _changed(together, change)
    yield [together]
    yield [_changed(best(known), change) for change in changes if config_key(_changed({}, change)) in found]


def _changed(settings: Settings, change: Change) -> Settings:
    kind, field, value = change
    return settings | {kind: settings.get(kind, {}) | {field: value}}


def _summary(failure: Exception) -> str:
    """One line, without the traceback that a worker puts in its messages."""
    kind = type(failure).__name__
    return " ".join(f"{kind}: {str(failure).rpartition(f'{kind}:')[2]}".split())[:200]
