"""Parameter names in messages: Python names for API callers, and flags on the command line."""

from collections.abc import Iterator
from contextlib import contextmanager

_NO_VALUE = object()
# A global rather than a context variable, because worker threads raise errors too.
_uses_flags = False


@contextmanager
def use_flag_names(is_enabled: bool = True) -> Iterator[None]:
    """Make `format_parameter` return flags in the block, or Python names if not `is_enabled`."""
    global _uses_flags
    previous, _uses_flags = _uses_flags, is_enabled
    try:
        yield
    finally:
        _uses_flags = previous


def uses_flag_names() -> bool:
    """Return whether `format_parameter` returns command-line flags."""
    return _uses_flags


def format_parameter(name: str, value: object = _NO_VALUE, *, flag: str | None = None) -> str:
    """Return a parameter, and optionally its value, as the caller would write them.

    | Call | In Python | On the command line |
    |---|---|---|
    | `format_parameter("short_side")` | `short_side` | `--short-side` |
    | `format_parameter("stride", 3)` | `stride=3` | `--stride 3` |
    | `format_parameter("overwrite", True)` | `overwrite=True` | `--overwrite` |
    | `format_parameter("precision", "fp16", flag="--fp16")` | `precision='fp16'` | `--fp16` |

    Args:
        name: the parameter's name in Python.
        value: its value, if the message gives one.
        flag: the whole text for the command line, where it does not follow from `name` and `value`.
    """
    if not _uses_flags:
        return name if value is _NO_VALUE else f"{name}={value!r}"
    if flag is not None:
        return flag
    option = ("no-" if value is False else "") + name.replace("_", "-")
    return f"--{option}" if value is _NO_VALUE or isinstance(value, bool) else f"--{option} {value}"
