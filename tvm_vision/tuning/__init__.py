"""Searching for the schedules' best settings, and the logs from which builds take them."""
