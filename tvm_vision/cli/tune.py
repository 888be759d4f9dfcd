"""Autotune operators: search for their fastest settings, and log them for later builds to use."""

import argparse
import functools
import os
from pathlib import Path

from .messages import printable


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words", nargs="*", metavar="WORKLOAD", help="an operator, or a name as --list writes it, with any sizes"
    )
    parser.add_argument("--list", action="store_true", help="name the workloads, and tune nothing")
    parser.add_argument("--target", help="cuda or cpu, or with --tracker a full name such as cuda:sm_90")
    parser.add_argument("--budget", type=float, default=900, metavar="SECONDS", help="default: %(default)s")
    parser.add_argument("--timeout", type=float, default=60, metavar="SECONDS", help="for one trial")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="compilers to run in parallel")
    parser.add_argument("--tracker", metavar="HOST:PORT", help="measure on the servers of this TVM RPC tracker")
    parser.add_argument("--key", help="the key of those servers, which is logged as the device")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="the folder of logs; the default is your own")


def run(args: argparse.Namespace) -> int:
    from tvm_vision.compiler.settings import user_logs
    from tvm_vision.compiler.targets import parse_target
    from tvm_vision.selfcheck import workloads
    from tvm_vision.tuning.capture import Tracker

    from .devices import choose_place

    chosen = workloads.find(args.words)
    if args.list:
        print("\n".join(chosen))
        return 0
    if not (args.budget > 0 and args.timeout > 0 and args.jobs > 0):
        raise ValueError("--budget, --timeout and --jobs have to be above 0")
    tracker = None
    if args.tracker:
        host, _, port = args.tracker.rpartition(":")
        if not (host and port.isdigit() and args.key and args.target):
            raise ValueError("--tracker takes HOST:PORT, and needs --key and --target")
        tracker = Tracker(host, int(port), args.key, parse_target(args.target))
    place, description = choose_place("cpu" if tracker else args.target)

    from tvm_vision.tuning.search import Search

    folder = args.output or user_logs()
    print(printable(f"Tuning on {f'the servers {args.key}' if tracker else description}, into {folder}"), flush=True)
    functions = {name: functools.partial(workloads.run, name, make, place) for name, make in chosen.items()}
    for outcome in Search(args.jobs, args.timeout, folder, tracker).run(functions, args.budget):
        print(outcome)
    return 0
