"""The input of every reader: a directory, with the listings that several readers share."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from edgeseg.data.file_listing import is_hidden
from edgeseg.data.formats.contract import SampleError
from edgeseg.data.formats.image_index import ImageIndex
from edgeseg.data.labels.parsing import read_json
from edgeseg.errors import EdgesegError
from edgeseg.files import get_natural_sort_key

MAX_JSON_DEPTH = 2  # directories below the root
# COCO's download has the annotations of its other tasks beside instances_*.json.
OTHER_COCO_TASK_PREFIXES = (
    "captions_",
    "person_keypoints_",
    "panoptic_",
    "stuff_",
    "image_info_",
    "labels_",
)


class DatasetDirectory:
    """A directory of unknown format. Each listing is made once, when a reader first uses it.

    Args:
        root: The directory.
    """

    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def image_index(self) -> ImageIndex:
        """All images under the root."""
        return ImageIndex(self.root)

    @cached_property
    def json_documents(self) -> dict[Path, Any]:
        """The content of each JSON file in natural order, or a SampleError if it is unreadable."""
        return {path: _read_document(path) for path in _list_json_files(self.root)}

    def find_json_documents(self, is_match: Callable[[Any], bool]) -> dict[Path, Any]:
        """Return the JSON documents for which `is_match` is true, since their names are arbitrary.

        Raises:
            EdgesegError: A JSON file is unreadable. It might hold a whole split.
        """
        for document in self.json_documents.values():
            if isinstance(document, SampleError):
                raise document.to_exception()
        documents = self.json_documents.items()
        return {path: document for path, document in documents if is_match(document)}


def _read_document(path: Path) -> Any:
    try:
        document = read_json(path)
    except EdgesegError as error:
        return SampleError(error.cause, error.fix)
    if isinstance(document, dict):
        document.pop("imageData", None)  # Labelme's copy of the image, which would fill the memory.
    return document


def _list_json_files(root: Path) -> list[Path]:
    paths = [
        path
        for depth in range(MAX_JSON_DEPTH + 1)
        for path in root.glob("*/" * depth + "*.json")
        if not any(map(is_hidden, path.relative_to(root).parts))
    ]
    if any(path.name.startswith("instances_") for path in paths):
        paths = [path for path in paths if not path.name.startswith(OTHER_COCO_TASK_PREFIXES)]
    return sorted(paths, key=get_natural_sort_key)
