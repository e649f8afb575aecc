"""The interface that every back end implements, and functions that their loaders share."""

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol

from numpy.typing import NDArray

from edgeseg.errors import BackendUnavailableError, get_first_line
from edgeseg.imaging.pixel_formats import PixelFormat
from edgeseg.imaging.preprocess import Image
from edgeseg.model_file.metadata import Metadata
from edgeseg.runtime.result import Result
from edgeseg.runtime.stopwatch import Stopwatch

CLOSED_ERROR = ("This Segmenter is closed.", "Use it inside its `with` block.")
UPDATE_LIBRARY_FIX = "Update that library, or choose another back end."

# Waits for a batch that has been started, and returns its results.
PendingResults = Callable[[], list[Result]]


class Backend(Protocol):
    """A loaded model that has passed verification. Any thread may call it at any time.

    `CpuBackend` and `GpuBackend` implement this around a library's loader. Their constructors raise
    BackendUnavailableError on a machine that cannot use the library.

    Attributes:
        device: "CPU", or the name of the GPU.
        precision: The precision of the computation, which may be wider than the model file's.
        is_asynchronous: Whether `start_batch` returns before the work is complete.
    """

    device: str
    precision: str
    is_asynchronous: bool

    def start_batch(
        self, frames: Sequence[Any], pixel_format: PixelFormat, stopwatch: Stopwatch
    ) -> PendingResults:
        """Start to segment frames that are stretched to the model's size.

        Args:
            frames: Up to one batch of uint8 frames of any sizes. The caller may overwrite them as
                soon as this returns.
            pixel_format: The pixel format of the frames.
            stopwatch: Accumulates the time of each stage.
        """

    def infer(self, images: Sequence[Image]) -> NDArray[Any]:
        """Run only the network, and return one output for each image, in an array of its own.

        Args:
            images: Up to one batch of uint8 BGR images, (height, width, 3), at the model's size.
        """

    def download_frame(self, frame: Any, pixel_format: PixelFormat) -> Image:
        """Copy a GPU `frame` in `pixel_format` to the host, as uint8 BGR (height, width, 3)."""

    def upload_array(self, array: NDArray[Any]) -> Any:
        """Copy a (height, width) `array` to a GPU array that the caller owns."""

    def close(self) -> None:
        """Release the model. Later calls raise an error, except further calls of `close`."""


def import_library(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise a BackendUnavailableError that suggests installing `extra`."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise BackendUnavailableError(
            f"{module} does not import ({get_first_line(error)}).",
            f"Install edgeseg with the [{extra}] extra.",
        ) from error


def get_effective_precision(metadata: Metadata, fp16_type: str = "fp16") -> str:
    """Return the precision that a back end computes in, such as "fp16" or "int8+bf16".

    Args:
        metadata: The model file's metadata.
        fp16_type: The type in which the back end runs the graph's FP16 parts.
    """
    return {"fp16": fp16_type, "int8": f"int8+{fp16_type}"}.get(str(metadata.precision), "fp32")
