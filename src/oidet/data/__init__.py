"""Datasets on disk: finding, reading, indexing and checking them. No torch."""
