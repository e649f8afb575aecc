"""The schema of the metadata in checkpoints and model files. docs/formats.md describes each key.

Every stored key is a string literal in this module, so renaming an identifier never changes a file.
The parts that `Segmenter.metadata` exposes as dictionaries are TypedDicts; the others are Structs.
"""

# ruff: noqa: UP013  # The class syntax of TypedDict would make the stored keys identifiers.

import colorsys
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from mmap import mmap
from typing import Any, Literal, TypedDict, TypeVar, cast

import msgspec
import numpy as np

from edgeseg.errors import EdgesegError
from edgeseg.imaging.input_range import InputRange, parse_input_range
from edgeseg.imaging.preprocess import Color
from edgeseg.imaging.size import Size
from edgeseg.imaging.windows import StretchRange, Windows
from edgeseg.model_file.checksum import UNSET_CHECKSUM, matches_checksum

FORMAT_VERSION = 2
METADATA_KEY = "edgeseg"
MAX_CLASSES = 4096
RANDOM_WEIGHTS_TERMS = "Random weights: the masks mean nothing."  # Stored in files: do not edit.

CLASS_DROP_MULTIPLIER = 4  # a class may lose this many times the mean's budget
# Without labels, the estimated loss is multiplied by this. See docs/int8.md for its evidence.
ESTIMATED_DROP_MULTIPLIER = 2.0

T = TypeVar("T")
Precision = Literal["fp32", "fp16", "int8"]
OutputKind = Literal["logits", "mask"]


class CorruptFileError(EdgesegError):
    """A checkpoint or a model file has changed since it was written.

    Args:
        path: the file.
        cause: a clause that describes the damage, without a full stop.
    """

    def __init__(self, path: object, cause: str) -> None:
        super().__init__(f"{path} is corrupt: {cause}.", "Copy it again from the original.")


class UnsupportedFileError(EdgesegError):
    """A file does not match this release's schema.

    Args:
        path: the file.
        cause: a clause that names the key, without a full stop.
    """

    def __init__(self, path: object, cause: object) -> None:
        super().__init__(
            f"Cannot read {path}: {cause}.",
            "Upgrade edgeseg if a newer release wrote this file; otherwise restore the original.",
        )


class StoredStruct(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Base class of stored objects. Each field gives its key with `msgspec.field(name=...)`."""


def parse_stored(values: object, schema: type[T], source_name: object) -> T:
    """Validate `values` against `schema`, and return them as that type.

    Args:
        values: built-in types, such as decoded JSON.
        schema: a StoredStruct subclass, or another type that msgspec supports.
        source_name: names the file in errors.

    Raises:
        UnsupportedFileError: a key is unknown, missing or of the wrong type. The message names it.
    """
    try:
        return msgspec.convert(values, schema)
    except msgspec.ValidationError as error:
        raise UnsupportedFileError(source_name, error) from error


def serialize_stored(value: object) -> Any:
    """Return `value` as JSON-compatible built-in types, with each Struct under its stored keys."""
    return msgspec.to_builtins(value, enc_hook=np.generic.item)


class Calibration(StoredStruct, frozen=True):
    """Activation statistics, by the layer names of the rewritten network."""

    smoothing: dict[str, list[int]] = msgspec.field(name="smoothing")
    ranges: dict[str, float] = msgspec.field(name="ranges")
    # Added to the biases, to cancel the mean quantization error.
    bias_corrections: dict[str, list[float]] = msgspec.field(name="corrections")
    observers: dict[str, str] = msgspec.field(name="observers")
    sensitivities: dict[str, float] = msgspec.field(name="sensitivities")
    frame_count: int = msgspec.field(name="frames")
    # Whether the weights were trained with these ranges.
    is_quantization_aware: bool = msgspec.field(name="is_learnt", default=False)

    def select_layers(self, layer_names: Collection[str]) -> "Calibration":
        """Return a copy that quantizes only the layers in `layer_names`."""
        ranges, sensitivities = (
            {name: value for name, value in values.items() if name in layer_names}
            for values in (self.ranges, self.sensitivities)
        )
        return msgspec.structs.replace(self, ranges=ranges, sensitivities=sensitivities)


class AccuracyResult(StoredStruct, frozen=True):
    """A model's IoU and the float model's, in percent. Without labels they are estimates."""

    image_count: int = msgspec.field(name="images")
    is_labelled: bool = msgspec.field(name="is_labelled")
    float_miou: float = msgspec.field(name="float_miou")
    miou: float = msgspec.field(name="miou")
    float_per_class: dict[str, float] = msgspec.field(name="float_per_class")
    per_class: dict[str, float] = msgspec.field(name="per_class")
    worst_class: str = msgspec.field(name="worst_class")
    # By image: the fraction of pixels whose class differs from the float model's.
    mismatch_fractions: list[float] = msgspec.field(name="differences")

    @property
    def drop(self) -> float:
        """The loss of mIoU, in points. An estimate includes ESTIMATED_DROP_MULTIPLIER."""
        return self._drop_multiplier * (self.float_miou - self.miou)

    @property
    def class_drop(self) -> float:
        """The same as `drop`, for the IoU of `worst_class`."""
        return self._drop_multiplier * (
            self.float_per_class[self.worst_class] - self.per_class[self.worst_class]
        )

    @property
    def _drop_multiplier(self) -> float:
        return 1 if self.is_labelled else ESTIMATED_DROP_MULTIPLIER

    def is_within_tolerance(self, max_drop: float) -> bool:
        """Return whether the mean and the worst class are within `max_drop`, in mIoU points."""
        return self.drop <= max_drop and self.class_drop <= CLASS_DROP_MULTIPLIER * max_drop


class QuantizationConfig(StoredStruct, frozen=True):
    """Which layers are in INT8, their activation ranges, and the measured accuracy."""

    weights_digest: str = msgspec.field(name="weights")  # of the only weights that it applies to
    input_size: str = msgspec.field(name="size")  # WIDTHxHEIGHT at which `accuracy` was measured
    calibration: Calibration = msgspec.field(name="calibration")
    # Quantizable layers that lose too much accuracy in INT8.
    fp16_layers: tuple[str, ...] = msgspec.field(name="in_fp16", default=())
    accuracy: AccuracyResult | None = msgspec.field(name="verdict", default=None)


_RequiredScores = TypedDict(
    "_RequiredScores",
    {
        "miou": float,
        "pixel_accuracy": float,
        "per_class": dict[str, float | None],
        "images": int,
        "size": str,
        "precision": str,
    },
)
_OptionalScores = TypedDict("_OptionalScores", {"before_qat": float}, total=False)


class SplitScores(_RequiredScores, _OptionalScores):
    """A checkpoint's scores in PyTorch on one split, in percent."""


# A PNG image and float32 samples of PyTorch's output for it, both in base64.
Probe = TypedDict("Probe", {"image": str, "output": str, "tolerance": float})
Costs = TypedDict("Costs", {"params": int, "gmacs": float, "gmacs_exported": float})
# Export adds these keys as it measures them. The last two are only for INT8.
ExportCheck = TypedDict(
    "ExportCheck",
    {
        "kept_in_fp32": int,
        "frames": str,
        "agreement": dict[str, float],  # percent of pixels, by back end
        "latency_ms": dict[str, dict[str, float]],  # by back end, then by precision
        "int8_share": float,
    },
    total=False,
)


class _StoredWindows(StoredStruct, frozen=True):
    stride: int | None = msgspec.field(name="stride")
    short_side: int | None = msgspec.field(name="short_side")


class _StoredMetadata(StoredStruct, frozen=True, kw_only=True):
    """`Metadata` as a file stores it. A key that was added after format 1 needs a default."""

    architecture: str = msgspec.field(name="architecture")
    config: dict[str, Any] = msgspec.field(name="config")
    classes: tuple[str, ...] = msgspec.field(name="classes")
    colours: tuple[Color, ...] = msgspec.field(name="colours")
    size: tuple[int, int] = msgspec.field(name="size")
    # Integers must stay integers: the weights digest hashes the JSON text of these two.
    mean: tuple[int | float, ...] = msgspec.field(name="mean")
    std: tuple[int | float, ...] = msgspec.field(name="std")
    windows: _StoredWindows | None = msgspec.field(name="windows")
    scores: dict[str, SplitScores] = msgspec.field(name="scores")
    quantization: QuantizationConfig | None = msgspec.field(name="int8")
    terms: str = msgspec.field(name="terms")
    imported: bool = msgspec.field(name="imported", default=False)
    input_range: InputRange | None = msgspec.field(name="input_range", default=None)
    stretch_range: StretchRange | None = msgspec.field(name="stretch_range", default=None)
    precision: Precision | None = msgspec.field(name="precision")
    output: OutputKind | None = msgspec.field(name="output")
    batch: int = msgspec.field(name="batch")
    probe: Probe | None = msgspec.field(name="probe")
    costs: Costs | None = msgspec.field(name="costs")
    check: ExportCheck = msgspec.field(name="check")
    format_version: int = msgspec.field(name="format_version")


# Files store {} for None under these keys, and msgspec has no union of two object types.
_EMPTY_IF_NONE_KEYS = ("int8", "probe", "costs")


class _Header(msgspec.Struct, frozen=True):
    """The keys that are read first, since they decide whether the others can be validated."""

    format_version: int = msgspec.field(name="format_version")
    checksum: str | None = msgspec.field(name="checksum", default=None)


@dataclass(frozen=True)
class Metadata:
    """Describes the model in a checkpoint or a model file. See docs/formats.md."""

    architecture: str
    config: dict[str, Any]
    classes: tuple[str, ...]
    colours: tuple[Color, ...]  # RGB
    size: Size
    mean: tuple[float, ...] = (123.675, 116.28, 103.53)  # RGB, on the 0..255 scale
    std: tuple[float, ...] = (58.395, 57.12, 57.375)
    windows: Windows | None = None  # None where a frame is stretched to `size`
    scores: dict[str, SplitScores] = field(default_factory=dict)  # by split
    quantization: QuantizationConfig | None = None
    terms: str = ""
    imported: bool = False  # whether any weights were imported from another library
    input_range: InputRange | None = None  # of 16-bit and float images
    stretch_range: StretchRange | None = None  # of the training frames
    # Model files only.
    precision: str | None = None
    output: str | None = None
    batch: int = 1
    probe: Probe | None = None  # also None in the files that export builds only to score them
    costs: Costs | None = None
    check: ExportCheck = field(default_factory=lambda: ExportCheck())
    format_version: int = FORMAT_VERSION  # of the file that this was read from

    @property
    def has_random_weights(self) -> bool:
        return self.terms == RANDOM_WEIGHTS_TERMS

    @property
    def int8(self) -> dict[str, Any]:
        """`quantization` under its documented keys; empty if there is none."""
        return serialize_stored(self.quantization) or {}

    @property
    def is_verified(self) -> bool:
        """Whether export has compared this model file with PyTorch, which is its last step."""
        return "agreement" in self.check

    @property
    def fp32_node_count(self) -> int:
        """The number of operations that stay in FP32 because they would overflow FP16."""
        return self.check.get("kept_in_fp32", 0)

    @property
    def latency_ms(self) -> dict[str, dict[str, float]] | None:
        """The latency at export, by back end and then by precision; None if it was not timed."""
        return self.check.get("latency_ms")

    @property
    def validation_miou(self) -> float:
        """The mIoU on the validation split, which a training run's checkpoints always have."""
        return self.scores["val"]["miou"]

    @property
    def miou_before_qat(self) -> float | None:
        """The validation mIoU of the float model that quantization-aware training started from."""
        return self.scores["val"].get("before_qat") if "val" in self.scores else None

    def get_probe(self) -> Probe:
        """Return the probe, or raise EdgesegError if there is none."""
        if self.probe is None:
            raise EdgesegError("The model file's metadata has no probe.", "Export the model again.")
        return self.probe

    def serialize(self) -> dict[str, Any]:
        """Return the JSON values under their stored keys, without the checksum."""
        windows = self.windows
        stored = _StoredMetadata(
            architecture=self.architecture,
            config=self.config,
            classes=self.classes,
            colours=self.colours,
            size=self.size,
            mean=self.mean,
            std=self.std,
            windows=_StoredWindows(windows.stride, windows.short_side) if windows else None,
            scores=self.scores,
            quantization=self.quantization,
            terms=self.terms,
            imported=self.imported,
            input_range=self.input_range,
            stretch_range=self.stretch_range,
            precision=cast(Precision | None, self.precision),
            output=cast(OutputKind | None, self.output),
            batch=self.batch,
            probe=self.probe,
            costs=self.costs,
            check=self.check,
            format_version=self.format_version,
        )
        values = serialize_stored(stored)
        return values | {key: {} for key in _EMPTY_IF_NONE_KEYS if values[key] is None}

    @classmethod
    def _deserialize(cls, values: dict[str, Any]) -> "Metadata":
        values = values | {key: None for key in _EMPTY_IF_NONE_KEYS if values.get(key) == {}}
        stored = msgspec.convert(values, _StoredMetadata)
        windows = stored.windows
        return cls(
            architecture=stored.architecture,
            config=stored.config,
            classes=stored.classes,
            colours=stored.colours,
            size=Size(*stored.size),
            mean=stored.mean,
            std=stored.std,
            windows=Windows(windows.stride, windows.short_side) if windows else None,
            scores=stored.scores,
            quantization=stored.quantization,
            terms=stored.terms,
            imported=stored.imported,
            input_range=parse_input_range(stored.input_range),
            stretch_range=stored.stretch_range,
            precision=stored.precision,
            output=stored.output,
            batch=stored.batch,
            probe=stored.probe,
            costs=stored.costs,
            check=stored.check,
            format_version=stored.format_version,
        )

    def to_properties(self) -> dict[str, str]:
        """Return a file's key-value metadata. The serialized file needs `insert_checksum`."""
        values = {"checksum": UNSET_CHECKSUM, **self.serialize(), "format_version": FORMAT_VERSION}
        return {METADATA_KEY: json.dumps(values)}

    @classmethod
    def from_properties(
        cls, properties: Mapping[str, str], content: bytes | mmap, source_name: object
    ) -> "Metadata":
        """Parse a file's key-value metadata, and verify its checksum.

        Args:
            properties: the key-value metadata.
            content: the whole file.
            source_name: names the file in errors.
        """
        if METADATA_KEY not in properties:
            raise EdgesegError(
                f"{source_name} has no edgeseg metadata.",
                "Use a file from `edgeseg train` or `edgeseg export`.",
            )
        try:
            # Unlike msgspec.json, the json module reads the NaN and Infinity that it writes.
            values = json.loads(properties[METADATA_KEY])
            header = msgspec.convert(values, _Header)
        except (ValueError, msgspec.ValidationError) as error:
            raise CorruptFileError(
                source_name, f"there is damage in its metadata ({error})"
            ) from error
        if header.format_version > FORMAT_VERSION:
            raise EdgesegError(
                f"{source_name} has format version {header.format_version}, and this release "
                f"reads up to version {FORMAT_VERSION}.",
                "Upgrade edgeseg.",
            )
        # Either key marks a file that has a checksum, so damage to the other cannot skip it.
        has_checksum = header.format_version != 1 or header.checksum is not None
        if has_checksum and not (header.checksum and matches_checksum(content, header.checksum)):
            raise CorruptFileError(source_name, "it does not match its checksum")
        values.pop("checksum", None)
        try:
            return cls._deserialize(values)
        except (msgspec.ValidationError, EdgesegError) as error:
            cause = str(error).rstrip(".")
            if has_checksum:  # The file is intact, so its writer used another schema.
                raise UnsupportedFileError(source_name, cause) from error
            raise CorruptFileError(
                source_name, f"there is damage in its metadata ({cause})"
            ) from error


def make_placeholder_name(index: int) -> str:
    """Return the name of the unnamed class at `index`, such as "class_3"."""
    return f"class_{index}"


def generate_distinct_colors(count: int) -> tuple[Color, ...]:
    """Return `count` RGB colours. Golden-ratio hue steps make consecutive ones distinct."""
    colors = (
        colorsys.hsv_to_rgb(index * 0.618034 % 1, (0.9, 0.6)[index % 2], (1, 0.8, 0.6)[index % 3])
        for index in range(count)
    )
    return tuple((round(255 * r), round(255 * g), round(255 * b)) for r, g, b in colors)
