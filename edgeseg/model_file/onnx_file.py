"""Reading and serializing model files. A model file is one ONNX graph with edgeseg's metadata."""

import hashlib
import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from google.protobuf.message import DecodeError

from edgeseg import starter
from edgeseg.arguments import require_nonempty
from edgeseg.errors import EdgesegError
from edgeseg.files import PathLike, require_file
from edgeseg.model_file import format_1, wire
from edgeseg.model_file.checksum import insert_checksum
from edgeseg.model_file.metadata import FORMAT_VERSION, CorruptFileError, Metadata

if TYPE_CHECKING:
    import onnx

EXPORT_DIRECTORY = Path("exports")
INPUT_NAME = "image"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFile:
    """A model file in memory. Its graph takes uint8 BGR, (batch, height, width, 3).

    Attributes:
        path: the .onnx file.
        content: the file's bytes.
        metadata: its parsed metadata.
        output_shape: (batch, classes, rows, columns) for float32 logits, or (batch, height, width)
            for a uint8 mask, according to `metadata.output`.
        engine: a TensorRT engine that the user named, which is run instead of the cached one.
    """

    path: Path
    content: bytes
    metadata: Metadata
    output_shape: tuple[int, ...]
    engine: Path | None = None

    @classmethod
    def open(cls, model: PathLike) -> "ModelFile":
        """Read a model file and verify its checksum.

        Args:
            model: an .onnx file; an .engine file that has its .onnx file in the same directory; or
                "sasformer_b0" for the starter.
        """
        require_nonempty(model=model)
        path = starter.MODEL_FILE if model == starter.ARCHITECTURE else Path(model)
        if path.suffix == ".safetensors":
            raise EdgesegError(
                f"{path} is a checkpoint.",
                f"Make a model file with `edgeseg export --model {path}`.",
            )
        if path.suffix == ".engine":
            return replace(cls.open(_find_engine_model(require_file(path, "engine"))), engine=path)
        content = require_file(path, "model file").read_bytes()
        try:
            model_fields = wire.parse_fields(content)
            properties = _parse_properties(model_fields)
            metadata = Metadata.from_properties(properties, content, path)
            graph = wire.parse_fields(_get_graph(model_fields))
            file = cls(path, content, metadata, wire.parse_shape(graph[wire.OUTPUTS]))
            if metadata.format_version == 1 and (
                part := format_1.find_damaged_part(file, model_fields, graph, properties)
            ):
                raise CorruptFileError(path, f"there is damage in its {part}")
        except (DecodeError, TypeError, ValueError) as error:
            raise EdgesegError(
                f"The model file {path} is corrupt or not ONNX.", "Copy or export it again."
            ) from error
        return file

    @classmethod
    def from_proto(cls, path: Path, proto: "onnx.ModelProto", metadata: Metadata) -> "ModelFile":
        """Serialize a graph with its metadata and checksum. Nothing is written to disk.

        Args:
            path: where the caller will write `content`.
            proto: the graph. Its metadata properties are replaced in place.
            metadata: the metadata to store.
        """
        from onnx.helper import set_model_props

        set_model_props(proto, metadata.to_properties())
        dimensions = proto.graph.output[0].type.tensor_type.shape.dim
        output_shape = tuple(dimension.dim_value for dimension in dimensions)
        content = insert_checksum(proto.SerializeToString())
        return cls(path, content, replace(metadata, format_version=FORMAT_VERSION), output_shape)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.metadata.batch, self.metadata.size.height, self.metadata.size.width, 3

    @property
    def output_dtype(self) -> type[np.generic]:
        return np.float32 if self.metadata.output == "logits" else np.uint8

    @cached_property
    def digest(self) -> str:
        """A hash of the graph and its weights. It does not cover the metadata."""
        return hashlib.sha256(_get_graph(wire.parse_fields(self.content))).hexdigest()[:32]

    def parse_proto(self) -> "onnx.ModelProto":
        """Return a new ModelProto, which the caller may modify."""
        import onnx

        try:
            return onnx.load_model_from_string(self.content)
        except DecodeError as error:  # Format 1 has no checksum of its graph.
            raise CorruptFileError(self.path, "its graph cannot be parsed") from error


def is_model_file(model: PathLike) -> bool:
    """Return whether `model` has the suffix of a model file or an engine. It is not opened."""
    return Path(model).suffix in (".onnx", ".engine")


def read_model_metadata(path: Path) -> Metadata | None:
    """Return the metadata of an edgeseg model file, or None if `path` is not a readable one."""
    try:
        content = path.read_bytes()
        return Metadata.from_properties(
            _parse_properties(wire.parse_fields(content)), content, path
        )
    except (EdgesegError, OSError, DecodeError, TypeError, ValueError):
        return None


def find_default_model() -> Path:
    """Return the newest model file in ./exports without random weights, or else the starter."""
    exported_paths = (
        path for path in EXPORT_DIRECTORY.glob("*.onnx") if not path.name.startswith(".")
    )
    for path in sorted(exported_paths, key=lambda path: path.stat().st_mtime_ns, reverse=True):
        # A corrupt file is returned, so that the caller fails and does not run another model.
        if not ((metadata := read_model_metadata(path)) and metadata.has_random_weights):
            return path
        log.info("Skipped %s, which has random weights.", path)
    return starter.MODEL_FILE


def _find_engine_model(engine: Path) -> Path:
    if (model := engine.with_suffix(".onnx")).exists():
        return model
    if model.name == starter.MODEL_FILE.name:
        return starter.MODEL_FILE
    raise EdgesegError(
        f"{engine} is an engine, which stores no class names.",
        f"Put its model file beside it, as {model.name}.",
    )


def _get_graph(model_fields: wire.Fields) -> bytes:
    return b"".join(model_fields[wire.GRAPH])


def _parse_properties(model_fields: wire.Fields) -> dict[str, str]:
    entries = map(wire.parse_fields, model_fields[wire.PROPERTIES])
    return {
        wire.parse_text(entry, wire.KEY): wire.parse_text(entry, wire.VALUE) for entry in entries
    }
