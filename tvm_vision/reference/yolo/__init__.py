"""YOLO post-processing: the region layer, decoding, masks and poses."""
