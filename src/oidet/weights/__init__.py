"""Reading and writing a detector: checkpoints, other projects' files and ONNX."""
