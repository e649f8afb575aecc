"""A traced network, from which model files of any precision are made."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from edgeseg.calibration.quantizers import QuantizationParameters
from edgeseg.export.checks.overflow import find_overflowing_nodes
from edgeseg.export.checks.probe import record_probe, stored_probe
from edgeseg.export.lower import lower
from edgeseg.export.model_info import compute_complexity
from edgeseg.export.passes.qdq import LAYER
from edgeseg.export.trace import trace
from edgeseg.imaging.preprocess import Image
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.models.network import Network
from edgeseg.runtime.verification import resize_nearest


class TracedModel:
    def __init__(
        self, network: Network, rewritten: Network, path: Path, output: str, batch: int
    ) -> None:
        self.network, self.path, self.output = network, path, output
        self._traced = trace(rewritten, output, batch)
        self._metadata = replace(
            network.metadata,
            output=output,
            batch=batch,
            quantization=None,
            costs=compute_complexity(network.metadata),
        )
        self.kept_in_fp32: set[str] = set()

    def find_overflow(self, frames: Sequence[Image]) -> None:
        probe = resize_nearest(stored_probe(), self._metadata.size)
        graph = ir.to_proto(self._traced.graph)
        self.kept_in_fp32 = find_overflowing_nodes(graph, [*frames, probe])

    def quantisable(self) -> set[str]:
        nodes = (node for node in self._traced.graph if node.name not in self.kept_in_fp32)
        return {node.metadata_props[LAYER] for node in nodes if LAYER in node.metadata_props}

    def build_model_file(
        self,
        precision: str,
        rounding: Mapping[str, QuantizationParameters] | None = None,
        skip_probe: bool = False,
    ) -> ModelFile:
        """A trial has no probe, and is only for measuring."""
        proto = lower(self._traced.clone(), precision, rounding or {}, self.kept_in_fp32)
        metadata = replace(
            self._metadata,
            precision=precision,
            probe=None if skip_probe else record_probe(self.network, proto.graph, precision),
            check={"kept_in_fp32": len(self.kept_in_fp32)},
        )
        return ModelFile.from_proto(self.path, proto, metadata)
