"""Counting the multiply-accumulates of linear layers, convolutions and attention products."""

from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from edgeseg.models.network import Network

FLOPS_PER_MAC = 2


@torch.no_grad()
def count_gmacs(meta_network: Network) -> float:
    """Return the billions of multiply-accumulates for one image, on the meta device."""
    width, height = meta_network.metadata.size
    with FlopCounterMode(display=False) as counter, _CallCache(counter) as cache:
        meta_network(torch.zeros(1, height, width, 3, dtype=torch.uint8, device="meta"))
    return cache.flop_count / FLOPS_PER_MAC / 1e9


class _CallCache(TorchFunctionMode):
    """Sums the counts of `counter`, and runs each distinct call on meta tensors only once.

    Meta kernels are slow and blocks repeat: without the cache, the presets take five times as long.
    """

    _results: ClassVar[dict[Hashable, tuple[Any, int]]] = {}

    def __init__(self, counter: FlopCounterMode) -> None:
        super().__init__()
        self._counter, self.flop_count = counter, 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        key = (function, _get_signature(args), _get_signature(list(kwargs.items())))
        if key not in self._results:
            previous_total = self._counter.get_total_flops()
            result = function(*args, **kwargs)
            self._results[key] = result, self._counter.get_total_flops() - previous_total
        result, flop_count = self._results[key]
        self.flop_count += flop_count
        return result


def _get_signature(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    return tuple(map(_get_signature, value)) if isinstance(value, list | tuple) else repr(value)
