"""What each setting is: its type, range, default, help and part in a run's identity."""
