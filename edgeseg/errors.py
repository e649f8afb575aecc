"""Errors that the user can correct. The command line prints them without a traceback."""

import copy
from traceback import walk_tb
from typing import TypeVar

from edgeseg.parameters import format_parameter

Error = TypeVar("Error", bound="EdgesegError")


class EdgesegError(Exception):
    """An error in the input or the installation. Its message is the cause, followed by the fix.

    Code reads the class and the fields of an error, and never parses its message.

    Args:
        cause: complete sentences that name the parameter or file and its value.
        fix: complete sentences that say what to do, or "" if the cause makes that obvious.
    """

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}" if self.fix else self.cause

    def with_cause(self: Error, cause: str) -> Error:
        """Return a copy with the same class and fix, and with `cause` as its cause."""
        error = copy.copy(self)
        error.cause = cause
        return error


class BackendUnavailableError(EdgesegError):
    """A back end cannot be used on this machine."""


class InputRangeError(EdgesegError):
    """A 16-bit or float image cannot be read without an input range."""


class UnknownDatasetFormatError(EdgesegError):
    """A directory contains labels in no supported format."""


class NotFiniteError(EdgesegError):
    """A model's output contains NaN or infinity."""

    def __init__(self, cause: str = "", fix: str = "") -> None:
        super().__init__(
            cause or "The model's output holds NaN or infinity, so there is no mask.",
            fix
            or "If it is FP16 or INT8, it overflowed: export it again with frames like this one "
            f"in {format_parameter('calib')}, or as FP32.",
        )


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, up to 200 characters, or its type's name."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0][:200] if lines else type(error).__name__


def describe_exception(error: BaseException) -> str:
    """Return the type of `error`, the module that raised it, and its first line."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    modules = [name for name in modules if not name.startswith(("importlib", "_frozen_importlib"))]
    location = f" in {modules[-1]}" if modules else ""
    return f"{type(error).__name__}{location}: {get_first_line(error)}"
