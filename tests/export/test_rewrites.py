import pytest
import torch
from torch import nn

from edgeseg.export import rewrites
from edgeseg.models.decoders.segformer import SegFormerDecoder
from edgeseg.models.encoders.vit import LayerScale, PositionEmbedding
from edgeseg.models.layers import Attention, BatchNorm, MixFFN, Projection
from edgeseg.models.network import Normalize
from tests.support.networks import build_tiny_network, generate_random_images

REMOVES = {
    rewrites.fold_normalisation: lambda module: isinstance(module, Normalize),
    rewrites.fix_positions: lambda module: isinstance(module, PositionEmbedding),
    rewrites.fold_layer_scales: lambda module: isinstance(module, LayerScale),
    rewrites.merge_level_projections: lambda module: (
        isinstance(module, SegFormerDecoder) and isinstance(module.levels[0], nn.Linear)
    ),
    rewrites.make_attention_static: lambda module: isinstance(module, Attention),
    rewrites.fold_layer_norms: lambda module: (
        hasattr(module, "ffn_norm") and bool(module.ffn_norm.bias.any())
    ),
    rewrites.fold_batch_norms: lambda module: isinstance(module, BatchNorm),
    rewrites.project_before_resizing: lambda module: isinstance(module, Projection),
    rewrites.make_linear_layers_pointwise: lambda module: (
        isinstance(module, MixFFN) and isinstance(module.expand, nn.Linear)
    ),
}


def networks():
    return [
        build_tiny_network(),
        build_tiny_network("segformer_b0"),
        build_tiny_network("setr_mla_s", layer_scale=True),
    ]


def contains(network, is_unwanted):
    return any(map(is_unwanted, network.modules()))


@pytest.mark.parametrize("apply", rewrites.REWRITES)
@torch.no_grad()
def test_each_rewrite_does_its_work_and_keeps_the_logits(apply):
    subjects = [network for network in networks() if contains(network, REMOVES[apply])]
    assert subjects
    for network in subjects:
        images = generate_random_images(network.metadata.size)
        expected = network(images)
        if apply is rewrites.fold_layer_norms:
            rewrites.make_attention_static(network)
        apply(network)
        assert not contains(network, REMOVES[apply])
        torch.testing.assert_close(network.eval()(images), expected, atol=1e-4, rtol=1e-4)


def test_all_rewrites_together_do_their_work_and_leave_the_original_alone():
    for network, untouched in zip(networks(), networks(), strict=True):
        rewritten = rewrites.rewrite_network(network)
        assert not any(contains(rewritten, is_unwanted) for is_unwanted in REMOVES.values())
        torch.testing.assert_close(network.state_dict(), untouched.state_dict(), atol=0, rtol=0)
