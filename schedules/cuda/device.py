"""What the CUDA programs know about the GPU that they are built for."""

import attrs

_TYPICAL = {
    "compute_75": (40, 64),  # PTX has to fit the least shared memory of any GPU that can run it.
    "sm_75": (40, 64),
    "sm_80": (108, 163),
    "sm_86": (82, 99),
    "sm_87": (16, 163),
    "sm_89": (128, 99),
    "sm_90": (132, 227),
    "sm_100": (148, 227),
    "sm_103": (148, 227),
    "sm_110": (20, 227),
    "sm_120": (170, 99),
    "sm_121": (48, 99),
}
"""For each architecture: the SM count of a common GPU, and the KiB of shared memory that a block can opt in to."""
_UNKNOWN = 80, 99
_CONFIG_MULTIPROCESSORS = 132
"""Configs and tuning logs state numbers of blocks for the H100 SXM, which has this many SMs."""


@attrs.frozen
class Device:
    arch: str
    multiprocessors: int
    """Used to size grids. A wrong count costs time, and changes no result."""
    shared_bytes: int
    """The most shared memory that one block can have."""

    @classmethod
    def typical(cls, arch: str) -> "Device":
        multiprocessors, shared_kib = _TYPICAL.get(arch.rstrip("af"), _UNKNOWN)
        return cls(arch, multiprocessors, shared_kib * 1024)

    def scaled(self, blocks: int) -> int:
        """A config's number of blocks, scaled so that each multiprocessor of this GPU gets as many as on the H100."""
        return max(blocks * self.multiprocessors // _CONFIG_MULTIPROCESSORS, 1)
