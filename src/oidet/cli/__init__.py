"""The only code that sees Hydra or command-line arguments."""
