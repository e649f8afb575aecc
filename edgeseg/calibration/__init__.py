"""INT8 calibration: selects the layers to quantize, their ranges, and measures the accuracy."""
