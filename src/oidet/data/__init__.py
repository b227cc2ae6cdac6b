"""Datasets on disk: finding, fetching, indexing and checking them. No torch."""
