"""An encoder that is defined outside the package needs only an entry in `ENCODERS`."""

from dataclasses import replace
from typing import Literal

import pytest
import torch
from torch import nn

from edgeseg import EdgesegError, Size
from edgeseg.export.rewrites import rewrite_network
from edgeseg.models.builder import ModelBuilder
from edgeseg.models.checkpoint import load_checkpoint, save_checkpoint
from edgeseg.models.config import ModelConfig
from edgeseg.models.encoders import ENCODERS
from edgeseg.models.encoders.base import EncoderConfig
from edgeseg.models.layers import Conv
from edgeseg.models.network import Network
from edgeseg.models.presets import get_preset
from edgeseg.training.distillation.student import Student
from tests.support.networks import generate_random_images, randomize_parameters

SIZE = Size(128, 64)
PYRAMID = {"strides": (4, 8, 16, 32), "widths": (4, 8, 12, 16)}
SINGLE_SCALE = {"strides": (8, 8, 8, 8), "widths": (8, 8, 8, 8)}


class ToyConfig(EncoderConfig):
    kind: Literal["toy"] = "toy"
    widths: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def feature_widths(self):
        return self.widths

    @property
    def feature_strides(self):
        return self.strides

    def build_encoder(self):
        return ToyEncoder(self)


class ToyEncoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.convs, in_width, in_stride = nn.ModuleList(), 3, 1
        for width, stride in zip(config.widths, config.strides, strict=True):
            self.convs.append(Conv(in_width, width, stride // in_stride, stride // in_stride))
            in_width, in_stride = width, stride

    def forward(self, feature_map):
        return [feature_map := conv(feature_map) for conv in self.convs]


@pytest.fixture
def register_toy_encoder(monkeypatch):
    monkeypatch.setitem(ENCODERS, "toy", ToyConfig)


def build_toy_network(architecture, settings):
    config = ModelConfig(encoder=ToyConfig(**settings), decoder=get_preset(architecture).decoder)
    metadata = ModelBuilder(architecture).build_metadata(3, SIZE)
    config = config.apply_overrides({"head_width": 8})
    return randomize_parameters(Network(replace(metadata, config=config.model_dump())))


@pytest.mark.parametrize(
    ("architecture", "settings", "size_divisor", "logits_grid"),
    [
        ("sasformer_b0", PYRAMID, 64, (16, 32)),
        ("segformer_b0", PYRAMID, 32, (16, 32)),
        ("setr_naive_s", SINGLE_SCALE, 8, (32, 64)),
        ("setr_mla_s", SINGLE_SCALE, 8, (32, 64)),
    ],
)
@torch.no_grad()
def test_registered_encoder_works_with_decoder_checkpoint_rewrites_and_student(
    register_toy_encoder, architecture, settings, size_divisor, logits_grid
):
    network, images = build_toy_network(architecture, settings), generate_random_images(SIZE)
    logits = network(images)
    assert network.config.size_divisor == size_divisor
    assert logits.shape == (2, 3, *logits_grid)
    save_checkpoint(network, "toy.safetensors")
    assert torch.equal(load_checkpoint("toy.safetensors")(images), logits)
    torch.testing.assert_close(rewrite_network(network)(images), logits, atol=1e-3, rtol=1e-3)
    assert Student(network, freeze_encoder=False)(images)[-1].shape == (2, 64, 8, 16)


@pytest.mark.parametrize(
    ("architecture", "settings", "expected_message"),
    [
        ("segformer_b0", SINGLE_SCALE, "needs a four-stage encoder"),
        ("setr_naive_s", PYRAMID, "needs a single-scale encoder"),
    ],
)
def test_decoder_rejects_incompatible_strides(
    register_toy_encoder, architecture, settings, expected_message
):
    with pytest.raises(EdgesegError, match=expected_message):
        build_toy_network(architecture, settings)


def test_unregistered_encoder_is_rejected():
    with pytest.raises(EdgesegError, match=r"kind must be one of mit, .*got 'toy'"):
        build_toy_network("segformer_b0", PYRAMID)
