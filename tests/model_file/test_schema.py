"""The stored keys and types of the metadata and of the training state."""

import io
import json
import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
import safetensors
import torch

from edgeseg import EdgesegError, Windows, starter
from edgeseg.data.unlabelled.selection import UnlabelledFrame
from edgeseg.model_file.checksum import UNSET_CHECKSUM, insert_checksum
from edgeseg.model_file.metadata import Metadata, serialize_stored
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.model_file.training_state import (
    HistoryRecord,
    ResumeState,
    RunInputs,
    TrainingStep,
    serialize_run_identity,
)
from edgeseg.training.distillation.targets import (
    DistillationDataset,
    serialize_distillation_dataset,
)
from edgeseg.training.run_directory import RunDirectory
from tests.support.paths import RELEASED

STORED_FILES = [
    *sorted(path for path in RELEASED.glob("*/*") if path.suffix in (".onnx", ".safetensors")),
    starter.CHECKPOINT,
    starter.MODEL_FILE,
]
ADDED_KEY_DEFAULTS = {"imported": False, "input_range": None, "stretch_range": None}
RUN_INPUTS = RunInputs(architecture="sasformer_b0", network_digest="n", data_digest="d")


def read_properties(path):
    if path.suffix == ".onnx":
        return {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()


def parse_values(values):
    """Parse `values` as the metadata of a file whose checksum is correct."""
    content = insert_checksum(json.dumps(values | {"checksum": UNSET_CHECKSUM}).encode())
    return Metadata.from_properties({"edgeseg": content.decode()}, content, "model.onnx")


@pytest.fixture(scope="module")
def metadata():
    return replace(ModelFile.open(starter.MODEL_FILE).metadata, format_version=2)


@pytest.fixture
def run_directory(tmp_path):
    with RunDirectory(tmp_path / "run") as directory:
        directory.acquire(serialize_run_identity({"seed": 0}, RUN_INPUTS), {}, resume=False)
        yield directory


@pytest.mark.parametrize("path", STORED_FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_reencoded_metadata_has_stored_values(path):
    properties = read_properties(path)
    expected = ADDED_KEY_DEFAULTS | json.loads(properties["edgeseg"])
    expected.pop("checksum", None)
    actual = Metadata.from_properties(properties, path.read_bytes(), path).serialize()
    # Text, since 1 == 1.0.
    assert json.dumps(actual, sort_keys=True) == json.dumps(expected, sort_keys=True)


def test_round_trip_keeps_windows_and_integer_mean(metadata):
    original = replace(metadata, windows=Windows(32, 64), mean=(0, 0, 0), stretch_range=(1, 2))
    assert original.serialize()["windows"] == {"stride": 32, "short_side": 64}
    parsed = parse_values(original.serialize())
    assert parsed == original
    assert json.dumps(parsed.mean) == "[0, 0, 0]"


def test_numpy_scalars_are_serialized(metadata):
    values = replace(metadata, check={"int8_share": np.float64(0.5)}).serialize()
    assert json.dumps(values["check"]) == '{"int8_share": 0.5}'


def test_documented_keys_are_readable(metadata):
    assert metadata.scores["val"]["miou"] == pytest.approx(76.38, abs=0.01)
    assert metadata.check["agreement"].keys() == {"openvino", "onnxruntime"}
    assert metadata.int8["verdict"]["images"] == 50
    assert replace(metadata, quantization=None).int8 == {}


@pytest.mark.parametrize(
    "key_path", ["batch", "int8.calibration.is_learnt", "check.kept_in_fp32", "probe.tolerance"]
)
def test_wrong_type_error_names_key(metadata, key_path):
    parent = values = metadata.serialize()
    *parent_keys, key = key_path.split(".")
    for parent_key in parent_keys:
        parent = parent[parent_key]
    parent[key] = "text"
    with pytest.raises(EdgesegError, match=rf"model\.onnx.*got `str`.*{re.escape(key_path)}"):
        parse_values(values)


@pytest.mark.parametrize("format_version", [2, 99])
def test_unknown_metadata_key_requests_upgrade(metadata, format_version):
    with pytest.raises(EdgesegError, match="Upgrade edgeseg"):
        parse_values(metadata.serialize() | {"new_key": 1, "format_version": format_version})


def test_resume_state_keys(run_directory):
    state = ResumeState(
        step=TrainingStep(number=1, seconds=2, progress_fraction=0.5, loss=4, learning_rate=5),
        model_state={"bias": torch.ones(1)},
        optimizer_states=[{"state": {0: 1}}],
        scaler_state={"scale": 2},
    )
    run_directory.save_state(state)
    assert torch.load(run_directory.path / "resume.pt") == {
        "step": [1, 2, 0.5, 4, 5],
        "model": {"bias": torch.ones(1)},
        "optimisers": [{"state": {0: 1}}],
        "scaler": {"scale": 2},
    }
    assert run_directory.parse_state(run_directory.read_state()) == state


def test_history_keys():
    record = HistoryRecord(step_number=1, seconds=2, progress_fraction=0.5, loss=4, miou=5)
    assert serialize_stored(record) == {"step": 1, "seconds": 2, "done": 0.5, "loss": 4, "miou": 5}


def test_run_identity_keys(run_directory):
    assert json.loads((run_directory.path / "run.json").read_text()) == {
        "seed": 0,
        "input_range": None,
        "architecture": "sasformer_b0",
        "network": "n",
        "data": "d",
        "teacher": None,
    }
    inputs = RunInputs(architecture="", network_digest="", data_digest="", unlabelled_digest="u")
    assert serialize_stored(inputs)["unlabelled"] == "u"


def test_distillation_array_names():
    content = serialize_distillation_dataset([3], [UnlabelledFrame(b"ab")], np.float16([[1], [2]]))
    arrays = {name: array.tolist() for name, array in np.load(io.BytesIO(content)).items()}
    assert arrays == {"places": [3], "lessons": [[1], [2]], "jpegs": [97, 98], "ends": [2]}
    assert DistillationDataset.from_bytes(content, "resume.course").labelled_targets.keys() == {3}


def test_unknown_resume_state_key_requests_upgrade(run_directory):
    torch.save({"new_key": 1}, content := io.BytesIO())
    with pytest.raises(EdgesegError, match=r"resume\.pt.*new_key.*Upgrade edgeseg"):
        run_directory.parse_state(content.getvalue())


def test_unknown_run_identity_key_requests_upgrade(run_directory):
    identity = serialize_run_identity({"seed": 0}, RUN_INPUTS)
    (run_directory.path / "run.json").write_text(json.dumps(identity | {"new_key": 1}))
    with pytest.raises(EdgesegError, match=r"run\.json.*new_key.*Upgrade edgeseg"):
        run_directory.acquire(identity, {}, resume=True)


def test_wrong_type_in_history_names_key(run_directory):
    (run_directory.path / "history.json").write_text('[{"step": "one"}]')
    with pytest.raises(EdgesegError, match=r"history\.json.*\$\[0\]\.step"):
        run_directory.read_history()
