"""Measuring the time of each stage of a pipeline."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Stopwatch:
    """Adds the duration of each `with stopwatch(stage):` block to `seconds[stage]`."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - start


def compute_percentiles(values: Iterable[float]) -> dict[str, float]:
    """Return the 50th and 99th percentiles of `values`, under the keys "p50" and "p99"."""
    ordered = sorted(values)
    return {f"p{rank}": ordered[(len(ordered) - 1) * rank // 100] for rank in (50, 99)}
