"""Resolving the image paths in label files, which often come from another machine."""

import unicodedata
from pathlib import Path, PureWindowsPath

from edgeseg.data.file_listing import list_images_recursively
from edgeseg.data.formats.contract import LabelSource, SampleError, SampleRecord
from edgeseg.data.splits import UPLOAD_PREFIX, infer_split_from_path


class ImageIndex:
    """All images under a directory, indexed by the trailing components of their paths.

    Args:
        root: The dataset's directory.
    """

    def __init__(self, root: Path) -> None:
        self.root, self.image_paths = root, list_images_recursively(root)
        self._paths_by_tail: dict[tuple[str, ...], list[Path]] = {}
        for path in self.image_paths:
            parts = _normalize_parts(path.relative_to(root).parts)
            for start in range(len(parts)):
                self._paths_by_tail.setdefault(parts[start:], []).append(path)

    def find_images(self, reference: str, label_path: Path, split: str | None) -> list[Path]:
        """Return the images that share the most trailing path components with `reference`.

        Among several, it prefers in turn: the exact relative path, the same split, the label
        file's directory, and a directory named images.

        Args:
            reference: An image's path as the label file gives it, with either kind of slash.
            label_path: The label file.
            split: The label file's split, or None.
        """
        parts = _normalize_parts(PureWindowsPath(reference).parts)
        tails = [parts[start:] for start in range(len(parts))]
        tails += [(UPLOAD_PREFIX.sub("", name),) for name in parts[-1:]]
        paths = next(filter(None, map(self._paths_by_tail.get, tails)), [])
        if len(paths) > 1:
            root, label_directory = self.root, label_path.parent
            paths = [path for path in paths if path == label_directory / reference] or paths
            paths = [path for path in paths if infer_split_from_path(root, path) == split] or paths
            paths = [path for path in paths if path.is_relative_to(label_directory)] or paths
            paths = [path for path in paths if "images" in path.parts[-3:]] or paths
        return paths

    def build_record(
        self, reference: str, label_path: Path, label_source: LabelSource, split: str | None
    ) -> SampleRecord:
        """Return the record of an image, with a SampleError if it is missing or ambiguous.

        Args:
            reference: The image's path as the label file gives it.
            label_path: The label file.
            label_source: The image's labels.
            split: The label file's split. If it is None, the image's directory decides.
        """
        paths = self.find_images(reference, label_path, split)
        if len(paths) == 1:
            split = split or infer_split_from_path(self.root, paths[0])
            return SampleRecord(paths[0], label_source, split)
        if paths:
            detail, fix = f"could be {paths[0]} or {paths[1]}", "Rename or remove one."
        else:
            detail, fix = f"is not in {self.root}", "Copy the images there."
        error = SampleError(f"{label_path} labels the image {reference}, which {detail}.", fix)
        expected_path = self.root.joinpath(*PureWindowsPath(reference).parts[-2:])
        return SampleRecord(expected_path, error, split)

    def find_unlisted_images(self, records: list[SampleRecord]) -> list[Path]:
        """Return the images that are not in `records`, but share a directory with one that is."""
        listed_paths = {record.image_path for record in records}
        directories = {path.parent for path in listed_paths}
        return [
            path
            for path in self.image_paths
            if path.parent in directories and path not in listed_paths
        ]


def _normalize_parts(parts: tuple[str, ...]) -> tuple[str, ...]:
    # An upload replaces spaces with underscores, and macOS decomposes accented letters.
    return tuple(unicodedata.normalize("NFC", part).replace(" ", "_") for part in parts)
