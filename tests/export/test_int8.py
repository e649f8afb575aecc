"""End-to-end INT8 exports of a small trained model."""

import logging
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch
from msgspec import structs

from edgeseg import EdgesegError, Recipe, Segmenter, Size, evaluate, export_model, train
from edgeseg.calibration.config import get_int8_parameters, require_matching_config
from edgeseg.calibration.simulation import build_fake_quantized_network
from edgeseg.data.dataset import open_dataset
from edgeseg.data.synthetic.scene import SyntheticScene, write_dataset
from edgeseg.export import traced_model
from edgeseg.export.checks.agreement import verify_agreement
from edgeseg.export.checks.budget import check_budget_without_frames
from edgeseg.export.int8 import Int8Stage
from edgeseg.export.outputs import open_outputs
from edgeseg.export.passes.qdq import insert_qdq_nodes
from edgeseg.export.rewrites import rewrite_network
from edgeseg.model_file.metadata import RANDOM_WEIGHTS_TERMS
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.model_file.precision_conversion import remove_qdq_nodes
from edgeseg.models.checkpoint import load_checkpoint, save_checkpoint
from edgeseg.models.predictor import predict_logits
from edgeseg.progress import ignore_progress
from edgeseg.runtime.backends.pytorch.interpreter import Interpreter
from edgeseg.runtime.backends.tensorrt.builder import build_plan
from edgeseg.training.qat import record_int8_config
from tests.support.networks import build_tiny_network

pytestmark = pytest.mark.slow

OUTLIER_LAYER = "decoder.classifier"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 60, Size(128, 64))


@pytest.fixture(scope="module")
def checkpoint(dataset, tmp_path_factory):
    recipe = Recipe(
        steps=120, batch=4, learning_rate=5e-3, model={"depths": (1, 0, 0, 0), "head_width": 64}
    )
    return train("segformer_b0", dataset, tmp_path_factory.mktemp("run"), recipe).checkpoint


def save_with_outliers(checkpoint, decades=6):
    """Save equivalent weights whose classifier inputs span `decades`, too wide for one scale."""
    network = load_checkpoint(checkpoint)
    norm, classifier = network.decoder.fuse.norm, network.decoder.classifier
    factor = torch.logspace(-decades / 2, decades / 2, len(norm.weight))
    norm.weight.data *= factor
    norm.bias.data *= factor
    classifier.weight.data /= factor
    save_checkpoint(network, "outliers.safetensors")
    return "outliers.safetensors"


def test_export_without_images_uses_recorded_config(cli, checkpoint, dataset):
    options = ["-o", "a.onnx", "--report", "a.html", "--input-range", "0:4095", "--overwrite"]
    for name in ("a.onnx", "a.html"):
        Path(name).touch(0o600)
    result = cli("export", "--model", checkpoint, "--int8", *options)
    assert ModelFile.open("a.onnx").metadata.input_range == (0, 4095)
    assert Path("a.onnx").stat().st_mode & 0o777 == 0o600
    with open_outputs(Path("a.onnx"), Path("a.html"), [], False, None) as outputs:
        assert outputs.page  # Both are now edgeseg's, so they need no overwrite.
    assert "Calibrated with the ranges in the checkpoint" in result.out
    assert "as recorded at 128x64 (no images were given)" in result.out
    assert "On onnxruntime, INT8 takes" in result.out
    assert "as recorded earlier" in Path("a.html").read_text()
    assert evaluate("a.onnx", dataset).miou >= evaluate(checkpoint, dataset).miou - 0.5

    # The graph, its simulation and its copy without Q/DQ nodes compute the same function.
    network, file = load_checkpoint(checkpoint), ModelFile.open("a.onnx")
    config, frame = (
        require_matching_config(file.metadata.quantization, network, ""),
        SyntheticScene(0, Size(128, 64)).load()[0],
    )
    expected = predict_logits(
        build_fake_quantized_network(
            rewrite_network(network), config.calibration.smoothing, get_int8_parameters(config)
        ),
        frame,
    )
    traced = traced_model.trace_network(
        build_fake_quantized_network(rewrite_network(network), config.calibration.smoothing, {}),
        "logits",
        1,
    )
    insert_qdq_nodes(traced, get_int8_parameters(config))
    error = np.abs(
        Interpreter(ir.to_proto(traced.graph)).run_image(frame).numpy() - expected
    ).mean()
    assert error < 0.1 * np.abs(predict_logits(network, frame) - expected).mean()
    float_file = remove_qdq_nodes(file)
    assert not any("Quant" in node.op_type for node in float_file.parse_proto().graph.node)
    fused = Interpreter(file.parse_proto().graph, optimize=True).run_image(frame)
    torch.testing.assert_close(
        Interpreter(float_file.parse_proto().graph).run_image(frame), fused, atol=0.1, rtol=0
    )


@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.usefixtures("skip_latency_measurement")
def test_search_moves_outlier_layer_to_fp16(cli, checkpoint, dataset, has_labels):
    outlier_checkpoint, calib = (
        save_with_outliers(checkpoint),
        dataset if has_labels else dataset / "images",
    )
    float_miou = evaluate(outlier_checkpoint, dataset).miou
    options = {"precision": "int8", "calib": calib}
    all_int8 = export_model(outlier_checkpoint, "all.onnx", max_drop=100, **options)
    assert all_int8.int8.plan.fp16_layers == ()
    assert evaluate("all.onnx", dataset).miou < float_miou - 2
    report = cli(
        "export",
        "--model",
        outlier_checkpoint,
        "--int8",
        "--calib",
        calib,
        "-o",
        "b.onnx",
        "--json",
    ).json["int8"]
    assert (report["in_fp16"][0], report["is_labelled"]) == (OUTLIER_LAYER, has_labels)
    assert len(report["in_fp16"]) <= 2
    assert report["drop"] <= 0.5
    assert evaluate("b.onnx", dataset).miou >= float_miou - 0.5
    assert build_plan(ModelFile.open("b.onnx")).plan


def test_training_runs_search_without_cpu_backend(checkpoint, dataset, monkeypatch, caplog):
    monkeypatch.setattr("edgeseg.export.int8.BACKENDS", {})
    network, tasks = load_checkpoint(save_with_outliers(checkpoint)), []
    with caplog.at_level(logging.INFO):
        record_int8_config(network, open_dataset(dataset), lambda task, *_: tasks.append(task))
    config = network.metadata.quantization
    assert config.fp16_layers[0] == OUTLIER_LAYER
    assert config.accuracy.is_within_tolerance(0.5)
    assert {"Calibrating", "Scoring INT8 with 1 layers in FP16"} <= set(tasks)
    for step in ("INT8 calibration", "The INT8 search"):
        assert re.search(rf"{step} took \d+\.\d seconds", caplog.text)


def test_unreachable_budget_writes_nothing(cli, checkpoint, dataset):
    options = ["--int8", "--calib", dataset / "images", "--max-drop", 0, "--report", "a.html"]
    error = cli("export", "--model", checkpoint, *options).error
    assert all(part in error for part in ("past the", "Nothing was written", "--qat", "--max-drop"))
    assert list(Path().iterdir()) == []


def load_with_scaled_ranges(checkpoint, factor, **config_changes):
    """Return a network with wrong ranges, and the recorded accuracy of the right ones."""
    network = load_checkpoint(checkpoint)
    ranges = network.metadata.quantization.calibration.ranges
    ranges.update({name: factor * value for name, value in ranges.items()})
    quantization = structs.replace(network.metadata.quantization, **config_changes)
    network.metadata = replace(network.metadata, quantization=quantization)
    return network


def test_wrong_ranges_fail_despite_recorded_accuracy(cli, checkpoint):
    save_checkpoint(load_with_scaled_ranges(checkpoint, 0.1), "scaled.safetensors")
    error = cli("export", "--model", "scaled.safetensors", "--int8").error
    assert "On synthetic scenes at 128x64, the estimated loss is" in error
    assert [path.name for path in Path().iterdir()] == ["scaled.safetensors"]


@pytest.mark.parametrize(
    ("config_changes", "dropped_windows"),
    [({"input_size": "256x128"}, False), ({"accuracy": None}, False), ({}, True)],
)
def test_budget_is_checked_if_recorded_accuracy_does_not_apply(
    checkpoint, config_changes, dropped_windows
):
    def check_budget(factor):
        network = load_with_scaled_ranges(checkpoint, factor, **config_changes)
        int8 = Int8Stage(network, rewrite_network(network))
        int8.load_config(None)
        check_budget_without_frames(int8, [], dropped_windows, ignore_progress)

    check_budget(1)
    with pytest.raises(EdgesegError, match=r"estimated loss is .* past the"):
        check_budget(0.2)


def test_wrong_backend_fails_despite_simulation_error(tiny_model):
    file, frames = ModelFile.open(tiny_model), [SyntheticScene(0, Size(128, 64)).load()[0]]
    file = replace(file, metadata=replace(file.metadata, precision="int8"))
    network, simulated = build_tiny_network(), build_tiny_network()
    for index, model in enumerate((network, simulated)):  # Each predicts one class everywhere.
        model.decoder.classifier.bias.data[index] += 100
    with pytest.raises(EdgesegError, match=r"needs 99\.00%"):
        verify_agreement(file, network, frames, ignore_progress, simulated)
    file = replace(file, metadata=replace(file.metadata, terms=RANDOM_WEIGHTS_TERMS))
    assert verify_agreement(file, network, frames, ignore_progress, simulated)["onnxruntime"] < 90


@pytest.mark.usefixtures("skip_latency_measurement")
def test_ranges_are_reused_only_for_same_weights(cli, checkpoint, dataset):
    first = export_model(checkpoint, "first.onnx", precision="int8", calib=dataset, observer="mse")
    second = export_model(checkpoint, "second.onnx", precision="int8", calib="first.onnx")
    assert set(second.int8.plan.calibration.observers.values()) == {"mse"}
    assert ModelFile.open(first.path).digest == ModelFile.open(second.path).digest
    outlier_checkpoint = save_with_outliers(checkpoint)
    for options in ([], ["--calib", "first.onnx"]):
        assert (
            "on other weights"
            in cli("export", "--model", outlier_checkpoint, "--int8", *options).error
        )


@pytest.mark.usefixtures("skip_latency_measurement")
def test_qat_recovers_accuracy_and_exports_its_ranges(cli, checkpoint, dataset):
    outlier_checkpoint = save_with_outliers(checkpoint, decades=3)
    float_miou = evaluate(outlier_checkpoint, dataset).miou
    # max_drop=100 disables the search, so that every layer stays in INT8.
    before = export_model(
        outlier_checkpoint, "before.onnx", precision="int8", calib=dataset, max_drop=100
    )
    options = ["--qat", "--steps", 100, "--batch", 4, "--learning-rate", 3e-4, "--json"]
    qat_report = cli(
        "train", "--model", outlier_checkpoint, "--data", dataset, "--out", "run", *options
    ).json
    # The budget compares INT8 with the same weights in float, which training no longer optimizes.
    # On these 9 validation images, that has moved one class by 6 points of IoU on some CPUs. So a
    # class may lose 8 here, and the mean is held to the default budget.
    options = {"precision": "int8", "max_drop": 2}
    after = export_model(qat_report["checkpoint"], "after.onnx", **options)
    assert after.int8.plan.accuracy.drop <= 0.5
    assert after.int8.plan.calibration.is_quantization_aware
    assert after.int8.plan.calibration.ranges.keys() == before.int8.plan.calibration.ranges.keys()
    assert after.int8.plan.fp16_layers == ()
    miou = evaluate("after.onnx", dataset).miou
    assert miou == pytest.approx(qat_report["miou"], abs=0.3)
    assert evaluate("before.onnx", dataset).miou < float_miou - 2 < float_miou - 0.5 <= miou
    recalibrated = export_model(qat_report["checkpoint"], calib=dataset, **options)
    assert recalibrated.int8.plan.calibration == after.int8.plan.calibration


@pytest.mark.usefixtures("skip_latency_measurement")
def test_report_page_is_self_contained_and_escapes_names(checkpoint, dataset):
    markup = "<img src=x onerror=alert(1)>\"&'"
    network = load_checkpoint(checkpoint)
    network.metadata = replace(
        network.metadata, classes=(markup, *network.metadata.classes[1:]), terms=markup
    )
    save_checkpoint(network, "named.safetensors")
    Path("frames").mkdir()
    for index, image in enumerate(sorted((dataset / "images").iterdir())[:10]):
        shutil.copy(image, f"frames/{markup}{index}.png")
    export_model(
        "named.safetensors", precision="int8", calib="frames", report="page.html", max_drop=9
    )

    class PageParser(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

        def handle_data(self, text):
            texts.append(text.strip())

    tags, texts = [], []
    PageParser().feed(Path("page.html").read_text())
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    assert len(sources) == 12
    assert all(source.startswith("data:image/jpeg;base64,") for source in sources)
    assert not {"script", "link", "a"} & {tag for tag, _ in tags}
    assert {markup, "PyTorch", "FP16", "INT8", "File size", OUTLIER_LAYER} <= set(texts)
    assert sum(text.startswith(markup) and "pixels differ" in text for text in texts) == 4


def test_segmenter_warns_if_int8_was_slower(tiny_model, caplog):
    file = ModelFile.open(tiny_model)
    latency = {"onnxruntime": {"int8": 9.0, "fp16": 5.0}, "openvino": {"int8": 4.0, "fp16": 5.0}}
    file = replace(
        file, metadata=replace(file.metadata, precision="int8", check={"latency_ms": latency})
    )
    Segmenter(file, "openvino")
    assert caplog.text == ""
    Segmenter(file, "onnxruntime")
    assert "INT8 is slower, so deploy an FP16 export" in caplog.text
