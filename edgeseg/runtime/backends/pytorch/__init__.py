"""Running a model file's ONNX graph in PyTorch."""
