"""Returning the fewest layers to FP16 that bring INT8 within its budget."""

from collections.abc import Callable, Mapping
from functools import cache

from msgspec import structs

from edgeseg.calibration.layers import Layer, int8_share
from edgeseg.model_file.metadata import AccuracyResult, QuantizationConfig

MIN_SHARE = 0.2  # of the multiply-accumulates; with less in INT8, FP16 is the better file


def search(
    start: QuantizationConfig,
    layers: Mapping[str, Layer],
    judge: Callable[[QuantizationConfig], AccuracyResult],
    max_drop: float,
) -> QuantizationConfig:
    """The most sensitive go first. If no plan meets the budget, this gives the last one tried."""
    sensitivities = start.calibration.sensitivities
    ranked = sorted(sensitivities, key=sensitivities.__getitem__, reverse=True)
    counts = range(len(ranked))
    most = max((n for n in counts if int8_share(layers, ranked[n:]) >= MIN_SHARE), default=0)

    @cache
    def attempt(count: int) -> tuple[bool, QuantizationConfig]:
        plan = structs.replace(start, fp16_layers=tuple(ranked[:count]))
        verdict = judge(plan)
        return verdict.is_within_tolerance(max_drop), structs.replace(plan, accuracy=verdict)

    too_few, enough = -1, 0
    while not attempt(enough)[0]:
        if enough == most:
            return attempt(most)[1]
        too_few, enough = enough, min(most, max(1, 2 * enough))
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if attempt(middle)[0] else (middle, enough)
    return attempt(enough)[1]
