"""Passes over the ONNX graph, one in each file."""
