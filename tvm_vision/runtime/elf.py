"""What a shared library's own bytes say about the machines that can load it."""

import os
import re

HOSTS = {62: "x86_64", 183: "aarch64"}
"""By ELF's `e_machine`."""
THIS_HOST = os.uname().machine


def host_of(library: bytes) -> str:
    machine = int.from_bytes(library[18:20], "little")
    return HOSTS.get(machine, f"ELF machine {machine}")


def glibc_of(library: bytes) -> tuple[int, int]:
    """The oldest glibc that has every symbol version that it refers to."""
    versions = re.findall(rb"\0GLIBC_(\d+)\.(\d+)", library)
    return max(((int(major), int(minor)) for major, minor in versions), default=(2, 0))


def ptx_cuda_of(library: bytes) -> tuple[int, int] | None:
    """The version of CUDA that wrote its PTX, if it holds any."""
    match = re.search(rb"\n// Cuda compilation tools, release (\d+)\.(\d+)", library)
    return (int(match[1]), int(match[2])) if match else None
