"""Benchmarks and installation checks for this machine."""
