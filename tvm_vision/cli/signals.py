"""Makes SIGTERM and SIGHUP end a command as Ctrl-C does, so that its cleanup runs."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

from tvm_vision.lifetime import Terminated


@contextlib.contextmanager
def termination_as_interrupt() -> Iterator[None]:
    """A signal that the caller handles or ignores, as `nohup` does, is left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if is_main and signal.getsignal(n) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, _interrupt)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def exit_status(interrupt: KeyboardInterrupt) -> int:
    """The shell's: 128 plus the signal's number."""
    return 128 + (interrupt.number if isinstance(interrupt, Terminated) else signal.SIGINT)


def _interrupt(number: int, _frame: object) -> None:
    """`timeout` and service managers signal more than once. A repeat must not cut the cleanup short."""
    handled = sys.exception()
    while handled and not isinstance(handled, KeyboardInterrupt):
        handled = handled.__context__
    if not handled:
        raise Terminated(number)
