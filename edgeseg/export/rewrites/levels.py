"""Merge the two projections in SegFormer's head.

Before: each level is projected to the head's width, and all are then fused by another projection.
After: the fusing projection reads the levels themselves. Nothing but resizing came between the two.
"""

import torch
from torch import nn

from edgeseg.models.decoders.segformer import SegFormerDecoder
from edgeseg.models.module_transforms import build_linear
from edgeseg.models.network import Network


def merge_level_projections(network: Network) -> None:
    decoder = network.decoder
    if not isinstance(decoder, SegFormerDecoder):
        return
    levels = [level for level in decoder.levels if isinstance(level, nn.Linear)]
    if not levels:
        return
    fuse = decoder.fuse
    parts = fuse.linear.weight.split(fuse.widths, 1)
    weight = torch.cat([part @ level.weight for part, level in zip(parts, levels, strict=True)], 1)
    fuse.linear = build_linear(weight, fuse.linear(torch.cat([level.bias for level in levels])))
    fuse.widths = [level.in_features for level in levels]
    decoder.levels = nn.ModuleList(nn.Identity() for _ in levels)
