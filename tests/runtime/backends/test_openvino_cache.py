"""The cache of models that OpenVINO has compiled."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from edgeseg import Segmenter
from edgeseg.runtime.backends import openvino_graph
from tests.support.cameras import make_serial_image


def test_compiled_model_cache_is_reused_and_replaced_if_corrupt(
    tiny_model, monkeypatch, empty_cache
):
    expected = Segmenter(tiny_model, "openvino")(make_serial_image(5)).mask
    (entry,) = Path(".cache/edgeseg").glob("*/*")
    with monkeypatch.context() as patch:
        patch.delattr(openvino_graph, "compile_model")
        np.testing.assert_array_equal(
            Segmenter(tiny_model, "openvino")(make_serial_image(5)).mask, expected
        )
    entry.write_bytes(truncated := entry.read_bytes()[:-1000])
    np.testing.assert_array_equal(
        Segmenter(tiny_model, "openvino")(make_serial_image(5)).mask, expected
    )
    assert len(entry.read_bytes()) > len(truncated)

    program = "import sys, edgeseg; sys.modules['onnx'] = None; edgeseg.Segmenter(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", program, tiny_model, "openvino"], check=True)
