"""Reading the text files of labelling tools, with errors that name the file."""

import csv
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from edgeseg.errors import EdgesegError, get_first_line

MAX_JSON_BYTES = 2**30
MAX_TEXT_BYTES = 2**26


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return the content of a UTF-8 file, without its byte-order mark.

    Args:
        path: The file.
        max_bytes: A larger file raises EdgesegError before it is read.
    """
    encoding_error = EdgesegError(f"{path} is not UTF-8 text.", "Save it as UTF-8.")
    try:
        if path.stat().st_size > max_bytes:
            raise EdgesegError(
                f"{path} is past the limit of {max_bytes >> 20} MiB.", "Export it in parts."
            )
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise EdgesegError(
            f"{path} cannot be read ({error.strerror}).", "Copy it again."
        ) from error
    except UnicodeDecodeError as error:
        raise encoding_error from error
    if "\0" in text:
        raise encoding_error
    return text


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the 1-based number and the stripped text of each non-blank line of `path`."""
    lines = enumerate(map(str.strip, read_text(path).splitlines()), 1)
    return [(line_number, line) for line_number, line in lines if line]


def read_json(path: Path) -> Any:
    """Return the parsed content of the JSON file `path`, or raise EdgesegError."""
    try:
        return json.loads(read_text(path, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise EdgesegError(
            f"{path} is not valid JSON ({get_first_line(error)}).",
            "Export it again, or move it out of the data directory.",
        ) from error


@contextmanager
def wrap_parse_errors(
    location: object, expected_format: str, fix: str = "Export it again."
) -> Iterator[None]:
    """Convert the exceptions that malformed content causes in the block to EdgesegError.

    The message is "{location} is not {expected_format}: {the exception's text}. {fix}".

    Args:
        location: The file, or a phrase such as "Line 3 of a.txt".
        expected_format: A phrase such as "a polygon".
        fix: A sentence that says what to do.
    """
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, csv.Error) as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else get_first_line(error)
        raise EdgesegError(f"{location} is not {expected_format}: {detail}.", fix) from error


def format_truncated_list(items: Iterable[object], max_count: int = 5) -> str:
    """Return a list for a message, such as "a, b and 7 more".

    Args:
        items: The items, which are converted with `str`.
        max_count: The largest number of items to show.
    """
    texts = list(map(str, items))
    suffix = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix
