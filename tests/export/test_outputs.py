"""The default names of exports, and the files that an export may replace."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from edgeseg import EdgesegError, Segmenter, evaluate, export_model, starter, train
from edgeseg.export.outputs import get_default_path, open_outputs
from edgeseg.model_file.onnx_file import ModelFile, find_default_model
from edgeseg.models.checkpoint import load_checkpoint
from tests.support.paths import RELEASED

CHECKPOINT = RELEASED / "1" / "sasformer.safetensors"
MODEL_FILE = RELEASED / "1" / "sasformer-int8.onnx"
RANDOM_TERMS = "Random weights: the masks mean nothing."  # as 0.1.0 stored it


def write_model_file(path, **metadata_changes):
    file = ModelFile.open(MODEL_FILE)
    metadata = replace(file.metadata, **metadata_changes)
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(ModelFile.from_proto(file.path, file.parse_proto(), metadata).content)


def test_default_name_identifies_the_weights():
    network = load_checkpoint(CHECKPOINT)
    Path("runs/first").mkdir(parents=True)
    source = shutil.copy(CHECKPOINT, "runs/first/best.safetensors")
    first_path = get_default_path(source, network, "int8")
    assert first_path == Path("exports/first-best-416f6f9d-int8.onnx")
    network.decoder.classifier.bias.data += 1
    assert get_default_path(source, network, "int8") != first_path
    assert get_default_path("sasformer_b0", network, "int8").name == "sasformer_b0-int8.onnx"
    network.metadata = replace(network.metadata, terms=RANDOM_TERMS)
    assert get_default_path("random", network, "fp16").name == "sasformer_b0-random-fp16.onnx"


def test_default_model_skips_random_weights():
    write_model_file("exports/sasformer_b0-int8.onnx", terms=RANDOM_TERMS)
    assert find_default_model() == starter.MODEL_FILE
    write_model_file("exports/older.onnx")
    os.utime("exports/older.onnx", (0, 0))
    assert find_default_model() == Path("exports/older.onnx")


def test_starter_export_does_not_replace_other_trained_weights(cli):
    path = Path("exports/sasformer_b0-int8.onnx")
    write_model_file(path)
    content = path.read_bytes()
    assert "--overwrite" in cli("export", "--model", "sasformer_b0", "--int8").error
    assert path.read_bytes() == content

    metadata = ModelFile.open(starter.MODEL_FILE).metadata
    for changes in ({"terms": RANDOM_TERMS}, {"scores": metadata.scores}):
        write_model_file(path, **changes)
        with open_outputs(path, None, [], False, metadata) as outputs:
            outputs.model.write_bytes(b"replaced")
        assert path.read_bytes() == b"replaced"


def test_foreign_files_are_not_replaced_without_overwrite(cli):
    options = ["--model", CHECKPOINT, "--int8", "-o", "a.onnx", "--report", "a.html"]
    for name in ("a.html", "a.onnx"):
        Path(name).write_text("foreign")
        assert f"{name} already exists" in cli("export", *options).error
        assert Path(name).read_text() == "foreign"
    assert sorted(path.name for path in Path().iterdir()) == ["a.html", "a.onnx"]


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (export_model, "model path weights encoder calib observer report size"),
        (train, "model data out weights encoder teacher unlabelled topic"),
        (evaluate, "model data weights"),
        (Segmenter, "model"),
    ],
)
def test_empty_string_argument_is_refused(synthetic_dataset, function, names):
    required = {"model": "sasformer_b0", "data": synthetic_dataset, "out": "run"}
    arguments = {name: value for name, value in required.items() if name in names.split()}
    for name in names.split():
        with pytest.raises(EdgesegError, match=f"^{name} is an empty string"):
            function(**arguments | {name: ""})
    assert list(Path().iterdir()) == []
