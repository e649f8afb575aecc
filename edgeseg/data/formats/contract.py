"""What the reader of a label format must return.

To add a format, write one module in this package with the function

    def read_manifest(directory: DatasetDirectory) -> DatasetManifest | None

and add one line to `registry.READER_BY_FORMAT`. `roboflow` is a short example for mask files, and
`coco` is one for shapes. A reader:

- returns None if the directory is in another format, so that the next reader is tried;
- otherwise returns a DatasetManifest with a SampleRecord for each image. It decodes no image, and
  rasterizes no shape. `pairing.build_mask_manifest` and `build_shape_manifest` find the classes;
- gives a sample whose labels are missing or invalid a SampleError, so that `edgeseg data check` can
  list every such sample;
- raises EdgesegError only for an error that affects the whole dataset;
- names each file that it skips in a warning, with `format_skipped_warning`;
- returns only picklable values, since samples are sent to training's worker processes.

`open_dataset` then sorts the records, removes repeats, and makes a val split if there is none.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, ParamSpec

from edgeseg.data.labels.class_mapping import ClassMapping
from edgeseg.data.labels.class_names import BACKGROUND_NAME, assign_class_indices, list_class_names
from edgeseg.data.labels.parsing import format_truncated_list
from edgeseg.data.labels.shapes import ImageAnnotation
from edgeseg.errors import EdgesegError

Parameters = ParamSpec("Parameters")


@dataclass(frozen=True)
class SampleError:
    """An error in one sample, stored as a value so that it does not hide the errors of others.

    Args:
        cause: Sentences that name the file and what is wrong with it.
        fix: Sentences that say what to do.
    """

    cause: str
    fix: str

    def to_exception(self) -> EdgesegError:
        """Return the exception to raise for this error."""
        return EdgesegError(self.cause, self.fix)


LabelSource = Path | ImageAnnotation | SampleError


class SampleRecord(NamedTuple):
    """One image, and the source of its labels.

    Args:
        image_path: The image file, or its expected path if it is missing.
        label_source: A mask's path, parsed shapes, or the error to raise when it is loaded.
        split: "train", "val" or "test", or None if the files do not say.
    """

    image_path: Path
    label_source: LabelSource
    split: str | None = None


@dataclass(frozen=True)
class DatasetManifest:
    """Everything that a reader finds in a directory.

    Args:
        records: The samples, in any order.
        class_mapping: Converts each record's mask or shapes to class indices.
        warnings: Sentences about skipped files and assumptions.
    """

    records: list[SampleRecord]
    class_mapping: ClassMapping
    warnings: list[str] = field(default_factory=list)


def try_parse_annotation(
    parse: Callable[Parameters, ImageAnnotation],
    *args: Parameters.args,
    **kwargs: Parameters.kwargs,
) -> ImageAnnotation | SampleError:
    """Return `parse(*args, **kwargs)`, or a SampleError if that raises EdgesegError."""
    try:
        return parse(*args, **kwargs)
    except EdgesegError as error:
        return SampleError(error.cause, error.fix)


def list_mask_paths(records: list[SampleRecord]) -> list[Path]:
    """Return the mask's path of each of `records` that has a mask."""
    return [record.label_source for record in records if isinstance(record.label_source, Path)]


def format_skipped_warning(paths: Sequence[Path], reason: str) -> list[str]:
    """Return a list with one warning about skipped files, or an empty list if there are none.

    Args:
        paths: The skipped files.
        reason: A phrase that completes "... are left out, as".
    """
    if not paths:
        return []
    return [f"{len(paths):,} file(s) are left out, as {reason}: {format_truncated_list(paths, 3)}."]


def build_shape_manifest(
    root: Path,
    records: list[SampleRecord],
    declared_names: Sequence[str],
    warnings: list[str],
) -> DatasetManifest:
    """Return the manifest of a format whose labels are shapes.

    Args:
        root: The dataset's directory, whose classes.txt may reorder the classes.
        records: The samples, each with an ImageAnnotation or a SampleError.
        declared_names: The normalized class names that the tool lists. If there are none, the
            classes are those of the shapes, in alphabetical order.
        warnings: The reader's warnings. One is added for images without shapes.
    """
    annotations = [
        (image_path, source)
        for image_path, source, _ in records
        if isinstance(source, ImageAnnotation)
    ]
    used_names = {shape.class_name for _, annotation in annotations for shape in annotation.shapes}
    errors = (source for _, source, _ in records if isinstance(source, SampleError))
    if not declared_names and not used_names and (error := next(errors, None)):
        raise error.to_exception()
    names = declared_names or sorted(used_names, key=lambda name: (name.casefold(), name))
    label_by_name = assign_class_indices(root, [BACKGROUND_NAME, *names])
    if empty_paths := [path for path, annotation in annotations if not annotation.shapes]:
        warnings = [
            *warnings,
            f"{len(empty_paths):,} image(s) have no shapes, and count as all background: "
            f"{format_truncated_list(empty_paths, 3)}. Remove any that are not labelled yet.",
        ]
    class_mapping = ClassMapping(list_class_names(label_by_name), label_by_name=label_by_name)
    return DatasetManifest(records, class_mapping, warnings)
