"""torchvision's three detectors, computing what MMDetection's compute."""
