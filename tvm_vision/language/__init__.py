"""The language that operators are written in: definitions, expressions, and a layer over the IR builder."""
