"""Reading tensors from safetensors files, and validating them as they are loaded into a module."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors
import torch
from torch import Tensor, nn

from edgeseg.errors import EdgesegError, get_first_line

PACKED_PROJECTIONS = (
    "query",
    "key",
    "value",
)  # The order of the projections in `in_proj` of torch.nn.MultiheadAttention.
BATCH_COUNTER_KEY = (
    # This BatchNorm buffer has no effect on the output, and some files omit it.
    "num_batches_tracked"
)


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the key-value metadata of the safetensors file at `path`."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise EdgesegError(
            f"{path} is corrupt or not a .safetensors file ({get_first_line(error)})."
        ) from error


def load_weights(
    module: nn.Module,
    tensors: Mapping[str, Tensor],
    source_name: object,
    map_key: Callable[[str], str] = str,
    ignored_pattern: str = BATCH_COUNTER_KEY,
) -> None:
    """Load every tensor of a module in FP32, or raise an error and leave the module unchanged.

    Args:
        module: the module to load into. It may be on the meta device.
        tensors: the checkpoint's tensors, by the checkpoint's keys.
        source_name: the checkpoint's name, for error messages.
        map_key: converts a key of the module's state_dict to the checkpoint's key.
        ignored_pattern: a regular expression for the checkpoint keys that may stay unused.
    """

    def make_load_error(checkpoint_key: str, problem: str) -> EdgesegError:
        return EdgesegError(
            f"{source_name} cannot be loaded: the tensor {checkpoint_key} {problem}."
        )

    state = {}
    unused_keys = {
        checkpoint_key
        for checkpoint_key in tensors
        if not re.search(f"{ignored_pattern}|{BATCH_COUNTER_KEY}", checkpoint_key)
    }
    for model_key, expected in module.state_dict().items():
        checkpoint_key, shape = map_key(model_key), list(expected.shape)
        if model_key.endswith(BATCH_COUNTER_KEY):
            state[model_key] = torch.tensor(0)
            continue
        if checkpoint_key not in tensors:
            raise make_load_error(checkpoint_key, "is missing")
        tensor, is_packed = tensors[checkpoint_key], "in_proj" in checkpoint_key
        if is_packed:
            shape[0] *= len(PACKED_PROJECTIONS)
        if tensor.ndim == 4 and len(shape) == 2:  # A 1x1 convolution loads into a linear layer.
            shape += [1, 1]
        if list(tensor.shape) != shape:
            raise make_load_error(checkpoint_key, f"has shape {list(tensor.shape)}, not {shape}")
        if not tensor.is_floating_point():
            raise make_load_error(
                checkpoint_key, f"holds {tensor.dtype}, not floating-point numbers"
            )
        if not tensor.isfinite().all():
            raise make_load_error(checkpoint_key, "holds NaN or infinity")
        if is_packed:
            tensor = tensor.chunk(len(PACKED_PROJECTIONS))[
                PACKED_PROJECTIONS.index(model_key.split(".")[-2])
            ]
        # Copy the tensor, since the memory-mapped file may change later.
        state[model_key] = tensor.detach().reshape(expected.shape).to(torch.float32, copy=True)
        unused_keys.discard(checkpoint_key)
    if unused_keys:
        raise make_load_error(min(unused_keys), "is not part of this model")
    module.load_state_dict(state, assign=True)
