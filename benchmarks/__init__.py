"""Benchmarks that produce the figures in docs/performance.md, run with `python -m`."""
