"""Queries about the hardware, the driver and installed packages. They import no dependency."""

import ctypes
import platform
import re
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

TEGRA_RELEASE = Path("/etc/nv_tegra_release")
BOARD = Path("/proc/device-tree/model")
NVPMODEL_CONFIG = Path("/etc/nvpmodel.conf")
KERNEL_DRIVER = Path("/proc/driver/nvidia/version")
JETPACK_BY_L4T = {32: 4, 34: 5, 35: 5, 36: 6, 38: 7, 39: 7}


@dataclass(frozen=True)
class Jetson:
    """A Jetson board.

    Attributes:
        board: the model name in the device tree.
        l4t: the version of Jetson Linux (L4T), such as (36, 4, 3).
        power_mode: the name of the current power mode, or None if nvpmodel does not report it.
    """

    board: str
    l4t: tuple[int, ...]
    power_mode: str | None

    @property
    def jetpack(self) -> int | None:
        """The major version of JetPack, or None for an unknown L4T version."""
        return JETPACK_BY_L4T.get(self.l4t[0])


def find_jetson() -> Jetson | None:
    """Return a description of this machine, or None if it is not a Jetson."""
    release = re.search(r"R(\d+) \(release\), REVISION: ([\d.]+\d)", _read_text(TEGRA_RELEASE))
    if not release:
        return None
    mode = re.search(r"NV Power Mode: *(\S+)", _capture_output("nvpmodel", "-q"))
    l4t = tuple(map(int, f"{release[1]}.{release[2]}".split(".")))
    return Jetson(_read_text(BOARD).strip("\0\n ") or "Jetson", l4t, mode[1] if mode else None)


def read_power_modes() -> dict[str, int]:
    """Return the id of each of this Jetson's power modes, by name. Ids differ between boards."""
    pattern = r"^\s*<\s*POWER_MODEL\s+ID=(\d+)\s+NAME=([^\s>]+)"
    matches = re.findall(pattern, _read_text(NVPMODEL_CONFIG), re.MULTILINE)
    return {name: int(mode_id) for mode_id, name in matches}


def get_cpu_features() -> str:
    """Return the CPU's instruction set extensions as text, for use in a cache key."""
    flags = re.search(r"^(flags|Features).*", _read_text(Path("/proc/cpuinfo")), re.MULTILINE)
    return flags[0] if flags else platform.processor()


def get_peak_memory_mb() -> float | None:
    """Return this process's peak resident memory. `getrusage` would include its parent's peak."""
    peak = re.search(r"VmHWM:\s*(\d+)", _read_text(Path("/proc/self/status")))
    return int(peak[1]) * 1024 / 1e6 if peak else None


def get_driver_version() -> str | None:
    """Return the version of NVIDIA's kernel driver, or None if it is unknown."""
    match = re.search(r"\b\d{3}\.\d+(\.\d+)?\b", _read_text(KERNEL_DRIVER))
    return match[0] if match else None


def get_max_cuda_version() -> tuple[int, int] | None:
    """Return the newest CUDA version that the driver supports, or None without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return version.value // 1000, version.value % 1000 // 10


def get_package_versions(*packages: str) -> dict[str, str]:
    """Return the version of each installed distribution in `packages`, by name."""
    versions = {}
    for package in packages:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _capture_output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
