"""The workloads of `benchmark.py`, and how they are measured."""

from . import proposal, sorting, suppression, yolo

WORKLOADS = [workload for area in (sorting, suppression, proposal, yolo) for workload in area.WORKLOADS]
