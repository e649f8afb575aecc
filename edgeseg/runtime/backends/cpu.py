"""The back end for libraries that run the network on the CPU."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeseg.errors import EdgesegError, get_first_line
from edgeseg.imaging.pixel_formats import PixelFormat
from edgeseg.imaging.preprocess import Image
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.progress import ProgressCallback
from edgeseg.runtime.backends.host_pipeline import segment_on_host
from edgeseg.runtime.backends.interface import CLOSED_ERROR, PendingResults
from edgeseg.runtime.stopwatch import Stopwatch
from edgeseg.runtime.verification import verify_backend

NO_GPU_ERROR = (
    "A frame on the GPU needs a GPU back end.",
    "Give a NumPy array, or select a GPU back end.",
)


class CpuSession(NamedTuple):
    """A model that a CPU library has loaded.

    Attributes:
        run: Runs a full batch of uint8 BGR images, (batch, height, width, 3). One thread at a time
            may call it.
        precision: The precision that the library computes in.
        library: The library's name, for error messages.
    """

    run: Callable[[NDArray[np.uint8]], NDArray[Any]]
    precision: str
    library: str


CpuLoader = Callable[[ModelFile], CpuSession]


class CpuBackend:
    """Implements `Backend` for a CPU library.

    Args:
        load_session: Loads `model` with the library.
        model: The model file.
        progress: Unused, since a CPU library loads a model quickly.
    """

    device = "CPU"
    is_asynchronous = False

    def __init__(
        self, load_session: CpuLoader, model: ModelFile, progress: ProgressCallback
    ) -> None:
        self._metadata, self._lock = model.metadata, threading.Lock()
        try:
            session = load_session(model)
            self._session: CpuSession | None = session
            # The files that export builds only for scoring have no probe.
            if model.metadata.probe is not None:
                verify_backend(self.infer, model.metadata, f"{session.library} on {model.path}")
        except Exception as error:  # A corrupt graph can cause any exception in a library.
            if isinstance(error, EdgesegError) or model.metadata.format_version > 1:
                raise
            raise EdgesegError(
                f"The model file {model.path} cannot be run, and may be corrupt: "
                f"{get_first_line(error)}.",
                "Copy or export it again.",
            ) from error
        self.precision = session.precision

    def start_batch(
        self, frames: Sequence[Any], pixel_format: PixelFormat, stopwatch: Stopwatch
    ) -> PendingResults:
        results = segment_on_host(self, self._metadata, frames, pixel_format, stopwatch)
        return lambda: results

    def infer(self, images: Sequence[Image]) -> NDArray[Any]:
        padding = [images[0]] * (self._metadata.batch - len(images))
        batch = images[0][None] if self._metadata.batch == 1 else np.stack([*images, *padding])
        with self._lock:
            if self._session is None:
                raise EdgesegError(*CLOSED_ERROR)
            return self._session.run(batch)[: len(images)]

    def download_frame(self, frame: Any, pixel_format: PixelFormat) -> Image:
        raise EdgesegError(*NO_GPU_ERROR)

    def upload_array(self, array: NDArray[Any]) -> Any:
        raise EdgesegError(*NO_GPU_ERROR)

    def close(self) -> None:
        with self._lock:
            self._session = None
