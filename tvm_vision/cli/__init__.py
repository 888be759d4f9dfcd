"""The `tvm-vision` command. Each subcommand imports what it needs when it runs, so that `--help` is instant."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from tvm_vision import __version__

from . import check, compile, detect, train, tune
from .messages import fatal, one_line_warnings, printable
from .signals import exit_status, termination_as_interrupt

_COMMANDS = (check, compile, detect, train, tune)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with termination_as_interrupt(), one_line_warnings():
            status = args.run(args)
            sys.stdout.flush()
            return status
    except (ValueError, TypeError, OSError, RuntimeError) as error:
        _discard_unwritable_output()
        print(fatal(error), file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        return exit_status(interrupt)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tvm-vision", description="Exact, fast detection operators for CUDA and CPU.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        command = commands.add_parser(
            module.__name__.rpartition(".")[2], help=module.__doc__, description=module.__doc__
        )
        module.declare(command)
        command.set_defaults(run=module.run)
    return parser


def _discard_unwritable_output() -> None:
    """After a closed pipe or a full disk, Python's own flush at exit would report the failure a second time."""
    try:
        sys.stdout.flush()
    except OSError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
