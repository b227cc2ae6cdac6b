"""Fetching Open Images, whole or in part."""
