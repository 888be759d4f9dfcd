"""The `tvm-vision` command. Each subcommand imports what it needs when it runs, so that `--help` is instant."""

import argparse
import sys
from collections.abc import Sequence

from tvm_vision import __version__

from . import check, compile, detect, train, tune

_COMMANDS = (check, compile, detect, train, tune)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tvm-vision", description="Exact, fast detection operators for CUDA and CPU.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        command = commands.add_parser(
            module.__name__.rpartition(".")[2], help=module.__doc__, description=module.__doc__
        )
        module.declare(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except (ValueError, TypeError, OSError, RuntimeError) as error:
        print(f"tvm-vision: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
