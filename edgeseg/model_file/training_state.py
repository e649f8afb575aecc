"""The schema of the files from which a training run resumes.

Every stored key is a string literal in this module, so renaming an identifier never changes a file.
These files have no version number: `parse_stored` asks for an upgrade when it finds an unknown key.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
from msgspec import UNSET, UnsetType, field, structs

from edgeseg.model_file.metadata import StoredStruct, parse_stored, serialize_stored


class TrainingStep(StoredStruct, frozen=True, array_like=True):
    """A completed optimizer step. It is stored as a list, so the field order is the format."""

    number: int
    seconds: float
    progress_fraction: float  # from 0 to 1
    loss: float
    learning_rate: float


class ResumeState(StoredStruct, frozen=True):
    """resume.pt. PyTorch defines and validates the contents of the state dictionaries."""

    step: TrainingStep = field(name="step")
    model_state: dict[str, Any] = field(name="model")
    optimizer_states: list[dict[str, Any]] = field(name="optimisers")
    scaler_state: dict[str, Any] = field(name="scaler")

    def serialize(self) -> dict[str, Any]:
        """Return the dictionary for `torch.save`."""
        return _get_values_by_key(self) | {"step": list(structs.astuple(self.step))}


class HistoryRecord(StoredStruct, frozen=True):
    """One validation in history.json, which is a list of these."""

    step_number: int = field(name="step")
    seconds: float = field(name="seconds")
    progress_fraction: float = field(name="done")
    loss: float = field(name="loss")
    miou: float = field(name="miou")


class RunInputs(StoredStruct, frozen=True, kw_only=True):
    """The keys of run.json that follow the recipe's. A run resumes only if all are unchanged."""

    input_range: str | None = field(name="input_range", default=None)
    architecture: str = field(name="architecture")
    network_digest: str = field(name="network")
    data_digest: str = field(name="data")
    teacher_digest: str | None = field(name="teacher", default=None)
    unlabelled_digest: str | UnsetType = field(name="unlabelled", default=UNSET)  # with a teacher


RUN_DATA_KEY = "data"
RUN_DIGEST_KEYS = ("network", RUN_DATA_KEY, "teacher", "unlabelled")


def serialize_run_identity(recipe_values: dict[str, Any], inputs: RunInputs) -> dict[str, Any]:
    """Return the object to store in run.json.

    Args:
        recipe_values: the recipe's JSON values, by key.
        inputs: the run's other inputs, whose keys follow the recipe's.
    """
    return recipe_values | serialize_stored(inputs)


def parse_run_identity(
    values: object, recipe_keys: Collection[str], source_name: object
) -> dict[str, Any]:
    """Validate the object in run.json, and return it.

    Args:
        values: the decoded JSON.
        recipe_keys: the keys of this release's recipe. Every other key must be in `RunInputs`.
        source_name: names the file in errors.
    """
    identity = parse_stored(values, dict[str, Any], source_name)
    input_values = {key: value for key, value in identity.items() if key not in recipe_keys}
    parse_stored(input_values, RunInputs, source_name)
    return identity


# checksums.json. By split: each sample's file name, image checksum and labels checksum.
StoredChecksums = dict[str, list[tuple[str, int, int]]]


class DistillationArrays(StoredStruct, frozen=True):
    """The arrays of resume.course, which is in NumPy's .npz format."""

    # Of the labelled samples that have targets, in the training split.
    sample_indices: np.ndarray[Any, Any] = field(name="places")
    # For those samples, and then for the unlabelled frames.
    teacher_targets: np.ndarray[Any, Any] = field(name="lessons")
    # The unlabelled frames' JPEG files, concatenated, and the offset of the end of each.
    jpeg_bytes: np.ndarray[Any, Any] = field(name="jpegs")
    jpeg_end_offsets: np.ndarray[Any, Any] = field(name="ends")

    def serialize(self) -> dict[str, Any]:
        """Return the keyword arguments for `numpy.savez`."""
        return _get_values_by_key(self)


def _get_values_by_key(stored: StoredStruct) -> dict[str, Any]:
    """Unlike `serialize_stored`, this is shallow, so it accepts tensors and arrays."""
    return {info.encode_name: getattr(stored, info.name) for info in structs.fields(stored)}
