"""The workloads of `benchmark.py`, and how they are measured."""

from . import cascades, proposal, sorting, suppression, yolo

WORKLOADS = [workload for area in (sorting, suppression, proposal, yolo, cascades) for workload in area.WORKLOADS]
