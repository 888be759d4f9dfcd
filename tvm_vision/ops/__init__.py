"""What each operator computes. Nothing here names a target or a thread."""

from . import (
    cascade,
    grouping,
    haar,
    hog,
    integral,
    interchange,
    letterbox,
    proposal,
    pyramid,
    region,
    sorting,
    stumps,
    suppression,
    yolo,
)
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
        integral.integral_image,
        haar.haar_features,
        haar.normalised_features,
        stumps.best_stumps,
        stumps.pack_ranks,
        stumps.ranked_stumps,
        cascade.cascade_hits,
        cascade.grey,
        cascade.crop_windows,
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
