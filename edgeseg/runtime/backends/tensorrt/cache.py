"""The location and the locking of cached TensorRT plans and timing caches."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from edgeseg.cache import get_cache_directory, write_entry
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.runtime.backends.tensorrt.library import get_tensorrt_version
from edgeseg.runtime.cuda.device import Device

log = logging.getLogger(__name__)


def try_write_with_warning(path: Path, content: bytes) -> None:
    """Write `content` to the cache entry at `path`, or warn that every start will be slow."""
    try:
        write_entry(path, content)
    except OSError as error:
        log.warning(
            "The engine cannot be cached (%s), so it will be built at every start. Set "
            "XDG_CACHE_HOME, or run `edgeseg build` and load its .engine file.",
            error,
        )


def get_gpu_cache_directory(gpu: Device, library_version: str) -> Path:
    """Return the cache directory for results that depend on `gpu` and on `library_version`."""
    return get_cache_directory(library_version, gpu.name, gpu.capability)


@contextmanager
def lock_cache(model: ModelFile, gpu: Device) -> Iterator[tuple[Path, Path]]:
    """Lock the cache of one model, and yield the paths of its plan and of the timing cache.

    A second process waits for the lock, so that an engine is built only once.

    Args:
        model: The model file.
        gpu: The GPU that the engine is for.
    """
    directory = get_gpu_cache_directory(gpu, get_tensorrt_version())
    model_directory = directory / model.digest
    with ExitStack() as stack:
        try:
            model_directory.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(model_directory / "lock")
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except filelock.Timeout:
                log.info("Waiting for another process, which is preparing this engine.")
                stack.enter_context(lock)
            # A process that was killed during a write leaves these files.
            for partial_path in model_directory.glob(".*.partial"):
                partial_path.unlink()
        except OSError:
            pass  # A read-only cache can still be read, and a failed write logs a warning.
        yield model_directory / "plan", directory / "timings"
