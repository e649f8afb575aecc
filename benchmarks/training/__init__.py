"""Benchmarks of training speed and distillation."""
