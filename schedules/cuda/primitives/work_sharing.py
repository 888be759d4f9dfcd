"""Work sharing within one launch: a block that meets a large job offers it to idle helper blocks.

A job is a sequence of tasks, which blocks claim in order from an atomic counter. A task waits only for earlier tasks,
and those belong to blocks that are already running, so no order of blocks can deadlock. The owner claims tasks too, and
so finishes its job even if no helper ever runs.
"""

from collections.abc import Iterator

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, cast

from .block_scan import BlockScan
from .launch import Block
from .memory import atomic, load_volatile, memory_fence

_SIZE, _CLAIMED, _FINISHED = range(3)
"""A job's counters. Its size is positive while it has tasks to claim."""
_EXPECTED, _OPEN, _ADMITTED = range(3)
"""A launch's counters: the jobs that may yet be offered or are open, those that are open, and those that asked."""
_LAUNCHES = 2
_MAX_POLLS = 4096
"""A few milliseconds. A helper then leaves, in case the block that it waits for cannot start until it does."""
_POLL_NANOSECONDS = 200


class JobCounters:
    """The scratch memory of a `JobBoard`. An earlier launch has to `reset` every job."""

    def __init__(self, program: ir.Program, jobs: Expr) -> None:
        self.count = jobs
        self.of_job = program.array("job_counters", (3, jobs), "int32")
        self.of_launch = program.array("launch_counters", (_LAUNCHES, 3), "int32")

    def reset(self, job: Expr) -> None:
        """Every job is expected in the first launch, and none in the second."""
        for counter in range(3):
            self.of_job[counter, job] = 0
        with ir.when(job == 0):
            for launch in range(_LAUNCHES):
                for counter in range(3):
                    self.of_launch[launch, counter] = self.count if (launch, counter) == (0, _EXPECTED) else 0


class JobBoard:
    """Where owners offer jobs and helpers find them. Each expected job has to be either offered or withdrawn."""

    def __init__(self, block: Block, counters: JobCounters, launch: Expr) -> None:
        self._block = block
        self._jobs = counters.count
        self._of_job = counters.of_job
        self._of_launch = counters.of_launch
        self._launch = launch
        self._scan = BlockScan(block)
        self._mailbox = block.shared("mailbox", 2, "int32")

    def withdraw(self, jobs: Expr = 1) -> None:
        """For one thread: so many expected jobs will not be offered in this launch."""
        atomic("Add", self._of_launch[self._launch, _EXPECTED], -jobs)

    def expect_in_second_launch(self) -> None:
        """For one thread."""
        atomic("Add", self._of_launch[1, _EXPECTED], 1)

    def admits(self, max_jobs: int) -> Expr:
        """Whether this block is among the launch's first `max_jobs` to ask. It is a barrier."""
        is_admitted = ir.variable(False)
        with ir.when(self._block.thread == 0):
            is_admitted.value = atomic("Add", self._of_launch[self._launch, _ADMITTED], 1) < max_jobs
        return self._block.any(is_admitted.value)

    def offer(self, job: Expr, size: Expr) -> None:
        self._block.sync()
        with ir.when(self._block.thread == 0):
            memory_fence()
            atomic("Exch", self._of_job[_SIZE, job], size)
            atomic("Add", self._of_launch[self._launch, _OPEN], 1)

    def find(self) -> tuple[Expr, Expr]:
        """Waits for an open job, and returns it with its size. The size is 0 if there will be none."""
        block = self._block
        job, size = ir.variable(0), ir.variable(0)
        polls = ir.variable(0)
        is_searching = ir.variable(True)
        with ir.repeat(is_searching.value):
            is_searching.value = block.any(self._poll(polls))
            with ir.when(is_searching.value):
                job.value, size.value = self._choose()
                is_searching.value = size.value == 0
        return job.value, size.value

    def tasks(self, job: Expr, count: Expr) -> Iterator[Expr]:
        """A loop over those of a job's `count` tasks that this block claims."""
        block = self._block
        task = ir.variable(self._claim(job))
        with ir.repeat(task.value < count):
            yield ir.let(task.value)
            block.sync()
            with ir.when(block.thread == 0):
                memory_fence()
                atomic("Add", self._of_job[_FINISHED, job], 1)
            task.value = self._claim(job)
        with ir.when(block.thread == 0), ir.when(atomic("Exch", self._of_job[_SIZE, job], 0) > 0):
            atomic("Add", self._of_launch[self._launch, _OPEN], -1)
            self.withdraw()

    def wait(self, job: Expr, tasks: Expr) -> None:
        """Waits until so many tasks have finished, and makes what they wrote visible to the block."""
        block = self._block
        is_waiting = ir.variable(True)
        with ir.repeat(is_waiting.value):
            is_early = ir.variable(False)
            with ir.when(block.thread == 0):
                is_early.value = load_volatile(self._of_job[_FINISHED, job]) < tasks
                with ir.when(tirx.Not(is_early.value)):
                    memory_fence()
            is_waiting.value = block.any(is_early.value)

    def cancel(self, job: Expr, count: Expr) -> None:
        """For one thread: counts the unclaimed tasks as finished."""
        claimed = atomic("Max", self._of_job[_CLAIMED, job], count)
        atomic("Add", self._of_job[_FINISHED, job], tirx.max(count - claimed, 0))

    def _poll(self, polls: ir.Variable) -> Expr:
        """In thread 0, whether a job is open. It waits for one as long as any is expected."""
        is_open = ir.variable(False)
        is_expected = ir.variable(self._block.thread == 0)
        with ir.repeat(is_expected.value, tirx.Not(is_open.value), polls.value < _MAX_POLLS):
            with ir.when(polls.value > 0):
                ir.do(tirx.call_extern("void", "__nanosleep", cast(_POLL_NANOSECONDS, "uint32")))
            expected, opened = (load_volatile(self._of_launch[self._launch, i]) for i in (_EXPECTED, _OPEN))
            is_expected.value = expected > 0
            is_open.value = opened > 0
            polls.value += 1
        return is_open.value

    def _choose(self) -> tuple[Expr, Expr]:
        """Spreads the helpers evenly over the open jobs. The size is 0 if they have all closed meanwhile."""
        block = self._block
        job, size = ir.variable(0), ir.variable(0)
        for other in block.strided(self._jobs):
            other_size = load_volatile(self._of_job[_SIZE, other])
            with ir.when(other_size > 0):
                job.value, size.value = other, other_size
        before, total = self._scan(size.value > 0)
        is_chosen = tirx.all(size.value > 0, before == block.index % tirx.max(total, 1))
        with ir.when(tirx.any(is_chosen, total + block.thread == 0)):
            self._mailbox[0], self._mailbox[1] = job.value, size.value
        return self._receive()

    def _claim(self, job: Expr) -> Expr:
        with ir.when(self._block.thread == 0):
            self._mailbox[0] = atomic("Add", self._of_job[_CLAIMED, job], 1)
        return self._receive()[0]

    def _receive(self) -> tuple[Expr, Expr]:
        self._block.sync()
        message = ir.let(self._mailbox[0]), ir.let(self._mailbox[1])
        self._block.sync()
        return message
