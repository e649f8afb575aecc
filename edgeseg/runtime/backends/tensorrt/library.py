"""Importing TensorRT or TensorRT-RTX, and collecting its log messages.

Calls go through `trt`, which the tests type-check against the real bindings of each version.
"""

import importlib
import logging
from collections import deque
from collections.abc import Callable
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from edgeseg.errors import BackendUnavailableError, get_first_line

MIN_VERSION = (10, 3)
RTX_MODULE = "tensorrt_rtx"

T = TypeVar("T")

log = logging.getLogger(__name__)


@cache
def import_tensorrt() -> Any:
    """Import `tensorrt`, or else `tensorrt_rtx`, or raise BackendUnavailableError."""
    errors: list[Exception] = []
    for name in ("tensorrt", RTX_MODULE):
        try:
            module = importlib.import_module(name)
            version = tuple(int(part) for part in module.__version__.split(".")[:2])
        except Exception as error:  # A broken installation may raise anything.
            errors.append(error)
            continue
        if name == "tensorrt" and version < MIN_VERSION:
            raise BackendUnavailableError(
                f"TensorRT {module.__version__} is too old.", "Install 10.3 (JetPack 6.1) or later."
            )
        return module
    cause = next((error for error in errors if not _is_not_installed(error)), errors[0])
    raise BackendUnavailableError(
        f"TensorRT does not import ({get_first_line(cause)}).", _suggest_fix(cause)
    )


def _is_not_installed(error: Exception) -> bool:
    return isinstance(error, ModuleNotFoundError) and error.name in ("tensorrt", RTX_MODULE)


def _suggest_fix(error: Exception) -> str:
    if _is_not_installed(error):
        return (
            "Install edgeseg with the [gpu] extra or, on a Jetson, create the environment with "
            "--system-site-packages."
        )
    if "libnvdla_compiler" in str(error):
        return "Run `sudo apt install nvidia-l4t-dla-compiler` on the Jetson, outside a container."
    return "Reinstall it, with the [gpu] extra or, on a Jetson, from JetPack."


if TYPE_CHECKING:
    import tensorrt as trt
else:

    class _LazyModule:
        def __getattr__(self, name: str) -> Any:
            return getattr(import_tensorrt(), name)

    trt = _LazyModule()

__all__ = [
    "create_tensorrt_object",
    "get_logger",
    "get_tensorrt_version",
    "is_rtx",
    "pop_error_messages",
    "trt",
]

_error_messages: deque[str] = deque(maxlen=3)


def is_rtx() -> bool:
    """Return whether the library in use is TensorRT-RTX."""
    return import_tensorrt().__name__ == RTX_MODULE


def get_tensorrt_version() -> str:
    """Return the library's name and version, such as "TensorRT 10.3.0"."""
    return f"TensorRT{'-RTX' if is_rtx() else ''} {import_tensorrt().__version__}"


def pop_error_messages() -> str:
    """Return the last errors that TensorRT logged since the previous call, on one line."""
    messages = [_error_messages.popleft() for _ in range(len(_error_messages))]
    return " ".join(" ".join(messages).split())[:600] or "it gave no reason"


@cache
def get_logger() -> "trt.ILogger":
    """Return the logger. TensorRT requires a single one for the life of the process."""

    class Logger(trt.ILogger):
        def log(self, severity: trt.ILogger.Severity, msg: str) -> None:
            if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                _error_messages.append(msg)  # These become the cause of an EdgesegError.
            elif severity == trt.ILogger.Severity.WARNING:
                _log_warning_once(" ".join(msg.split()))

    return Logger()


@lru_cache(maxsize=256)
def _log_warning_once(message: str) -> None:
    """Log `message` unless it is a repeat. TensorRT sends some warnings once per layer."""
    log.warning("TensorRT: %s", message)


def create_tensorrt_object(constructor: "Callable[[trt.ILogger], T]") -> T:
    """Call `constructor`, which is `trt.Builder` or `trt.Runtime`, with the logger."""
    _error_messages.clear()
    try:
        return constructor(get_logger())
    except TypeError as error:  # The bindings raise this if CUDA fails to initialize.
        raise BackendUnavailableError(
            f"{get_tensorrt_version()} did not start ({pop_error_messages()}).",
            "With a driver for CUDA 12, install tensorrt-cu12.",
        ) from error
