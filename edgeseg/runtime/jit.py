"""Compiling functions with Numba, and caching the machine code with a checksum."""

import inspect
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgeseg import cache
from edgeseg.digest import compute_digest
from edgeseg.libraries import hide_module

# Numba imports coverage and SciPy if they are installed, and the kernels need neither. Ubuntu's
# coverage is too old for Numba, and its SciPy crashes under a newer NumPy.
with hide_module("coverage"), hide_module("scipy"):
    import numba
    import numba.np.arraymath  # Numba would import this, and so SciPy, at the first call.
    from numba.core.serialize import dumps


def compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` on its first call, or load it from Numba's cache directory."""
    # These flags allow sums to be reordered and vectorized. "nnan" is omitted, since the kernels
    # must detect NaN.
    fastmath = {"reassoc", "contract", "nsz"}
    kernel: Any = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath)(function)
    with suppress(RuntimeError):  # Numba found no writable cache directory.
        kernel.enable_caching()
        kernel._cache._cache_file = _VerifiedCacheFile(Path(kernel.stats.cache_path), function)
    return kernel


class _VerifiedCacheFile:
    """Replaces Numba's IndexDataCacheFile, which executes a corrupt file without checking it.

    Each signature has one file, and there is no index. A corrupt or stale file is a cache miss.
    """

    def __init__(self, directory: Path, function: Callable[..., Any]) -> None:
        self._directory = directory
        self._prefix = f"{function.__module__}.{function.__name__}.{sys.implementation.cache_tag}"
        # A kernel includes the kernels and constants that it uses, so any edit makes it stale.
        source = Path(inspect.getfile(function)).read_bytes()
        self._version_stamp = compute_digest([numba.__version__, source]).encode()

    def load(self, key: tuple[object, ...]) -> object:
        content = cache.read_entry(self._get_path(key))
        if not content.startswith(self._version_stamp):
            return None
        return pickle.loads(content.removeprefix(self._version_stamp))

    def save(self, key: tuple[object, ...], compiled: object) -> None:
        cache.try_write_entry(self._get_path(key), self._version_stamp + dumps(compiled))

    def _get_path(self, key: tuple[object, ...]) -> Path:
        return self._directory / f"{self._prefix}.{compute_digest(key)}.nbc"
