"""The files of a training run. They can be resumed after the run is killed at any time."""

import io
import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import torch

from edgeseg.data.checks.scan import StatisticsBySplit
from edgeseg.data.dataset import Dataset
from edgeseg.errors import EdgesegError
from edgeseg.files import PathLike, write_atomically
from edgeseg.model_file.metadata import parse_stored, serialize_stored
from edgeseg.model_file.training_state import (
    RUN_DATA_KEY,
    RUN_DIGEST_KEYS,
    HistoryRecord,
    ResumeState,
    StoredChecksums,
    parse_run_identity,
)
from edgeseg.models.checkpoint import read_metadata, save_checkpoint
from edgeseg.models.network import Network
from edgeseg.parameters import format_parameter
from edgeseg.training.recipe import Recipe

# By split: each sample's file name, image checksum and labels checksum. Stored as JSON.
SampleChecksums = Mapping[str, Sequence[tuple[str, int, int]]]


def list_sample_checksums(dataset: Dataset, statistics: StatisticsBySplit) -> SampleChecksums:
    """Return the checksums that detect a change of the data when a run resumes.

    Args:
        dataset: the run's dataset.
        statistics: the scan of each split that the run uses.
    """
    return {
        split: [
            (
                os.path.relpath(sample.image_path, dataset.root),
                sample_statistics.image_checksum,
                sample_statistics.labels_checksum,
            )
            for sample, sample_statistics in zip(
                dataset.get_split(split), split_statistics, strict=True
            )
        ]
        for split, split_statistics in statistics.items()
    }


def describe_sample_changes(saved: SampleChecksums, current: SampleChecksums) -> str | None:
    """Return a clause that describes the first difference, or None if there is none.

    Samples are compared in order, so their files may be renamed.

    Args:
        saved: the checksums from the start of the run.
        current: the checksums of the data now.
    """
    for split, samples in current.items():
        if len(samples) != len(saved[split]):
            return f"the {split} split has {len(samples)} images, and had {len(saved[split])}"
        for column, content in ((1, "pixels"), (2, "labels")):
            pairs = zip(samples, saved[split], strict=True)
            if names := [sample[0] for sample, old in pairs if sample[column] != old[column]]:
                images = f"{len(names)} {split} image(s)"
                return f"the {content} of {images} have changed, such as {names[0]}"
    return None


class RunDirectory:
    """The output directory of a run, at `path`. A `with` block releases its lock on exit."""

    def __init__(self, path: PathLike) -> None:
        self.path = path = Path(path)
        self.best, self.last = path / "best.safetensors", path / "last.safetensors"
        self.predictions_image, self.logs = path / "predictions.png", path / "tensorboard"
        self._identity, self._history = path / "run.json", path / "history.json"
        self.teacher, self.distillation_data = path / "teacher.safetensors", path / "resume.course"
        self._state, self._checksums = path / "resume.pt", path / "checksums.json"
        self._lock = filelock.FileLock(path / ".lock", blocking=False)
        self._is_new = False

    @property
    def has_existing_run(self) -> bool:
        """Whether a run has been started in this directory."""
        return self._identity.exists()

    def require_usable(self, resume: bool) -> None:
        """Raise `EdgesegError` if a run would overwrite files, unless it may `resume` them."""
        if self.path.is_file():
            raise EdgesegError(
                f"{format_parameter('out', str(self.path))} is a file.", "Give a new directory."
            )
        if self.has_existing_run:
            if not resume:
                raise EdgesegError(
                    f"{self.path} already holds a run.",
                    f"Add {format_parameter('resume', True)} to continue it, or set "
                    f"{format_parameter('out')} to a new directory.",
                )
            return
        for file in (
            self.best,
            self.last,
            self.teacher,
            self.distillation_data,
            self.predictions_image,
            self._history,
            self._state,
            self._checksums,
        ):
            if file.exists():
                raise EdgesegError(
                    f"{file} would be overwritten.",
                    f"Set {format_parameter('out')} to a new directory.",
                )

    def acquire(self, identity: dict[str, Any], checksums: SampleChecksums, resume: bool) -> None:
        """Lock the directory, and record a new run or check that an existing run matches.

        Call this inside a `with` block.

        Args:
            identity: the settings and digests that run.json records.
            checksums: the checksums of the samples.
            resume: whether an existing run may be continued.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout as error:
            raise EdgesegError(
                f"Another run is training in {self.path} now.",
                f"Wait for it to end, or set {format_parameter('out')} to a new directory.",
            ) from error
        self.require_usable(resume)
        text = json.dumps(identity, indent=1)
        if not self.has_existing_run:
            write_atomically(self._identity, text.encode())
            self._is_new = True
        saved = parse_run_identity(_read_json(self._identity), Recipe.model_fields, self._identity)
        current = json.loads(text)
        changed_names = [name for name in current if saved.get(name) != current[name]]
        # The checksums name the changed file, unless a setting such as input_range is the cause.
        if changed_names in ([], [RUN_DATA_KEY]) and self._checksums.exists():
            self._require_same_samples(checksums)
        if changed_names:
            name = changed_names[0]
            is_digest = name in RUN_DIGEST_KEYS
            change = (
                f"{name} differs from the one that run.json records"
                if is_digest
                else f"{name} is {current[name]!r}, but run.json records {saved.get(name)!r}"
            )
            raise EdgesegError(
                f"Cannot resume the run in {self.path}: {change}.",
                f"Restore that value, or set {format_parameter('out')} to a new directory.",
            )
        if not self._checksums.exists():  # A new run, or one that 0.1.0 started.
            write_atomically(self._checksums, json.dumps(checksums).encode())
        for partial_file in self.path.glob(".*.partial"):
            partial_file.unlink()

    def _require_same_samples(self, checksums: SampleChecksums) -> None:
        saved = parse_stored(_read_json(self._checksums), StoredChecksums, self._checksums)
        if changes := describe_sample_changes(saved, checksums):
            raise EdgesegError(
                f"Cannot resume the run in {self.path}: {changes}.",
                f"Restore the data, or set {format_parameter('out')} to a new directory.",
            )

    def __enter__(self) -> "RunDirectory":
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        """Release the lock. A new run that failed before saving weights deletes its files."""
        has_trained = self._state.exists() or self.last.exists()
        if self._is_new and isinstance(error, EdgesegError) and not has_trained:
            for file in (self.teacher, self.distillation_data, self._checksums, self._identity):
                file.unlink(missing_ok=True)
        self._lock.release()

    def read_history(self) -> list[HistoryRecord]:
        """Return the record of each validation so far."""
        if not self._history.exists():
            return []
        return parse_stored(_read_json(self._history), list[HistoryRecord], self._history)

    def read_best_miou(self) -> float:
        """Return the validation mIoU of the best checkpoint, or -1 if there is none."""
        return _read_miou(self.best) if self.best.exists() else -1

    def read_teacher_miou(self) -> float | None:
        """Return the validation mIoU of the teacher, or None if there is none."""
        return _read_miou(self.teacher) if self.teacher.exists() else None

    def save_validation(self, network: Network, record: HistoryRecord) -> None:
        """Write the last checkpoint, the best one if the score has improved, and the history.

        The history is written last, because its final record marks the run as finished.

        Args:
            network: the network that was validated.
            record: the step and the score of the validation.
        """
        save_checkpoint(network, self.last)
        if record.miou > self.read_best_miou():
            save_checkpoint(network, self.best)
        earlier = [old for old in self.read_history() if old.step_number < record.step_number]
        text = json.dumps(serialize_stored([*earlier, record]), indent=1)
        write_atomically(self._history, text.encode())

    def save_state(self, state: ResumeState) -> None:
        """Write `state` to resume.pt atomically."""
        # PyTorch's own file writer hides a full disk's error.
        torch.save(state.serialize(), content := io.BytesIO())
        write_atomically(self._state, content.getbuffer())

    def read_state(self) -> bytes | None:
        """Return the bytes of resume.pt, or None if it does not exist."""
        return self._state.read_bytes() if self._state.exists() else None

    def parse_state(self, content: bytes) -> ResumeState:
        """Verify and decode the `content` that `read_state` returned."""
        try:
            if name := zipfile.ZipFile(io.BytesIO(content)).testzip():  # torch.load checks no CRC.
                raise zipfile.BadZipFile(name)
            values = torch.load(io.BytesIO(content), "cpu", weights_only=True)
        except Exception as error:  # A corrupt file can raise any exception type.
            raise EdgesegError(
                f"{self._state} is damaged.",
                "Start a new run from the weights, with "
                f"{format_parameter('model', str(self.last))}.",
            ) from error
        return parse_stored(values, ResumeState, self._state)

    def delete_resume_files(self) -> None:
        """Delete the files that only an unfinished run needs."""
        self._state.unlink(missing_ok=True)
        self.distillation_data.unlink(missing_ok=True)


def _read_miou(checkpoint: Path) -> float:
    return read_metadata(checkpoint).validation_miou


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise EdgesegError(
            f"{path} is damaged ({error}).", f"Set {format_parameter('out')} to a new directory."
        ) from error
