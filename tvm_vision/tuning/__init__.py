"""Autotuning: searching for the schedule settings that run given calls fastest."""
