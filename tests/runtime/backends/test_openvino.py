"""The key of OpenVINO's cache of compiled models."""

from dataclasses import replace
from pathlib import Path

import pytest

from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.runtime.backends import openvino_graph
from edgeseg.runtime.backends.openvino import load_openvino

pytestmark = pytest.mark.slow


def count_cache_entries():
    return len(list(Path(".cache/edgeseg").glob("*/*")))


def test_cache_key_includes_precision_and_graph_version(batched_model, empty_cache, monkeypatch):
    model = ModelFile.open(batched_model)
    load_openvino(model)
    assert count_cache_entries() == 1

    check = model.metadata.check | {"kept_in_fp32": 1}
    fp32_model = replace(model, metadata=replace(model.metadata, check=check))
    assert fp32_model.digest == model.digest
    assert load_openvino(fp32_model).precision == "fp32"
    assert count_cache_entries() == 2

    monkeypatch.setattr(openvino_graph, "GRAPH_VERSION", openvino_graph.GRAPH_VERSION + 1)
    load_openvino(model)
    assert count_cache_entries() == 3
