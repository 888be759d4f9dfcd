"""Distributing tasks over the CPU's threads."""

from collections.abc import Iterator
from typing import Any

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, as_expr

MIN_PARALLEL_SCAN = 1 << 20
"""A heuristic: comparing this many floats in vectors takes about as long as starting and joining a thread."""
_MAX_WORKERS = 64
"""The most threads that have scratch memory of their own."""


def serial_or_parallel(tasks: Expr, is_small: Expr, serial: Iterator[Any], parallel: Iterator[Any]) -> Iterator[Any]:
    """The `serial` loop for a single task or where `is_small` holds, and otherwise the `parallel` one."""
    if isinstance(tasks, tirx.IntImm) and tasks.value == 1:
        yield from serial
    elif is_small is None:
        yield from parallel
    else:
        with ir.cases() as case:
            with case(is_small):
                yield from serial
            with case():
                yield from parallel


class Workers:
    """Each worker has its own part of the scratch memory, and takes tasks round-robin.

    Where `is_small` holds, the tasks take less time than starting a thread, so the calling thread runs them all.
    """

    def __init__(self, tasks: Expr, is_small: Expr = None) -> None:
        self._tasks = as_expr(tasks)
        self._is_small = is_small
        self.count = tirx.min(tasks, _MAX_WORKERS)

    def __iter__(self) -> Iterator[tuple[Expr, Expr]]:
        """Yields the index of a worker, and that of a task for it."""
        is_small = None if self._is_small is None else tirx.any(self._tasks == 1, self._is_small)
        return serial_or_parallel(self._tasks, is_small, self._serial(), self._parallel())

    def _serial(self) -> Iterator[tuple[Expr, Expr]]:
        for task in ir.loop(self._tasks):
            yield 0, task

    def _parallel(self) -> Iterator[tuple[Expr, Expr]]:
        for worker in ir.parallel(self.count):
            for task in ir.loop(worker, self._tasks, self.count):
                yield worker, task
