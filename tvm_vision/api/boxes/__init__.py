"""Bounding boxes: their formats, IoU, rotated boxes and box coding."""
