"""The shipped weights, through export, TensorRT's builder and real data."""

from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto
from onnx.numpy_helper import to_array

from edgeseg import Segmenter, evaluate, starter
from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.export.checks.lint import lint
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.runtime.streaming.sources import open_source


@pytest.fixture(scope="module")
def pytorch_miou(shared_data):
    return evaluate(starter.ARCHITECTURE, shared_data / "camvid").miou


def test_the_starter_scores_what_its_card_and_metadata_say(pytorch_miou):
    recorded = ModelFile.open(starter.MODEL_FILE).metadata.scores["val"]["miou"]
    assert pytorch_miou >= 75.5
    assert pytorch_miou == pytest.approx(recorded, abs=0.02)
    assert f"{recorded:.2f}" in starter.CHECKPOINT.with_name("MODEL_CARD.md").read_text()


def test_the_shipped_int8_file_loses_at_most_half_a_point(shared_data, pytorch_miou):
    assert evaluate(starter.MODEL_FILE, shared_data / "camvid").miou >= pytorch_miou - 0.5


def test_a_fresh_export_agrees_with_pytorch(starter_export):
    least = {"fp16": 99.5, "int8": 99}[starter_export.precision]
    assert {"openvino", "onnxruntime"} <= starter_export.agreement.keys()
    assert min(starter_export.agreement.values()) >= least
    assert (
        ModelFile.open(starter_export.path).metadata.check["agreement"] == starter_export.agreement
    )


def test_the_shipped_file_is_what_a_fresh_export_gives(starter_export):
    shipped, fresh = (ModelFile.open(path) for path in (starter.MODEL_FILE, starter_export.path))
    assert (shipped.metadata.int8 == fresh.metadata.int8) == (starter_export.precision == "int8")


def test_precision_is_in_the_graph(starter_export):
    proto = ModelFile.open(starter_export.path).parse_proto()
    types = {tensor.data_type for tensor in proto.graph.initializer} - {TensorProto.INT64}
    expected = {
        "fp16": {TensorProto.FLOAT16},
        "int8": {TensorProto.FLOAT16, TensorProto.INT8},
    }
    assert types == expected[starter_export.precision]
    assert lint(proto) == []
    assert not starter_export.int8 or starter_export.int8.share >= 80
    integers = [to_array(t) for t in proto.graph.initializer if t.data_type == TensorProto.INT8]
    assert all(2 * 255 * int(np.abs(weight).max()) < 2**15 for weight in integers), "AVX2 saturates"


def test_nvidias_builder_makes_an_engine(cli, starter_export):
    engine = Path(cli("build", starter_export.path, "--json").json["engine"])
    assert engine == starter_export.path.with_suffix(".engine")
    assert engine.stat().st_size > 10**6


def test_the_starter_reads_synthetic_streets():
    with Segmenter() as segment:
        scenes = (SyntheticScene(seed).load() for seed in range(4))
        assert np.mean([segment(image).mask == labels for image, labels in scenes]) > 0.9


def test_the_starter_reads_a_dashcam_that_it_never_saw(shared_data):
    frame = next(iter(open_source(shared_data / "videos" / "solidWhiteRight.mp4"))).image
    with Segmenter() as segment:
        names = np.array(segment.classes)[segment(frame).mask]
    assert (names[20:200, 200:600] == "Sky").mean() > 0.95
    assert (names[400:530, 200:700] == "Road").mean() > 0.95
    assert (names[200:300, 10:60] == "Tree").mean() > 0.7
    assert (names[305:335, 295:325] == "Car").mean() > 0.3
