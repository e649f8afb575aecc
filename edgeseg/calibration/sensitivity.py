"""How much rounding each layer changes the network's answer.

Rounding a layer adds an error to its output. Times the gradient of the loss on labels drawn from
the network's own probabilities, and squared, that error estimates the KL divergence that it
causes. One backward pass so prices every layer, where trying each would take a pass apiece.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from edgeseg.calibration.layers import watching
from edgeseg.calibration.quantizers import fake_quantize_activation, fake_quantize_weight
from edgeseg.imaging.preprocess import Image
from edgeseg.models.module_transforms import set_weights, shallow_copy
from edgeseg.models.network import Network


@dataclass
class Effect:
    """Of rounding one layer with one range. The sums are over all the frames."""

    divergence: float = 0.0  # nats a pixel, once the mean error is corrected
    error_sum: Tensor | int = 0  # of each output channel's mean error
    calls: int = 0

    def bias_correction(self) -> list[float]:
        if not self.calls:  # A block after the last that the decoder reads.
            return []
        return [
            float(f"{-total / self.calls:.3g}")
            for total in torch.as_tensor(self.error_sum).tolist()
        ]


def measure_effects(
    rewritten: Network, candidates: Mapping[str, Sequence[float]], frames: Iterable[Image]
) -> dict[str, dict[float, Effect]]:
    """For each layer, and each of its candidate ranges."""
    effects = {name: {top: Effect() for top in ranges} for name, ranges in candidates.items()}

    def price(name: str, source: Tensor, output: Tensor, gradient: Tensor) -> None:
        layer = shallow_copy(rewritten.get_submodule(name))
        set_weights(layer, weight=fake_quantize_weight(rewritten.get_parameter(f"{name}.weight")))
        for top, effect in effects[name].items():
            error = layer.forward(fake_quantize_activation(source, top)) - output
            mean = error.flatten(0, -2).mean(0)
            effect.divergence += (gradient * (error - mean)).sum(-1).square().sum().item() / 2
            effect.error_sum, effect.calls = effect.error_sum + mean, effect.calls + 1

    def watch(name: str, source: Tensor, output: Tensor) -> None:
        # The first of these layers is where the graph of gradients starts.
        starts.extend([] if output.requires_grad else [output.requires_grad_()])
        output.register_hook(partial(price, name, source.detach(), output.detach()))

    generator, pixels = torch.Generator().manual_seed(0), 0
    for frame in frames:
        starts: list[Tensor] = []
        with torch.enable_grad(), watching(rewritten, candidates, watch):
            logits = rewritten(torch.from_numpy(frame)[None].to(rewritten.device))[0].flatten(1).T
            labels = torch.multinomial(logits.detach().softmax(1).cpu(), 1, generator=generator)
            loss = functional.cross_entropy(logits, labels[:, 0].to(logits.device), reduction="sum")
        if starts:
            torch.autograd.grad(loss, starts, allow_unused=True)
        pixels += len(logits)
    for each in effects.values():
        for effect in each.values():
            effect.divergence /= pixels
    return effects
