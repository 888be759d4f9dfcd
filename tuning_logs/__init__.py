"""Measured settings for the schedules, one file for each architecture."""
