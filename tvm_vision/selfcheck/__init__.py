"""Running every operator against the reference, on inputs that are made up on the spot."""
