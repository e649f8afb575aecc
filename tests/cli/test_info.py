"""`edgeseg info`."""

from dataclasses import replace
from pathlib import Path

from edgeseg.models.checkpoint import save_checkpoint
from tests.support.networks import build_tiny_network


def test_info_shows_the_input_range_only_if_the_model_has_one(cli, tiny_model):
    network = build_tiny_network()
    network.metadata = replace(network.metadata, input_range=(0, 1023))
    save_checkpoint(network, Path("deep.safetensors"))
    assert "Input range of 16-bit and float images: 0:1023" in cli("info", "deep.safetensors").out
    assert "Input range" not in cli("info", tiny_model).out
