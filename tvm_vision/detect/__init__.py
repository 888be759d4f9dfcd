"""The parts of whole detectors that run on the host."""
