"""Opening a labelled directory as a dataset of samples, grouped by split."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from edgeseg.arguments import require_nonempty
from edgeseg.data.file_listing import is_hidden
from edgeseg.data.formats.contract import DatasetManifest, LabelSource, SampleError, SampleRecord
from edgeseg.data.formats.dataset_directory import DatasetDirectory
from edgeseg.data.formats.registry import READER_BY_FORMAT
from edgeseg.data.labels import ade20k
from edgeseg.data.labels.alignment import require_aligned
from edgeseg.data.labels.class_mapping import ClassMapping
from edgeseg.data.labels.masks import Labels, read_mask
from edgeseg.data.labels.shapes import ImageAnnotation
from edgeseg.data.splits import SPLIT_BY_ALIAS, argsort_by_capture_order, compute_validation_count
from edgeseg.errors import EdgesegError, UnknownDatasetFormatError
from edgeseg.files import PathLike
from edgeseg.imaging.decoding import UPRIGHT_ORIENTATION
from edgeseg.imaging.image_files import read_image
from edgeseg.imaging.input_range import InputRange
from edgeseg.imaging.preprocess import Color, Image, get_size
from edgeseg.imaging.size import Size

MAX_WRAPPER_DEPTH = 3
ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz")

log = logging.getLogger(__name__)


class Sample(Protocol):
    """An image with labels, which is loaded on demand."""

    def load(self) -> tuple[Image, Labels]:
        """Return the uint8 BGR image, (height, width, 3), and its int16 labels, (height, width)."""


@dataclass(frozen=True, eq=False)
class FileSample:
    """A sample that is stored in files.

    Args:
        image_path: The image file.
        label_source: A mask's path, parsed shapes, or the error that `load` raises.
        class_mapping: Converts `label_source` to class indices.
        input_range: The values of a 16-bit or float image that become 0 and 255.
    """

    image_path: Path
    label_source: LabelSource
    class_mapping: ClassMapping
    input_range: InputRange | None = None

    def read_image(self) -> Image:
        """Return the upright uint8 BGR image, (height, width, 3), without reading the labels."""
        return read_image(self.image_path, self.input_range)

    def load(self) -> tuple[Image, Labels]:
        """Return the image and its labels. Every error that concerns one sample is raised here."""
        source, path = self.label_source, self.image_path
        if isinstance(source, SampleError):
            raise source.to_exception()
        image = self.read_image()
        size = get_size(image)
        if isinstance(source, ImageAnnotation):
            orientation = None if source.is_upright else UPRIGHT_ORIENTATION
            require_aligned(path, size, source.label_path, source.image_size or size, orientation)
            return image, source.rasterize_shapes(path, size, self.class_mapping.label_by_name)
        mask = read_mask(source)
        require_aligned(path, size, source, Size(*mask.pixels.shape[::-1]), mask.orientation)
        return image, self.class_mapping.decode_mask(mask)


@dataclass(frozen=True)
class Dataset:
    """The classes and samples of a labelled directory.

    Args:
        root: The directory that holds the labels, inside any wrapper directories.
        classes: The class names, in index order.
        splits: The samples of each non-empty split ("train", "val", "test"), in capture order.
        has_class_names: False if `classes` are placeholders.
        colors: The RGB colour of each class, or empty if the labels define none.
        terms: The licence terms that a model trained on the dataset inherits, or "".
        format: The name of the label format.
        warnings: Sentences about skipped files and assumptions.
        input_range: The values of a 16-bit or float image that become 0 and 255.
    """

    root: Path
    classes: tuple[str, ...]
    splits: dict[str, list[FileSample]]
    has_class_names: bool = True
    colors: tuple[Color, ...] = ()
    terms: str = ""
    format: str = ""
    warnings: tuple[str, ...] = ()
    input_range: InputRange | None = None

    def with_input_range(self, input_range: InputRange | None) -> "Dataset":
        """Return a copy that converts its 16-bit and float images with `input_range`."""
        splits = {
            name: [replace(sample, input_range=input_range) for sample in samples]
            for name, samples in self.splits.items()
        }
        return replace(self, splits=splits, input_range=input_range)

    def get_split(self, name: str) -> list[FileSample]:
        """Return the samples of the split `name`, or raise EdgesegError if there are none."""
        if name not in self.splits:
            raise EdgesegError(
                f"{self.root} has no '{name}' split. It has: {', '.join(self.splits)}."
            )
        return self.splits[name]

    def list_samples(self) -> list[FileSample]:
        """Return the samples of all splits, in the order of `splits`."""
        return [sample for samples in self.splits.values() for sample in samples]


def open_dataset(root: PathLike, *, quiet: bool = False) -> Dataset:
    """Detect the label format of a directory, and list its samples. No image is decoded.

    Args:
        root: A directory in one of the formats of docs/data.md.
        quiet: If true, the dataset's warnings are not logged.

    Raises:
        UnknownDatasetFormatError: The directory is in no known format.
    """
    require_nonempty(data=root)
    root = _find_root(Path(root))
    format_name, manifest = _detect_format(root)
    class_mapping, warnings = manifest.class_mapping, list(manifest.warnings)
    records = _deduplicate_records(manifest.records)
    splits: dict[str, list[FileSample]] = {name: [] for name in SPLIT_BY_ALIAS.values()}
    for index in argsort_by_capture_order([record.image_path for record in records]):
        image_path, label_source, split = records[index]
        splits[split or "train"].append(FileSample(image_path, label_source, class_mapping))
    if not splits["val"] and (count := compute_validation_count(len(splits["train"]))):
        # The last images, and not random ones: adjacent video frames are near-duplicates.
        splits["train"], splits["val"] = splits["train"][:-count], splits["train"][-count:]
        warnings.append(f"{root} has no val split, so its last {count} images serve as one.")
    if not quiet:
        for warning in warnings:
            log.info("%s", warning)
    return Dataset(
        root,
        class_mapping.classes,
        {name: samples for name, samples in splits.items() if samples},
        class_mapping.has_class_names,
        class_mapping.colors,
        class_mapping.terms,
        format_name,
        tuple(warnings),
    )


def _detect_format(root: Path) -> tuple[str, DatasetManifest]:
    directory = DatasetDirectory(root)
    for format_name, read_manifest in READER_BY_FORMAT.items():
        if manifest := read_manifest(directory):
            if not manifest.records:
                raise EdgesegError(
                    f"{root} has {format_name} labels, but for no image.", "Export it again."
                )
            return format_name, manifest
    raise UnknownDatasetFormatError(
        f"{root} is not a dataset in a known format ({', '.join(READER_BY_FORMAT)}).",
        "Give a directory with images/ and masks/, or an unpacked export from a labelling tool "
        "such as CVAT.",
    )


def _find_root(directory: Path) -> Path:
    """Descend through the single-child directories that unpacking an archive often leaves."""
    if not directory.exists():
        raise EdgesegError(f"The data directory {directory} does not exist.", "Check the path.")
    if not directory.is_dir():
        raise EdgesegError(
            f"The data directory {directory} is a file.", "Give its directory, unpacked."
        )
    ade20k_root = directory / ade20k.DIRECTORY_NAME
    root = ade20k_root if ade20k_root.is_dir() else directory
    for _ in range(MAX_WRAPPER_DEPTH):
        children = [
            child
            for child in root.iterdir()
            if not is_hidden(child.name) and child.suffix not in ARCHIVE_SUFFIXES
        ]
        has_one_subdirectory = len(children) == 1 and children[0].is_dir()
        if not has_one_subdirectory or children[0].name.lower() in SPLIT_BY_ALIAS:
            break
        root = children[0]
    return root


def _deduplicate_records(records: list[SampleRecord]) -> list[SampleRecord]:
    """Keep one record for each image.

    A record with a split replaces one without, as from VOC's trainval.txt. Any other conflict
    becomes a SampleError.
    """
    record_by_path: dict[Path, SampleRecord] = {}
    for record in sorted(records, key=lambda record: record.split is None):
        first = record_by_path.setdefault(record.image_path, record)
        if isinstance(first.label_source, SampleError) or (first.split and not record.split):
            continue
        if first.split != record.split or first.label_source != record.label_source:
            locations = " and ".join(dict.fromkeys(map(_describe_location, (first, record))))
            error = SampleError(
                f"The image {record.image_path} is listed twice, in {locations}.", "Keep one."
            )
            record_by_path[record.image_path] = first._replace(label_source=error)
    return list(record_by_path.values())


def _describe_location(record: SampleRecord) -> str:
    if isinstance(record.label_source, ImageAnnotation):
        return str(record.label_source.label_path)
    return f"'{record.split or 'train'}'"
