"""DETR post-processing: from queries to detections, with no NMS."""
