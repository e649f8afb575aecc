"""Recursive listing of the visible files in a directory."""

import os
from collections.abc import Iterator
from pathlib import Path

from edgeseg.files import get_natural_sort_key
from edgeseg.imaging.image_files import is_image


def is_hidden(name: str) -> bool:
    """Return whether a file or directory `name` starts with a dot, or is macOS archive metadata."""
    return name.startswith(".") or name == "__MACOSX"


def list_files_recursively(directory: Path) -> list[Path]:
    """Return the visible files at any depth under `directory`, in natural order."""
    return sorted(_walk_visible_files(directory), key=get_natural_sort_key)


def list_images_recursively(directory: Path) -> list[Path]:
    """Return the visible image files at any depth under `directory`, in natural order."""
    return sorted(filter(is_image, _walk_visible_files(directory)), key=get_natural_sort_key)


def _walk_visible_files(root: Path) -> Iterator[Path]:
    for directory_name, subdirectory_names, file_names in os.walk(root, followlinks=True):
        directory = Path(directory_name)
        # A symbolic link to an ancestor would make the walk infinite.
        subdirectory_names[:] = [
            name
            for name in subdirectory_names
            if not is_hidden(name)
            and not directory.resolve().is_relative_to((directory / name).resolve())
        ]
        yield from (directory / name for name in file_names if not is_hidden(name))
