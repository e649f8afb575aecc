"""The base class of all sources, their options and their decode errors."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from edgeseg.errors import EdgesegError
from edgeseg.files import PathLike
from edgeseg.imaging.input_range import InputRange
from edgeseg.runtime.streaming.frame import DEFAULT_FRAME_RATE, Frame


@dataclass(frozen=True)
class SourceOptions:
    """How a source is opened and decoded."""

    topic: str | None = None  # selects one of a bag's cameras
    input_range: InputRange | None = None  # of 16-bit and float frames
    ca_file: PathLike | None = None  # PEM certificates to trust for https:// and rtsps://
    insecure: bool = False  # skips certificate verification


class DecodeErrors:
    """The frames of a recording that could not be decoded, reported as one error."""

    def __init__(self) -> None:
        self._first_error: EdgesegError | None = None
        self._frame_indices: list[int] = []

    def add_error(self, frame_index: int, error: object) -> None:
        """Record an error. The first one provides the class, cause and fix that are raised.

        Args:
            frame_index: the number of frames that had been yielded when it occurred.
            error: an exception, or the cause as a string.
        """
        if self._first_error is None:
            self._first_error = (
                error if isinstance(error, EdgesegError) else EdgesegError(str(error))
            )
        self._frame_indices.append(frame_index)

    def get_count(self, frame_count: int | None = None) -> int:
        """Return the number of errors within the first `frame_count` frames, or in all."""
        return sum(frame_count is None or index < frame_count for index in self._frame_indices)

    def raise_errors(self, frame_count: int | None = None) -> None:
        """Raise one error for all those that `get_count` counts."""
        if self._first_error and (error_count := self.get_count(frame_count)):
            count_sentence = (
                f" {error_count - 1} more could not be read." if error_count > 1 else ""
            )
            raise self._first_error.with_cause(self._first_error.cause + count_sentence)


class Source(ABC):
    """An iterable of upright BGR frames. A recording raises decode errors after its last frame."""

    stem: str  # the base of the default output name
    kind: Literal["image", "images", "video"] = "video"
    files: Sequence[Path] = ()  # the input files, which no output may replace
    frame_rate = DEFAULT_FRAME_RATE
    frame_count: int | None = None  # None if it is unknown
    is_live = False  # A live source drops the frames that are not read in time.
    _errors: DecodeErrors | None = None  # of the latest iteration over a recording

    @abstractmethod
    def __iter__(self) -> Generator[Frame, None, None]: ...

    def raise_errors(self, frame_count: int | None = None) -> None:
        """Raise EdgesegError for the damaged frames so far. Call it after stopping early.

        Args:
            frame_count: the number of frames that the caller used. Errors after them, which
                reading ahead may have found, are ignored. None means every frame yielded.
        """
        if self._errors:
            self._errors.raise_errors(frame_count)

    def cancel_read(self) -> None:  # noqa: B027
        """Make a read that is blocked on another thread return. The source is then unusable.

        Only a source whose reads have no timeout needs to implement this.
        """

    def close(self) -> None:  # noqa: B027
        """Release the camera, pipe or connection. Files are open only during iteration."""
