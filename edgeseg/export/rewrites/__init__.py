"""Exact rewrites of a network for inference. Each changes a network in place."""

import torch

from edgeseg.export.rewrites.attention import make_attention_static
from edgeseg.export.rewrites.batch_norm import fold_batch_norms
from edgeseg.export.rewrites.head import project_before_resizing
from edgeseg.export.rewrites.layer_norm import fold_layer_norms
from edgeseg.export.rewrites.layer_scale import fold_layer_scales
from edgeseg.export.rewrites.levels import merge_level_projections
from edgeseg.export.rewrites.normalization import fold_normalisation
from edgeseg.export.rewrites.pointwise import make_linear_layers_pointwise
from edgeseg.export.rewrites.positions import fix_positions
from edgeseg.models.module_transforms import set_weights, shallow_copy
from edgeseg.models.network import Network

REWRITES = (
    fold_normalisation,
    fix_positions,
    fold_layer_scales,
    merge_level_projections,
    make_attention_static,
    fold_layer_norms,
    fold_batch_norms,
    project_before_resizing,
    make_linear_layers_pointwise,
)


def rewrite_network(network: Network, keep_gradients: bool = False) -> Network:
    """A network that computes the same logits with less work. It may share tensors with the first.

    With `keep_gradients`, its gradients reach the weights of `network`.
    """
    rewritten = shallow_copy(network).eval()
    with torch.set_grad_enabled(keep_gradients):
        for apply in REWRITES:
            apply(rewritten)
        for module in rewritten.modules():
            set_weights(module, **dict(module.named_parameters(recurse=False)))
    return rewritten.eval()
