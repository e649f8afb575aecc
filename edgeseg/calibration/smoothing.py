"""Move a LayerNorm's outlying channels out of its output and into the weights that read it.

An activation has one scale, so one large channel takes the levels from all the others. Each
channel is divided by a power of two, which changes no result even in FP16.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from edgeseg.models.decoders.sasformer import AttentionLayer
from edgeseg.models.decoders.setr import MLADecoder, UpHead
from edgeseg.models.encoders import mit, vit
from edgeseg.models.module_transforms import set_weights

MIN_EXPONENT, MAX_EXPONENT = -4, 12
MIN_GAIN = 1.25  # less is not worth the extra pass that smoothing costs a CPU

Exponents = Mapping[str, Sequence[int]]  # by LayerNorm, then by channel


def find_norm_groups(rewritten: nn.Module) -> dict[str, list[str]]:
    """Each LayerNorm that only linear layers and convolutions read, and those layers."""
    return {
        f"{prefix}.{norm}": [f"{prefix}.{reader}" for reader in readers]
        for prefix, module in rewritten.named_modules()
        for norm, *readers in _groups_in(module)
    }


def _groups_in(module: nn.Module) -> Iterator[tuple[str, ...]]:
    if isinstance(module, mit.Block | vit.Block):
        yield "ffn_norm", "ffn.expand"
        if isinstance(getattr(module, "shrink", None), mit.PatchEmbedding):
            yield "attention_norm", "attention.query", "shrink.conv"
            yield "shrink.norm", "attention.key_value"
        else:
            yield "attention_norm", "attention.query", "attention.key_value"
    elif isinstance(module, AttentionLayer):
        yield "ffn_norm", "ffn.expand"
        if module.context_norm:
            yield "query_norm", "attention.query"
            yield "context_norm", "attention.key_value"
        else:
            yield "query_norm", "attention.query", "attention.key_value"
    elif isinstance(module, UpHead):
        yield "norm", "convs.0.conv"
    elif isinstance(module, MLADecoder):
        for index in range(len(module.norms)):
            yield f"norms.{index}", f"projections.{index}.conv"


def choose_exponents(peaks: Tensor, weights: Sequence[Tensor]) -> list[int]:
    """Share each channel's excess equally between the activation and the weights (SmoothQuant)."""
    columns = torch.stack([weight.abs().transpose(0, 1).flatten(1).amax(1) for weight in weights])
    peaks, columns = peaks.clamp(min=1e-9), columns.amax(0).clamp(min=1e-9)
    exponents = (peaks / columns).log2() / 2
    exponents = (exponents - exponents.median()).round().clamp(MIN_EXPONENT, MAX_EXPONENT)

    def noise(factors: Tensor | int) -> Tensor:
        """Each side is rounded in steps of its largest value, and multiplies all of the other."""
        inputs, weights = peaks / factors, columns * factors
        return torch.hypot(inputs.max() * weights.norm(), weights.max() * inputs.norm())

    return (exponents * (noise(1) > MIN_GAIN * noise(2**exponents))).int().tolist()


def smooth(rewritten: nn.Module, exponents: Exponents) -> None:
    groups = find_norm_groups(rewritten)
    for name, powers in exponents.items():
        norm = rewritten.get_submodule(name)
        assert isinstance(norm, nn.LayerNorm)
        factors = 2.0 ** torch.tensor(powers, device=norm.weight.device)
        set_weights(norm, weight=norm.weight / factors, bias=norm.bias / factors)
        for reader in map(rewritten.get_submodule, groups[name]):
            assert isinstance(reader, nn.Linear | nn.Conv2d)
            shape = (-1, *[1] * (reader.weight.ndim - 2))
            set_weights(reader, weight=reader.weight * factors.reshape(shape))
