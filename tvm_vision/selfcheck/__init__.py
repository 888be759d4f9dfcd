"""Checking every operator against the reference, on synthetic inputs."""
