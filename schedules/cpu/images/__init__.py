"""Image preprocessing: letterboxing, resizing and pyramids."""
