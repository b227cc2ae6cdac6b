"""Devices, launchers, and how the ranks of one job start and end together."""
