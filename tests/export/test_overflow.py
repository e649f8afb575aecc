"""Networks that overflow FP16. The interpreter rounds as a GPU does, whereas a CPU uses FP32."""

from functools import partial

import numpy as np
import onnx_ir as ir
import pytest
import torch

from edgeseg import Segmenter, export_model
from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.export import traced_model
from edgeseg.export.lower import lower_graph
from edgeseg.export.rewrites import rewrite_network
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.models.checkpoint import save_checkpoint
from edgeseg.models.predictor import predict_logits
from edgeseg.runtime.backends import cpu
from edgeseg.runtime.backends.pytorch.interpreter import Interpreter
from edgeseg.runtime.backends.registry import BACKENDS, BackendSpec
from edgeseg.runtime.backends.tensorrt.builder import build_plan
from edgeseg.runtime.verification import VerificationError
from tests.support.networks import attach_quantization_config, build_tiny_network

pytestmark = pytest.mark.slow


@torch.no_grad()
def build_overflowing_network():
    """Return a network that overflows in a feed-forward layer, in attention and in the residual."""
    network = build_tiny_network("setr_naive_s", depth=3)
    first, second, third = network.encoder.blocks
    first.ffn.expand.weight *= 1e5
    first.ffn.reduce.weight /= 1e5
    second.attention.query.bias += 300
    second.attention.key.bias += 300
    third.ffn.reduce.bias[0] = 1e5
    network.decoder.head.norm.weight[1:] *= 3000
    return network


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.usefixtures("skip_latency_measurement")
def test_overflowing_operations_stay_in_fp32():
    network = build_overflowing_network()
    frames = [SyntheticScene(seed, network.metadata.size).load()[0] for seed in range(5)]
    save_checkpoint(attach_quantization_config(network), "large.safetensors")
    traced, expected = (
        traced_model.trace_network(rewrite_network(network), "logits", 1),
        predict_logits(network, frames[-1]),
    )
    unguarded = lower_graph(traced.clone(), "fp16", {})
    assert not Interpreter(unguarded.graph).run_image(frames[-1]).isfinite().all()

    for precision in ("fp16", "int8"):
        report = export_model("large.safetensors", precision=precision)
        file = ModelFile.open(report.path)
        assert 0 < report.kept_in_fp32 < len(unguarded.graph.node) / 4
        for optimize in (False, True):
            logits = (
                Interpreter(file.parse_proto().graph, optimize=optimize)
                .run_image(frames[-1])
                .numpy()
            )
            assert np.abs(logits - expected).mean() < 0.1 * expected.std(0).mean()
        assert build_plan(file).plan
    assert "QuantizeLinear" in {node.op_type for node in ir.from_proto(file.parse_proto()).graph}


def test_auto_backend_falls_back_after_cpu_verification_error(tiny_model, monkeypatch, caplog):
    def load_session(model):
        return cpu.CpuSession(
            lambda _: np.zeros(model.output_shape, np.float32), "fp32", "OpenVINO"
        )

    spec = BackendSpec(partial(cpu.CpuBackend, load_session), uses_gpu=False)
    monkeypatch.setitem(BACKENDS, "openvino", spec)
    assert Segmenter(tiny_model).backend == "onnxruntime"
    assert "OpenVINO" in caplog.text
    with pytest.raises(VerificationError, match="OpenVINO"):
        Segmenter(tiny_model, "openvino")
