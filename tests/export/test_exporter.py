import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import pytest
import torch

from edgeseg import EdgesegError, Segmenter, Size, export_model
from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.export.checks.agreement import verify
from edgeseg.export.rewrites import attention
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.models.checkpoint import load_checkpoint
from edgeseg.models.predictor import Predictor, predict_logits
from edgeseg.progress import ignore_progress
from edgeseg.runtime.backends.registry import open_backend
from edgeseg.runtime.backends.tensorrt.builder import build_plan
from tests.support.networks import build_tiny_network
from tests.support.paths import ROOT


def shape_of(value):
    return [side.dim_value for side in value.type.tensor_type.shape.dim]


def test_a_model_file_takes_uint8_and_gives_low_resolution_logits(tiny_model):
    graph = onnx.load(tiny_model).graph
    (image,), (logits,) = graph.input, graph.output
    assert (image.type.tensor_type.elem_type, shape_of(image)) == (
        onnx.TensorProto.UINT8,
        [1, 64, 128, 3],
    )
    assert (logits.name, shape_of(logits)) == ("logits", [1, 11, 16, 32])


def test_the_graph_gives_the_logits_of_the_training_model(tiny_model):
    frame = SyntheticScene(0, Size(128, 64)).load()[0]
    logits = open_backend(ModelFile.open(tiny_model), "onnxruntime")[1].infer([frame])[0]
    np.testing.assert_allclose(logits, predict_logits(build_tiny_network(), frame), atol=1e-4)


def test_convolutions_stay_channels_first_and_norms_work_on_tokens(tiny_model):
    graph = onnx_ir.load(tiny_model).graph
    for node in graph:
        if node.op_type in ("Gelu", "Relu", "Resize"):
            assert "Transpose" not in [
                n.op_type for n in (*node.predecessors(), *node.successors())
            ]
    assert {len(n.outputs[0].shape) for n in graph if n.op_type == "LayerNormalization"} == {3}


def test_a_model_file_holds_no_path_of_this_machine(tiny_model):
    content = tiny_model.read_bytes()
    for path in (tiny_model.parent, ROOT, Path(torch.__file__).parent):
        assert str(path).encode() not in content


def test_a_mask_output_at_a_new_size_calibrated_on_video(cli, tiny_checkpoint, clip):
    options = ["--int8", "--calib", clip, "--size", "256x384", "--output", "mask", "--json"]
    report = cli("export", "--model", "sasformer_b0", "--weights", tiny_checkpoint, *options).json
    assert (report["int8"]["source"], report["checked_on"]) == ("6 frames", "4 held-out frames")
    file = ModelFile.open(report["path"])
    graph = file.parse_proto().graph
    assert shape_of(graph.output[0]) == [1, 384, 256]
    assert any(node.op_type == "QuantizeLinear" for node in graph.node)
    assert len(build_plan(file).plan) > 10**5

    network, frame = load_checkpoint(tiny_checkpoint), SyntheticScene(0, Size(300, 200)).load()[0]
    network.metadata = file.metadata
    with Segmenter(file.path) as segment:
        result = segment(frame)
    assert (result.mask == Predictor(network).predict_mask(frame)).mean() > 0.8
    with pytest.raises(EdgesegError, match="no confidence"):
        _ = result.confidence


def test_random_weights_export_for_timing(cli):
    options = ["--weights", "random", "--int8", "--size", "64x64", "--set", "depths=1,0,0,0"]
    outcome = cli("export", "--model", "segformer_b0", *options)
    assert outcome.code == 0, outcome.err
    assert "the masks mean nothing" in outcome.out


def test_a_wrong_export_is_not_kept_and_leaves_the_previous_file(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(
        attention.StaticAttention, "forward", lambda self, maps, _: self.output(maps)
    )
    Path("model.onnx").write_bytes(b"previous")
    with pytest.raises(EdgesegError, match=r"agrees with PyTorch on .* Nothing was written"):
        export_model(tiny_checkpoint, "model.onnx", overwrite=True)
    assert [(p.name, p.read_bytes()) for p in Path().iterdir()] == [("model.onnx", b"previous")]


def test_an_unsure_model_cannot_hide_a_wrong_export(tiny_model):
    file, network = ModelFile.open(tiny_model), build_tiny_network()
    for weight in network.decoder.classifier.parameters():
        weight.data *= -0.01
    file = replace(file, metadata=replace(file.metadata, precision="int8"))
    with pytest.raises(EdgesegError, match=r"agrees with PyTorch on 0\."):
        verify(file, network, [SyntheticScene(0, Size(128, 64)).load()[0]], ignore_progress)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--size", "640x360"], "The nearest size is 640x384"),
        (["--size", "0x99999"], "The nearest size is 64x2048"),
        (["--size", "big"], "WIDTHxHEIGHT"),
        (["--fp16", "--int8"], "not both"),
        (["--max-drop", 1], "are for --int8"),
        (["--int8", "--max-drop", -1], "from 0 to 100"),
        (["--int8", "--observer", "mse"], "needs --calib"),
        (["--int8", "--report", "tiny.safetensors"], "would overwrite the input"),
        (["--batch", 0], "from 1 to 32"),
        (["--int8"], "no activation ranges"),
        (["--int8", "--calib", "gone"], "does not exist"),
        (["--output", "model.onnx"], "logits, mask"),
        (["-o", "tiny.safetensors"], "would overwrite the input"),
        (["-o", "model.engine"], "must end in .onnx"),
    ],
)
def test_wrong_options_are_refused(cli, tiny_checkpoint, options, cause):
    shutil.copy(tiny_checkpoint, ".")
    assert cause in cli("export", "--model", "tiny.safetensors", *options).error
    assert Path("tiny.safetensors").read_bytes() == tiny_checkpoint.read_bytes()


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_the_mask_is_pytorchs_at_the_frames_size(tiny_model, backend):
    with Segmenter(tiny_model, backend) as segment:
        for size in [(128, 64), (1281, 721), (7, 90), (1, 1)]:
            image = SyntheticScene(0, Size(*size)).load()[0]
            assert (
                segment(image).mask == Predictor(build_tiny_network()).predict_mask(image)
            ).mean() >= 0.999
