"""Delimited text and small text files, as people save them."""
