"""Tests that every architecture must pass. Presets that differ only in depth share a case."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from edgeseg import Size, export_model
from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.distributed import DistributedContext
from edgeseg.export.rewrites import rewrite_network
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.models.checkpoint import load_checkpoint, save_checkpoint
from edgeseg.models.encoders.mit import MiTConfig
from edgeseg.models.encoders.resnet import ResNetConfig
from edgeseg.models.encoders.vit import ViTConfig
from edgeseg.models.predictor import predict_logits
from edgeseg.models.presets import PRESETS
from edgeseg.runtime.backends.pytorch.interpreter import Interpreter
from edgeseg.runtime.backends.tensorrt.builder import build_plan
from edgeseg.training.loss import TrainingModel, compute_segmentation_loss
from tests.support.exports import assert_agreement
from tests.support.networks import (
    attach_quantization_config,
    build_tiny_network,
    generate_random_images,
    get_shallow_config,
)

pytestmark = pytest.mark.slow

RESNET = ResNetConfig(widths=(64, 128, 256, 512), depths=(1, 2, 1, 1))
PVT = MiTConfig(widths=(32, 64, 160, 256), depths=(1, 0, 0, 1), expansions=(8, 8, 4, 4))
DINO = ViTConfig(
    width=128,
    depth=4,
    heads=2,
    ffn_width=512,
    patch=14,
    position_mode="bicubic",
    patch_bias=True,
    layer_scale=True,
    final_norm=True,
)
DISTINCT_PRESETS = {repr(get_shallow_config(name)): name for name in reversed(PRESETS)}
CASES = {
    **{
        name: (name, {"ffn_width": 256} if "setr" in name else {})
        for name in sorted(DISTINCT_PRESETS.values())
    },
    "cross": (
        "sasformer_b0",
        {"attention": "cross", "fusion": "product", "blocks": 2, "shared_blocks": False},
    ),
    "self": ("sasformer_b0", {"attention": "self", "fusion": "product_plus_semantics"}),
    "resnet": ("sasformer_b0", {"encoder": RESNET}),
    "pvt-mmseg-head": ("segformer_b0", {"encoder": PVT, "level_norm": True}),
    "dinov2": ("setr_mla_s", {"encoder": DINO}),
}

# The percentage of pixels with PyTorch's class, in general and on a CPU that computes in BF16.
# Random weights have many near ties: PyTorch itself in BF16 agrees on only 98.6 to 99.1%.
MIN_AGREEMENT = {"fp32": (99, 99), "fp16": (99, 98), "int8": (90, 90)}


@pytest.fixture(params=CASES)
def network(request):
    architecture, settings = CASES[request.param]
    network = build_tiny_network(architecture, **settings)
    if "setr" in architecture:  # Its heads are the slowest, and its patches allow a smaller input.
        size = network.config.get_nearest_size(Size(64, 32))
        network.metadata = replace(network.metadata, size=size)
    return network


def test_every_parameter_has_gradient_at_other_size(network):
    model, size = TrainingModel(network, False).train(), Size(*reversed(network.metadata.size))
    labels = torch.randint(11, (2, size.height, size.width))
    outputs = model(generate_random_images(size))
    compute_segmentation_loss(outputs, labels, torch.ones(11), DistributedContext()).backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    auxiliary_count = {"setr_up": 3, "setr_mla": 4}.get(network.config.decoder.kind, 0)
    assert [len(logits[0]) for logits in outputs] == [11] * (1 + auxiliary_count)


@torch.no_grad()
def test_saving_and_rewriting_preserve_logits(network):
    images = generate_random_images(network.metadata.size)
    save_checkpoint(network, "model.safetensors")
    loaded, expected = load_checkpoint("model.safetensors"), network(images)
    assert torch.equal(loaded(images), expected)
    torch.testing.assert_close(rewrite_network(loaded)(images), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("skip_latency_measurement")
def test_every_precision_exports_and_builds_in_tensorrt(network, request):
    is_preset = request.node.callspec.id in PRESETS  # An INT8 graph also covers FP16 nodes.
    save_checkpoint(attach_quantization_config(network), "model.safetensors")
    for precision in ("fp32", "fp16", "int8") if is_preset else ("int8",):
        report = export_model("model.safetensors", precision=precision)
        assert_agreement(report, *MIN_AGREEMENT[precision])
        assert len(build_plan(ModelFile.open(report.path)).plan) > 10**5
    graph, frame = onnx.load(report.path).graph, SyntheticScene(0, network.metadata.size).load()[0]
    fused, expected = (
        Interpreter(graph, optimize=True).run_image(frame),
        predict_logits(network, frame),
    )
    assert np.abs(fused.numpy() - expected).mean() < 0.1 * expected.std(0).mean()
    assert any(node.op_type == "QuantizeLinear" for node in graph.node)
    constants = {tensor.name for tensor in graph.initializer}
    assert not any(node.op_type == "Resize" and node.input[0] in constants for node in graph.node)
