"""Exports checkpoints to verified ONNX model files. `exporter.py` lists the stages."""
