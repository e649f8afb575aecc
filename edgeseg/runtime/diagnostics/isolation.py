"""Calling a function in a child process, so that a crash or a hang there becomes an exception."""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from edgeseg.errors import BackendUnavailableError, EdgesegError, describe_exception
from edgeseg.parameters import use_flag_names, uses_flag_names
from edgeseg.progress import ProgressCallback, ignore_progress

# The child takes this process's sys.path. With -m, it would import from the working directory.
CHILD_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as m; m.serve_request(sys.argv[1])"
)

ReturnValue = TypeVar("ReturnValue")


class SubprocessError(EdgesegError):
    """The child process crashed, or raised an exception that is not an EdgesegError."""


class SubprocessTimeoutError(SubprocessError):
    """The child process was killed because it stopped responding."""


# The classes in which the child's errors are raised again, from the most specific.
ERROR_TYPES = {
    error_type.__name__: error_type
    for error_type in (BackendUnavailableError, SubprocessError, EdgesegError)
}


def call_in_subprocess(
    function: Callable[..., ReturnValue],
    *arguments: object,
    progress: ProgressCallback | None = None,
    timeout_seconds: float | None = None,
) -> ReturnValue:
    """Return `function(*arguments)`, or raise its error as one of ERROR_TYPES.

    The child's error messages name parameters as this process does: as flags or as in Python.

    Args:
        function: a module-level function whose result JSON can encode.
        *arguments: values that JSON can encode.
        progress: if given, `function` gets a last argument that forwards its calls to this.
        timeout_seconds: how long the child may run without reporting progress or exiting. After
            that it is killed, and SubprocessTimeoutError is raised. None sets no limit.
    """
    request = [function.__module__, function.__name__, arguments, bool(progress), uses_flag_names()]
    command = [sys.executable, "-c", CHILD_PROGRAM, json.dumps(request), *map(str, sys.path)]
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            watchdog = _Watchdog(process, timeout_seconds)
            try:
                message_type, value = _receive_result(process, progress, watchdog)
                process.wait()  # A library's thread or exit handler can hang too.
            finally:
                watchdog.cancel()
                process.kill()  # After an interrupt. It does nothing if the child has exited.
        if watchdog.has_expired:
            raise SubprocessTimeoutError(f"no response for {timeout_seconds:g} seconds")
        if message_type in ERROR_TYPES:
            raise ERROR_TYPES[message_type](*value)
        if message_type == "result" and not process.returncode:
            return value
        log.seek(0)
        last_lines = log.read().decode(errors="replace").strip().splitlines()[-1:]
    code = process.returncode
    status = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    raise SubprocessError(": ".join([f"Python crashed with {status}", *last_lines]))


class _Watchdog:
    """Kills `process` if `timeout_seconds` pass after `restart`, before `cancel` or `restart`."""

    def __init__(self, process: "subprocess.Popen[str]", timeout_seconds: float | None) -> None:
        self._process, self._timeout_seconds = process, timeout_seconds
        self._timer: threading.Timer | None = None
        self.has_expired = False

    def restart(self) -> None:
        self.cancel()
        if self._timeout_seconds is not None:
            self._timer = threading.Timer(self._timeout_seconds, self._kill_process)
            self._timer.daemon = True
            self._timer.start()

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _kill_process(self) -> None:
        self.has_expired = True
        self._process.kill()


def _receive_result(
    process: "subprocess.Popen[str]", progress: ProgressCallback | None, watchdog: _Watchdog
) -> tuple[str, Any]:
    """Return the type and value of the child's final message, or ("", None) if it sends none."""
    watchdog.restart()
    for line in process.stdout or ():
        if line.startswith(__name__):  # A sitecustomize module may print too.
            watchdog.restart()
            message_type, value = json.loads(line.removeprefix(__name__))
            if message_type != "progress":
                return message_type, value
            (progress or ignore_progress)(*value)
    return "", None


def serve_request(request: str) -> None:
    """Run in the child: call the function that the JSON `request` names, and send its result."""
    module_name, function_name, arguments, has_progress, uses_flags = json.loads(request)
    with os.fdopen(os.dup(1), "w") as pipe, use_flag_names(uses_flags):
        os.dup2(2, 1)  # What libraries print must not mix with the messages.

        def send_message(message_type: str, value: object) -> None:
            print(f"\n{__name__}{json.dumps([message_type, value])}", file=pipe, flush=True)

        if has_progress:
            arguments.append(lambda *values: send_message("progress", values))
        try:
            function = getattr(importlib.import_module(module_name), function_name)
            send_message("result", function(*arguments))
        except EdgesegError as error:
            type_name = next(name for name, cls in ERROR_TYPES.items() if isinstance(error, cls))
            send_message(type_name, [error.cause, error.fix])
        except BaseException as error:  # A library may even call sys.exit when it is imported.
            send_message(SubprocessError.__name__, [describe_exception(error)])
