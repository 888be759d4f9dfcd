"""The workloads of `benchmark.py`, and how they are measured."""

from . import boxes, cascades, frames_to_results, heads, hog, proposal, rois, sorting, suppression, training, yolo

FRAMES = [row for area in (suppression, sorting, yolo) for row in area.FRAMES]
WORKLOADS = [
    workload
    for area in (sorting, suppression, boxes, proposal, heads, rois, yolo, frames_to_results, hog, cascades, training)
    for workload in area.WORKLOADS
]
