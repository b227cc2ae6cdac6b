"""Files of predictions: reading, writing, scoring and fusing them. No torch."""
