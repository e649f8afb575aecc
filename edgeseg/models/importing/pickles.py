"""Reading PyTorch's pickle files without executing code from them."""

import pickle
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from edgeseg.errors import EdgesegError, get_first_line

# Checkpoints hold training logs and settings as objects of these modules. None is imported: a stub
# replaces each class.
STUBBED_PREFIXES = (
    "addict.",
    *(f"builtins.{name}" for name in ("dict", "float", "getattr", "int", "list", "range", "str")),
    "argparse.",
    "collections.",
    "mmcv.",
    "mmengine.",
    "mmseg.",
    "numpy.",
    "pathlib.",
    "torch.torch_version.",
)


class _StubObject:
    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def _make_stub(name: str) -> Any:
    # PyTorch's restricted unpickler sets items only on real dictionaries.
    if name.endswith("defaultdict"):
        return lambda *_: {}
    return OrderedDict if name.endswith("Dict") else _StubObject


def read_pickle(path: Path) -> dict[str, Any]:
    """Return the dictionary that `torch.save` wrote to `path`, with its tensors on the CPU."""
    if not zipfile.is_zipfile(path):
        raise EdgesegError(
            f"{path} is corrupt, or has the format of PyTorch before 1.6. Nothing in it was run.",
            "Copy it again, or load it in PyTorch and save it with torch.save's default settings.",
        )
    try:
        global_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        for name in global_names:
            if not name.startswith(STUBBED_PREFIXES):
                raise EdgesegError(
                    f"{path} refers to {name}, which no checkpoint needs. It was not loaded, and "
                    "nothing in it was run."
                )
        stubs: list[Any] = [(_make_stub(name), name) for name in global_names]
        with torch.serialization.safe_globals(stubs), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = torch.load(path, "cpu", weights_only=True, mmap=True)
    except EdgesegError:
        raise
    except pickle.UnpicklingError as error:
        raise EdgesegError(
            f"{path} is corrupt, or holds more than tensors and plain values. Nothing in it was "
            "run.",
            "Save it again with torch.save and its default settings.",
        ) from error
    except Exception as error:  # A corrupt file can raise any exception type.
        raise EdgesegError(
            f"{path} is corrupt or not a PyTorch checkpoint ({get_first_line(error)})."
        ) from error
    if not isinstance(content, dict):
        raise EdgesegError(f"{path} holds a {type(content).__name__}, not a checkpoint.")
    return content


def require_tensors(state: Any, source_name: object) -> dict[str, Tensor]:
    """Return a state_dict without the key prefixes of DistributedDataParallel and torch.compile.

    Args:
        state: the value that was read, which must be a dictionary of tensors.
        source_name: the checkpoint's name, for error messages.
    """
    if not isinstance(state, dict) or not state:
        raise EdgesegError(f"{source_name} holds no weights.")
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise EdgesegError(
                f"{source_name} is not a state_dict: its entry {name} is not a tensor."
            )
    return {
        str(name).removeprefix("module.").removeprefix("_orig_mod."): tensor
        for name, tensor in state.items()
    }
