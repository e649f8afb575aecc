"""Finds the linear and convolution layers of a rewritten network, and which are quantizable."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor, nn

from edgeseg.models.network import Network
from edgeseg.models.predictor import predict_logits

MIN_MACS = 4_000_000  # Below this, quantizing the input takes more time than INT8 saves.
MIN_MAC_FRACTION = 0.002  # the same limit, for a model so small that no layer reaches MIN_MACS
MIN_INPUT_CHANNELS = 16  # Tensor cores need them. This excludes depthwise and first convolutions.

ForwardHook = Callable[[str, Tensor, Tensor], None]  # receives a layer's name, input and output


@dataclass
class Layer:
    """The cost of one linear or convolution layer, and whether INT8 would speed it up."""

    macs: int  # multiply-accumulates for one frame
    is_quantizable: bool
    shared_input_layer: str  # the first layer that reads the same tensor, whose scale this shares


@contextmanager
def register_forward_hooks(
    network: nn.Module, layer_names: Iterable[str], hook: ForwardHook
) -> Iterator[None]:
    """Inside the block, call `hook` after each of the layers of `network` in `layer_names`."""

    def call_hook(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        hook(name, inputs[0], output)

    with ExitStack() as stack:
        for name in layer_names:
            stack.enter_context(
                network.get_submodule(name).register_forward_hook(partial(call_hook, name))
            )
        yield


def find_layers(rewritten: Network) -> dict[str, Layer]:
    """Run `rewritten` once, and return its linear and convolution layers in execution order."""
    weight_shapes = {
        name: module.weight.shape
        for name, module in rewritten.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d)
    }
    calls: list[tuple[str, int, str]] = []
    recent_inputs: list[tuple[Tensor, str]] = []

    def record_call(name: str, activation: Tensor, output: Tensor) -> None:
        macs = output.numel() * weight_shapes[name][1:].numel()
        first_name = next((first for tensor, first in recent_inputs if tensor is activation), name)
        calls.append((name, macs, first_name))
        recent_inputs[:] = [*recent_inputs[-3:], (activation, first_name)]

    with register_forward_hooks(rewritten, weight_shapes, record_call):
        predict_logits(rewritten, np.zeros((1, 1, 3), np.uint8))
    min_macs = min(MIN_MACS, MIN_MAC_FRACTION * sum(macs for _, macs, _ in calls))
    layers: dict[str, Layer] = {}
    for name, macs, first_name in calls:
        is_quantizable = macs >= min_macs and weight_shapes[name][1] >= MIN_INPUT_CHANNELS
        layers.setdefault(name, Layer(0, is_quantizable, first_name)).macs += macs
    return layers


def compute_int8_fraction(layers: Mapping[str, Layer], int8_names: Iterable[str]) -> float:
    """Return the fraction of the multiply-accumulates of `layers` that are in `int8_names`."""
    total_macs = sum(layer.macs for layer in layers.values())
    return sum(layers[name].macs for name in int8_names) / total_macs
