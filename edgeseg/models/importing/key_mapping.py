"""Converting edgeseg's state_dict keys to those of another library."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import partial

from torch import nn

# Regular expressions and their replacements, which are applied in order.
KeyMapping = tuple[tuple[str, str], ...]


def apply_key_mapping(mapping: KeyMapping, key: str) -> str:
    """Return the other library's key for a tensor.

    Args:
        mapping: the substitutions to apply.
        key: edgeseg's key.
    """
    for pattern, replacement in mapping:
        key = re.sub(pattern, replacement, key)
    return key


def select_key_mapping(
    mappings: Sequence[KeyMapping], module: nn.Module, checkpoint_keys: Collection[str]
) -> Callable[[str], str]:
    """Return the key conversion that finds the most of a module's tensors in a checkpoint.

    Args:
        mappings: the candidates, such as one for each version of a library.
        module: the module that the checkpoint is loaded into.
        checkpoint_keys: the keys in the checkpoint.
    """
    model_keys = list(module.state_dict())
    key_functions = (partial(apply_key_mapping, mapping) for mapping in mappings)
    return max(
        key_functions,
        key=lambda map_key: sum(map_key(key) in checkpoint_keys for key in model_keys),
    )
