"""Whole runs: a Trainer, a run directory and its results."""
