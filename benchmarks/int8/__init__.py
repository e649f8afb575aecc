"""Benchmarks of INT8 quantization."""
