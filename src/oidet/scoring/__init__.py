"""Matching predictions to true boxes, and what follows from the matches. NumPy only."""
