"""Fixtures that need PyTorch.

`python -m tests.support.exports DIRECTORY` writes the model files for the runtime's tests.
"""

import sys
import zlib
from functools import cache, lru_cache
from pathlib import Path

import pytest
from torch.onnx._internal.exporter._registration import ONNXRegistry

from edgeseg import Segmenter, export_model
from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.export import exporter, traced_model
from edgeseg.export.checks import budget, probe
from edgeseg.models.checkpoint import save_checkpoint
from edgeseg.runtime import latency
from tests.support.networks import build_tiny_network, randomize_parameters

EXPORT_OPTIONS = {"tiny": {}, "batched": {"batch": 2, "precision": "fp16", "output": "mask"}}
MAX_CACHED_TRACES = 8


def export_tiny_model(checkpoint, name):
    path = checkpoint.with_name(f"{name}.onnx")
    return export_model(checkpoint, path, **EXPORT_OPTIONS[name]).path


def assert_agreement(report, minimum, bf16_minimum):
    """Check each back end's agreement against `minimum`, or `bf16_minimum` if it ran in BF16."""
    for backend, agreement in report.agreement.items():
        if agreement <= minimum:
            with Segmenter(report.path, backend) as segmenter:
                assert "bf16" in segmenter.precision, report.agreement
            assert agreement > bf16_minimum


class CachedScene(SyntheticScene):
    def load(self):
        return tuple(array.copy() for array in render_scene(self.seed, self.size))


@lru_cache(maxsize=64)
def render_scene(seed, size):
    return SyntheticScene(seed, size).load()


def cache_traces(trace_network):
    traces = {}

    def get_trace(network, *options):
        tensors = network.state_dict().values()
        checksum = zlib.crc32(b"".join(tensor.numpy().tobytes() for tensor in tensors))
        forward_methods = tuple(type(module).forward for module in network.modules())
        key = (checksum, forward_methods, network.metadata.size, *options)
        traces[key] = traces.pop(key, None) or trace_network(network, *options)
        if len(traces) > MAX_CACHED_TRACES:
            del traces[next(iter(traces))]
        return traces[key].clone()

    return get_trace


def cache_complexities(compute_complexity):
    complexities = {}

    def get_complexity(metadata):
        key = (repr(metadata.config), len(metadata.classes), metadata.size)
        if key not in complexities:
            complexities[key] = compute_complexity(metadata)
        return dict(complexities[key])

    return get_complexity


@pytest.fixture(scope="session", autouse=True)
def cache_export_steps():
    """Compute once the steps of an export that many tests repeat with the same arguments."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(traced_model, "trace_network", cache_traces(traced_model.trace_network))
        get_complexity = cache_complexities(traced_model.compute_complexity)
        patch.setattr(traced_model, "compute_complexity", get_complexity)
        # torch.onnx.export builds the same operator table in every call, in a fifth of its time.
        patch.setattr(
            ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib))
        )
        for module in (exporter, budget, probe):
            patch.setattr(module, "SyntheticScene", CachedScene)
        patch.setattr(latency, "MAX_ROUNDS", 2)
        yield


@pytest.fixture
def skip_latency_measurement(monkeypatch):
    """For INT8 exports whose latency is not checked. Timing compiles two files on each back end."""
    monkeypatch.setattr("edgeseg.export.int8.measure_latencies", lambda *_: {"int8": 1, "fp16": 1})


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    import transformers

    config = transformers.Dinov2Config(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=1, image_size=56
    )
    directory = tmp_path_factory.mktemp("encoder")
    randomize_parameters(transformers.Dinov2Model(config)).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny") / "tiny.safetensors"
    save_checkpoint(build_tiny_network(), path)
    return path


@pytest.fixture(scope="session", params=["fp16", "int8"])
def starter_export(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("starter") / f"{request.param}.onnx"
    return export_model("sasformer_b0", path, precision=request.param)


if __name__ == "__main__":
    save_checkpoint(build_tiny_network(), checkpoint := Path(sys.argv[1], "tiny.safetensors"))
    for name in EXPORT_OPTIONS:
        export_tiny_model(checkpoint, name)
