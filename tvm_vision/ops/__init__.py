"""What each operator computes. Nothing here names a target or a thread."""

from . import grouping, hog, interchange, letterbox, proposal, pyramid, region, sorting, suppression, yolo
from .definition import Definition

DEFINITIONS: dict[str, Definition] = {
    definition.__name__: definition
    for definition in (
        sorting.argsort,
        sorting.sort,
        sorting.topk,
        suppression.nms,
        suppression.batched_nms,
        suppression.multiclass_nms,
        proposal.proposal,
        region.region,
        letterbox.unletterbox,
        yolo.yolo_detect,
        yolo.yolox_detect,
        yolo.yolov8_detect,
        pyramid.pyramid,
        interchange.all_class_nms,
        interchange.valid_rows,
        interchange.table_nms,
        grouping.group_boxes,
        hog.hog,
        hog.hog_scores,
        hog.hog_detect,
    )
}
