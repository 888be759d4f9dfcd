"""Sharing jobs among the CPU's threads."""

from collections.abc import Iterator
from typing import Any

from tvm import tirx

from tvm_vision.language import ir
from tvm_vision.language.expr import Expr, as_expr

_WORKERS = 64


def alone_or_together(jobs: Expr, are_quick: Expr, alone: Iterator[Any], together: Iterator[Any]) -> Iterator[Any]:
    """The loop on the caller's thread for a single job or where `are_quick` holds, and else the loop on all threads."""
    if isinstance(jobs, tirx.IntImm) and jobs.value == 1:
        yield from alone
    elif are_quick is None:
        yield from together
    else:
        with ir.cases() as case:
            with case(are_quick):
                yield from alone
            with case():
                yield from together


class Workers:
    """Each worker has its own part of the scratch memory, and takes jobs in turn.

    Where `are_quick` holds, the jobs take less time than starting a thread does, so the caller's thread does them all.
    """

    def __init__(self, jobs: Expr, are_quick: Expr = None) -> None:
        self._jobs, self._are_quick, self.count = as_expr(jobs), are_quick, tirx.min(jobs, _WORKERS)

    def __iter__(self) -> Iterator[tuple[Expr, Expr]]:
        """(worker, job)"""
        are_quick = None if self._are_quick is None else tirx.any(self._jobs == 1, self._are_quick)
        return alone_or_together(self._jobs, are_quick, self._alone(), self._together())

    def _alone(self) -> Iterator[tuple[Expr, Expr]]:
        for job in ir.loop(self._jobs):
            yield 0, job

    def _together(self) -> Iterator[tuple[Expr, Expr]]:
        for worker in ir.parallel(self.count):
            for job in ir.loop(worker, self._jobs, self.count):
                yield worker, job
