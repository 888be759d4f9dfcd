"""The building blocks of definitions and schedules: scalar expressions, and a thin layer over TVM's IR builder."""
