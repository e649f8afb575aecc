"""Benchmarks of inference latency, throughput and accuracy."""
