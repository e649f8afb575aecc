"""Reading the files of a Hugging Face model from a directory or from the Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from edgeseg.errors import EdgesegError, get_first_line
from edgeseg.models.importing.pickles import read_pickle, require_tensors
from edgeseg.models.weights import read_safetensors

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
FILE_SUFFIXES = (".bin", ".ckpt", ".engine", ".onnx", ".pt", ".pth", ".safetensors")
LOGIN_HINT = "log in with `hf auth login`, or set HF_TOKEN"


class DownloadError(EdgesegError):
    """A file is not in the cache, and the request for it failed with an error other than 404."""


def is_hub_id(name: str) -> bool:
    """Return whether `name` is an owner/model id, so that no mistyped path is sent to the Hub."""
    return (
        bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name))
        and not name.endswith(FILE_SUFFIXES)
        and not Path(name).parent.exists()
    )


class ModelRepository:
    """The files of the model `name`, which is a directory or a Hugging Face id."""

    def __init__(self, name: str) -> None:
        self.name, self.is_local = name, Path(name).is_dir()
        self._has_request_failed = False
        if not self.is_local and not is_hub_id(name):
            raise EdgesegError(
                f"{name} is neither a directory nor a Hugging Face id.",
                "Check the path, or give an id such as facebook/dinov2-small.",
            )

    def read_json(self, file_name: str) -> dict[str, Any] | None:
        """Return the JSON object in `file_name`, or None if the model has no such file."""
        if (path := self._find_file(file_name)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise EdgesegError(f"{file_name} in {self.name} is not JSON ({error}).") from error
        if not isinstance(content, dict):
            raise EdgesegError(f"{file_name} in {self.name} is not a JSON object.")
        return content

    def read_tensors(self) -> dict[str, Tensor]:
        """Return the weights, from safetensors or pickle files, whole or sharded."""
        download_errors = []
        for file_name in WEIGHT_FILES:
            for read_weights in (self._read_single_file, self._read_shards):
                try:
                    if (tensors := read_weights(file_name)) is not None:
                        return tensors
                except DownloadError as error:  # The cache may hold the weights in another format.
                    download_errors.append(error)
        if download_errors:
            raise download_errors[0]
        raise EdgesegError(f"{self.name} has no weights: no {' or '.join(WEIGHT_FILES)}.")

    def _read_single_file(self, file_name: str) -> dict[str, Tensor] | None:
        return self._read_weight_file(path) if (path := self._find_file(file_name)) else None

    def _read_shards(self, file_name: str) -> dict[str, Tensor] | None:
        if not (index := self.read_json(f"{file_name}.index.json")):
            return None
        tensors: dict[str, Tensor] = {}
        for shard in sorted(set(index["weight_map"].values())):
            if Path(shard).name != shard or not (path := self._find_file(shard)):
                raise EdgesegError(f"{self.name} lacks {shard}, which its index lists.")
            tensors |= self._read_weight_file(path)
        return tensors

    def _read_weight_file(self, path: Path) -> dict[str, Tensor]:
        state = read_pickle(path) if path.suffix == ".bin" else read_safetensors(path)[0]
        return require_tensors(state, path)

    def _find_file(self, file_name: str) -> Path | None:
        if self.is_local:
            path = Path(self.name, file_name)
            return path if path.is_file() else None
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        from huggingface_hub import (
            _CACHED_NO_EXIST,
            errors,
            hf_hub_download,
            try_to_load_from_cache,
        )

        try:
            return Path(
                hf_hub_download(self.name, file_name, local_files_only=self._has_request_failed)
            )
        except errors.RemoteEntryNotFoundError:
            return None
        # The Hub client and its HTTP library share no narrower base class.
        except Exception as error:
            # The cache records which files the Hub has reported as missing, for offline use.
            if try_to_load_from_cache(self.name, file_name) is _CACHED_NO_EXIST:
                return None
            self._has_request_failed = True  # Another request would wait for the same timeout.
            if isinstance(error, errors.GatedRepoError):
                raise DownloadError(
                    f"{self.name} is a gated model.",
                    f"Accept its terms on its Hugging Face page, then {LOGIN_HINT}.",
                ) from error
            hint = "Check the name and the network."
            if isinstance(error, errors.RepositoryNotFoundError):
                hint = f"Check the name; for a private model, {LOGIN_HINT}."
            raise DownloadError(
                f"{self.name} is not a local directory, and its {file_name} cannot be fetched "
                f"from Hugging Face ({get_first_line(error)}).",
                hint,
            ) from error
