"""`edgeseg doctor`: checks for missing, broken and conflicting software, each with its fix.

Libraries are imported only in child processes, since a broken one can crash or hang Python.
"""

import importlib
import importlib.util
import platform
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from edgeseg.errors import BackendUnavailableError, EdgesegError
from edgeseg.libraries import EXTRA_BY_MODULE, REQUIRED_MODULES
from edgeseg.progress import ProgressCallback, ignore_progress
from edgeseg.runtime import machine
from edgeseg.runtime.backends.tensorrt.library import get_tensorrt_version
from edgeseg.runtime.diagnostics.isolation import (
    SubprocessError,
    SubprocessTimeoutError,
    call_in_subprocess,
)

MIN_L4T_VERSION = (36, 4)  # JetPack 6.1, the first with TensorRT 10.3
OPENCV_PACKAGES = [
    f"opencv{contrib}-python{headless}"
    for contrib in ("", "-contrib")
    for headless in ("", "-headless")
]
TIMED_FRAME_COUNT = 5
# For one import, or for one run of a CPU back end. Both take seconds, so this allows for a slow
# board with an empty cache.
TIMEOUT_SECONDS = 180.0
# A GPU back end may build an engine, and some report no progress while they do.
GPU_TIMEOUT_SECONDS = 1800.0
ALL_LIBRARIES = "Libraries"  # the name of a finding that no single library explains
REINSTALL_FIX = "Install edgeseg again, in a new virtual environment."


@dataclass(frozen=True)
class Finding:
    """The result of one check.

    Attributes:
        name: what was checked, such as "CUDA", a library or a back end.
        state: its version, or a description of what is wrong.
        fix: what to do about it, or "" if there is nothing to do.
        is_problem: whether it must be fixed. It is False for advice, and for a component that this
            machine does not need.
    """

    name: str
    state: str
    fix: str = ""
    is_problem: bool = False


class _CheckTimeoutError(Exception):
    """A check timed out. It ends all checks, since later ones would import the same library."""

    def __init__(self, name: str, error: SubprocessTimeoutError) -> None:
        fix = "Reinstall it, then run `edgeseg doctor` again for the remaining checks."
        self.finding = Finding(name, f"hangs ({error})", fix, True)


def examine(progress: ProgressCallback = ignore_progress) -> list[Finding]:
    """Check the GPU software, the libraries and each back end, as `edgeseg doctor` does.

    Each usable back end runs the starter model, so the first call may build a TensorRT engine.
    A library that hangs for three minutes is reported as a problem, and ends the checks.

    Args:
        progress: called with the task, the completed amount and the total.

    Returns:
        The result of each check. Problems are returned, not raised.
    """
    findings = []
    try:
        for finding in _run_checks(progress):
            findings.append(finding)
    except _CheckTimeoutError as error:
        findings.append(error.finding)
    return findings


def _run_checks(progress: ProgressCallback) -> Iterator[Finding]:
    jetson, cuda_version = machine.find_jetson(), machine.get_max_cuda_version()
    yield Finding("Python", f"{platform.python_version()} on {platform.machine()}")
    yield from _check_jetson(jetson) if jetson else [Finding("JetPack", "not a Jetson")]
    yield from _check_driver(cuda_version, jetson)
    yield _check_tensorrt(jetson)
    yield from _check_conflicts(cuda_version, jetson)
    progress("Importing the libraries", 0, None)
    yield from (required := _check_libraries(REQUIRED_MODULES, jetson))
    if any(finding.is_problem for finding in required):
        return
    optional = _check_libraries(list(filter(_is_installed, EXTRA_BY_MODULE)), jetson)
    yield from (finding for finding in optional if finding.is_problem)
    yield from _check_backends(cuda_version is not None, progress)


def _check_jetson(jetson: machine.Jetson) -> Iterator[Finding]:
    state = f"{jetson.jetpack or 'unknown'} (L4T {'.'.join(map(str, jetson.l4t))}), {jetson.board}"
    is_old = jetson.l4t < MIN_L4T_VERSION
    yield Finding("JetPack", state, "Flash JetPack 6.1 or later." if is_old else "", is_old)
    yield Finding("Power mode", jetson.power_mode or "unknown", _suggest_power_mode(jetson))


def _suggest_power_mode(jetson: machine.Jetson) -> str:
    mode_ids = machine.read_power_modes()
    fastest = max(mode_ids, key=_rank_power_mode, default="MAXN")
    if _rank_power_mode(jetson.power_mode or "") >= _rank_power_mode(fastest):
        return ""
    command = (
        f"`sudo nvpmodel -m {mode_ids[fastest]}` selects {fastest}"
        if mode_ids
        else f"give `sudo nvpmodel -m` the id of MAXN, or else of the mode with the most watts, "
        f"from {machine.NVPMODEL_CONFIG}"
    )
    return f"For full speed, {command}. Then run `sudo jetson_clocks`."


def _rank_power_mode(name: str) -> tuple[bool, bool, int]:
    """Return a sort key that orders modes by power limit, which their ids do not follow."""
    watts = re.search(r"(\d+)W", name)
    return "MAXN" in name, "MAXN_SUPER" in name, int(watts[1]) if watts else 0


def _check_driver(
    cuda_version: tuple[int, int] | None, jetson: machine.Jetson | None
) -> Iterator[Finding]:
    if cuda_version is None:
        fix = (
            "In a container, start it with `--runtime nvidia`; otherwise reinstall nvidia-jetpack."
            if jetson
            else "For an NVIDIA GPU, install its driver; in a container, add `--gpus all`."
        )
        yield Finding("Driver", "none", fix, jetson is not None)
        yield Finding("CUDA", "none")
    else:
        yield Finding("Driver", machine.get_driver_version() or "present")
        fix = "Install a driver for CUDA 12 or later." if cuda_version < (12, 0) else ""
        yield Finding(
            "CUDA", "the driver supports up to {}.{}".format(*cuda_version), fix, bool(fix)
        )


def _check_tensorrt(jetson: machine.Jetson | None) -> Finding:
    try:
        version = call_in_subprocess(get_tensorrt_version, timeout_seconds=TIMEOUT_SECONDS)
    except SubprocessTimeoutError as error:
        raise _CheckTimeoutError("TensorRT", error) from error
    except SubprocessError as error:
        return Finding("TensorRT", f"does not import ({error})", "Reinstall TensorRT.", True)
    except EdgesegError as error:
        is_problem = jetson is not None or _is_installed("tensorrt")
        return Finding("TensorRT", error.cause, error.fix, is_problem)
    return Finding("TensorRT", version)


def _check_conflicts(
    cuda_version: tuple[int, int] | None, jetson: machine.Jetson | None
) -> Iterator[Finding]:
    for alternatives in (["onnxruntime", "onnxruntime-gpu"], OPENCV_PACKAGES):
        if len(installed := machine.get_package_versions(*alternatives)) > 1:
            fix = f"`pip uninstall {' '.join(installed)}`, then install only one."
            yield Finding("Conflict", f"{' and '.join(installed)} share a directory", fix, True)
    packages = machine.get_package_versions("onnxruntime-gpu", "tensorrt")
    if len(packages) == 2 and int(packages["tensorrt"].split(".")[0]) > 10:
        state = f"onnxruntime-gpu cannot load TensorRT {packages['tensorrt']}"
        yield Finding("Conflict", state, "For onnxruntime-tensorrt: `pip install 'tensorrt<11'`")
    bindings = machine.get_package_versions("cuda-bindings").get("cuda-bindings")
    if cuda_version and bindings and int(bindings.split(".")[0]) > cuda_version[0]:
        fix = f"`pip install 'cuda-bindings=={cuda_version[0]}.*'`"
        yield Finding("Conflict", f"cuda-bindings {bindings} is newer than the driver", fix, True)
    if jetson and (
        installed := machine.get_package_versions("tensorrt-cu12", "tensorrt-cu13", "tensorrt-rtx")
    ):
        fix = f"`pip uninstall tensorrt {' '.join(installed)}` in this environment."
        yield Finding(
            "Conflict", "pip's TensorRT hides JetPack's, and is not for Jetson", fix, True
        )
    if jetson and (installed := machine.get_package_versions(*OPENCV_PACKAGES)):
        fix = f"To use JetPack's: `pip uninstall {' '.join(installed)}`."
        yield Finding("OpenCV", "pip's OpenCV hides JetPack's", fix)


def _is_installed(module_name: str) -> bool:
    return importlib.util.find_spec(module_name) is not None


def _check_libraries(names: Sequence[str], jetson: machine.Jetson | None) -> list[Finding]:
    """Import `names` in one process. If that fails, bisect them to find each broken one."""
    if not names:
        return []
    tasks = [ALL_LIBRARIES]
    try:
        versions = call_in_subprocess(
            _import_libraries,
            names,
            progress=lambda task, *_: tasks.append(task),
            timeout_seconds=TIMEOUT_SECONDS,
        )
    except SubprocessTimeoutError as error:  # Bisection would wait again at each level.
        raise _CheckTimeoutError(tasks[-1], error) from error
    except EdgesegError as error:
        if middle := len(names) // 2:
            halves = names[:middle], names[middle:]
            return [finding for half in halves for finding in _check_libraries(half, jetson)]
        fix = REINSTALL_FIX
        if jetson and names[0] in ("numpy", "cv2"):
            fix = "Make the environment with --system-site-packages, and `pip install 'numpy<2'`."
        return [Finding(names[0], f"does not import ({error})", fix, True)]
    return [Finding(name, version) for name, version in versions.items()]


def _import_libraries(names: Sequence[str], progress: ProgressCallback) -> dict[str, str]:
    """Run in the child: return each version. Each import is announced, to attribute a timeout."""
    versions = {}
    for index, name in enumerate(names):
        progress(name, index, len(names))
        if name == "numba":
            importlib.import_module("edgeseg.runtime.jit")  # It imports Numba as `run` does.
        versions[name] = getattr(importlib.import_module(name), "__version__", "present")
    progress(ALL_LIBRARIES, len(names), len(names))  # Any of them can cause a hang at exit.
    return versions


def _check_backends(has_driver: bool, progress: ProgressCallback) -> list[Finding]:
    try:
        names, gpu_names = call_in_subprocess(_list_backends, timeout_seconds=TIMEOUT_SECONDS)
    except EdgesegError as error:
        return [Finding("Back ends", f"do not import ({error})", REINSTALL_FIX, True)]
    finding_by_name, usable_names = {}, []
    # CPU back ends go first: their timeout is short, and two GPU ones also import ONNX Runtime.
    for index, name in enumerate(sorted(names, key=lambda name: name in gpu_names)):
        progress("Trying the back ends", index, len(names))
        finding_by_name[name], is_usable = _check_backend(name, name in gpu_names, progress)
        if is_usable:
            usable_names.append(name)
    findings = [finding_by_name[name] for name in names]
    if not any(name in gpu_names or not has_driver for name in usable_names):
        state = "none uses the GPU" if usable_names else "none is usable"
        fix = f"Install edgeseg with the {'[gpu] or [jetson]' if has_driver else '[cpu]'} extra."
        findings.append(Finding("Back ends", state, fix, True))
    return findings


def _check_backend(name: str, is_gpu: bool, progress: ProgressCallback) -> tuple[Finding, bool]:
    """Return the finding for one back end, and whether it is usable."""
    timeout = GPU_TIMEOUT_SECONDS if is_gpu else TIMEOUT_SECONDS
    try:
        state = call_in_subprocess(_run_backend, name, progress=progress, timeout_seconds=timeout)
    except SubprocessTimeoutError as error:
        raise _CheckTimeoutError(name, error) from error
    except SubprocessError as error:
        return Finding(name, str(error), "Reinstall this back end's library.", True), False
    except BackendUnavailableError as error:
        # A CPU back end has the name of its only library, so it must work if that is installed.
        state = error.cause.removeprefix(f"{name} ")  # The finding already shows the name.
        return Finding(name, state, error.fix, not is_gpu and _is_installed(name)), False
    except EdgesegError as error:
        return Finding(name, error.cause, error.fix, True), False
    return Finding(name, state), True


def _list_backends() -> tuple[list[str], list[str]]:
    """Run in the child: return the names of all back ends, and of those that use a GPU."""
    from edgeseg.runtime.backends.registry import BACKENDS, GPU_BACKENDS

    return list(BACKENDS), list(GPU_BACKENDS)


def _run_backend(name: str, progress: ProgressCallback) -> str:
    """Run in the child: verify and time the starter, and return the finding's state."""
    from edgeseg.runtime.segmenter import Segmenter
    from edgeseg.runtime.verification import decode_probe_image

    with Segmenter(backend=name, progress=progress) as segmenter:
        frame, start = decode_probe_image(segmenter.metadata), time.perf_counter()
        for _ in range(TIMED_FRAME_COUNT):
            segmenter(frame)
        latency_ms = 1000 * (time.perf_counter() - start) / TIMED_FRAME_COUNT
    return f"verified on {segmenter.device} in {segmenter.precision}, {latency_ms:.1f} ms per frame"
