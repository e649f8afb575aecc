"""Four ways to choose a tensor's range, from one histogram whose size is fixed."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgeseg.calibration.quantizers import ACTIVATION_LEVELS

BINS = 4096
PERCENTILE = 99.99
# The numbers of bins that a search tries to keep: from one for each level, to all.
CANDIDATES = np.unique(np.geomspace(ACTIVATION_LEVELS + 1, BINS, 32).round().astype(int))

Counts = NDArray[np.float64]


class Histogram:
    """Of magnitudes from 0 to `top`."""

    def __init__(self, top: float) -> None:
        self.top = max(top, 1e-12)
        self.counts = np.zeros(BINS)

    def add(self, values: Tensor) -> None:
        self.counts += (
            torch.histc(values.abs().clamp_(max=self.top), BINS, 0, self.top).cpu().numpy()
        )

    def range(self, observer: str) -> float:
        return self.top * OBSERVERS[observer](self.counts) / BINS


def _percentile(counts: Counts) -> int:
    return 1 + int(np.searchsorted(counts.cumsum(), counts.sum() * PERCENTILE / 100))


def _least_squared_error(counts: Counts) -> int:
    centres = np.arange(BINS) + 0.5

    def error(kept: int) -> float:
        step = kept / ACTIVATION_LEVELS
        rounded = np.minimum((centres / step).round(), ACTIVATION_LEVELS) * step
        return counts @ (rounded - centres) ** 2

    return int(min(CANDIDATES, key=error))


def _least_divergence(counts: Counts) -> int:
    """The range at which the rounded distribution is nearest to the real one."""
    counts = np.concatenate([counts[1:2], counts[1:]])  # ReLU's zeros are exact at any scale.

    def divergence(kept: int) -> float:
        real = counts[:kept].copy()
        real[-1] += counts[kept:].sum()
        levels = np.arange(kept) * (ACTIVATION_LEVELS + 1) // kept
        used = real > 0
        spread = np.bincount(levels, counts[:kept]) / np.maximum(np.bincount(levels, used), 1)
        real, rounded = real[used], np.maximum(spread[levels][used], 1e-3)
        return real @ np.log(real / rounded * rounded.sum() / real.sum()) if used.any() else 0

    return int(min(reversed(CANDIDATES), key=divergence))


# Each gives the number of bins to keep.
OBSERVERS: dict[str, Callable[[Counts], int]] = {
    "minmax": len,
    "percentile": _percentile,
    "entropy": _least_divergence,
    "mse": _least_squared_error,
}
