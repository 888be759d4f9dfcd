"""Running the C++ compiler, and running a build's steps in parallel."""

import os
import shlex
import shutil
import subprocess
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tvm_vision.runtime.elf import THIS_HOST


class BuildError(RuntimeError):
    """A tool that building needs is missing, or has failed."""


def find_compiler(host: str = THIS_HOST) -> list[str]:
    """The command of a C++ compiler for a CPU architecture, with any flags that `CXX` gives it."""
    setting = os.environ.get("CXX", "").strip()
    name, *flags = [setting] if os.path.isfile(setting) else shlex.split(setting or "g++")
    found = shutil.which(name)
    if found and (host == THIS_HOST or _triple(found, *flags).startswith(f"{host}-")):
        return [found, *flags]
    if host == THIS_HOST:
        raise BuildError(
            f"building an operator needs a C++ compiler, and {name} was not found: install g++, or set CXX"
        )
    if cross := shutil.which(f"{host}-linux-gnu-g++"):
        return [cross]
    package = f"g++-{host.replace('_', '-')}-linux-gnu"
    raise BuildError(f"building for {host} needs a C++ cross compiler: install {package}, or set CXX to one")


def _triple(*compiler: str) -> str:
    return subprocess.run([*compiler, "-dumpmachine"], capture_output=True, text=True, check=False).stdout


def run_tool(*command: str | Path, folder: Path | None = None) -> None:
    """The tool runs in `folder` and keeps its temporary files there, so they go with it even if the tool is killed."""
    environment = os.environ | {"TMPDIR": str(folder.absolute())} if folder else None
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", check=False, cwd=folder, env=environment
    )
    if done.returncode:
        raise BuildError(f"{Path(command[0]).name} failed:\n{done.stdout}{done.stderr}".strip())


def in_parallel(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """Each job's result. An executor would refuse the work of a thread that has outlived the main one."""
    results: list[Any] = [None] * len(jobs)
    errors: list[Exception] = []

    def work(number: int) -> None:
        try:
            results[number] = jobs[number]()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(len(jobs))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return results
