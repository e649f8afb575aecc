"""Reading and writing checkpoints, which hold weights and metadata in one safetensors file."""

import hashlib
import json
import mmap
from pathlib import Path

import safetensors.torch
import torch

from edgeseg.errors import EdgesegError
from edgeseg.files import PathLike, require_file, write_atomically
from edgeseg.model_file.checksum import insert_checksum
from edgeseg.model_file.metadata import CorruptFileError, Metadata
from edgeseg.models.network import Network, build_meta_network
from edgeseg.models.weights import BATCH_COUNTER_KEY, load_weights, read_safetensors


def save_checkpoint(network: Network, path: PathLike, dtype: torch.dtype = torch.float32) -> None:
    """Write a checkpoint atomically.

    Args:
        network: the network whose weights and metadata are stored.
        path: the output file.
        dtype: the stored type of tensors with two or more dimensions. The others stay in FP32.
    """
    tensors = {
        name: (tensor.to(dtype) if tensor.ndim > 1 else tensor).cpu().contiguous()
        for name, tensor in network.state_dict().items()
        if not name.endswith(BATCH_COUNTER_KEY)
    }
    content = safetensors.torch.save(tensors, network.metadata.to_properties())
    write_atomically(Path(path), insert_checksum(content))


def read_metadata(path: Path) -> Metadata:
    """Return the metadata of the checkpoint at `path`, after verifying its checksum."""
    return _read_verified_file(path)[1]


def load_checkpoint(path: PathLike) -> Network:
    """Return the network in the checkpoint at `path`, in FP32 and evaluation mode on the CPU."""
    tensors, metadata = _read_verified_file(require_file(path, "checkpoint"))
    try:
        network = build_meta_network(metadata)
    except (EdgesegError, TypeError) as error:
        raise EdgesegError(f"The metadata in {path} is damaged. {error}") from error
    load_weights(network, tensors, path)
    # Format 1 has no checksum, but its INT8 configuration holds a digest of the weights.
    quantization = metadata.quantization if metadata.format_version == 1 else None
    if quantization and quantization.weights_digest != compute_weights_digest(network):
        raise CorruptFileError(path, "its weights do not match the digest in its INT8 config")
    return network


def compute_weights_digest(network: Network) -> str:
    """Return a digest of the weights and settings of `network`.

    Files store this value, so the algorithm must not change.
    """
    metadata = network.metadata
    digest = hashlib.sha256(json.dumps([metadata.config, metadata.mean, metadata.std]).encode())
    for _, tensor in sorted(network.state_dict().items()):
        if tensor.is_floating_point():
            digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:32]


def _read_verified_file(path: Path) -> tuple[dict[str, torch.Tensor], Metadata]:
    tensors, properties = read_safetensors(path)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return tensors, Metadata.from_properties(properties, content, path)
