"""The files that an export writes: their default name, and which existing files they replace."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from edgeseg import starter
from edgeseg.digest import compute_digest
from edgeseg.errors import EdgesegError
from edgeseg.export.report_page import is_report_page
from edgeseg.files import PathLike, require_output_file
from edgeseg.model_file.metadata import Metadata
from edgeseg.model_file.onnx_file import EXPORT_DIRECTORY, ModelFile, read_model_metadata
from edgeseg.models.checkpoint import compute_weights_digest
from edgeseg.models.network import Network
from edgeseg.output_file import OutputFile
from edgeseg.progress import ProgressCallback
from edgeseg.runtime.engine import refresh_engine

RUN_CHECKPOINT_STEMS = ("best", "last", "teacher")  # the same in every run directory
MAX_LABEL_LENGTH = 60

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportOutputs:
    model: OutputFile
    page: OutputFile | None
    overwrite: bool

    def write_model(
        self, file: ModelFile, has_tensorrt: bool, progress: ProgressCallback
    ) -> Path | None:
        """Write `file`, and its engine if `has_tensorrt`. Return the engine's path."""
        is_replacement, old_engine = file.path.exists(), file.path.with_suffix(".engine")
        self.model.write_bytes(file.content)
        if is_replacement:
            log.info("Replaced the earlier %s.", file.path)
        if has_tensorrt:
            return refresh_engine(file.path, progress, overwrite=self.overwrite)
        if old_engine.exists():
            log.warning(
                "%s is of an earlier model file. Run `edgeseg build --overwrite`.", old_engine
            )
        return None


def get_default_path(weight_source: PathLike, network: Network, precision: str) -> Path:
    """Return a path in ./exports that no other trained weights share."""
    metadata, source = network.metadata, Path(weight_source).absolute()
    if metadata.has_random_weights:
        name = f"{metadata.architecture}-random"
    elif str(weight_source) == starter.ARCHITECTURE:
        name = starter.ARCHITECTURE
    else:
        label = source.stem if source.is_file() else source.name
        if label in RUN_CHECKPOINT_STEMS:
            label = f"{source.parent.name}-{label}"
        label = re.sub(r"\W+", "-", label)[:MAX_LABEL_LENGTH].strip("-") or metadata.architecture
        name = f"{label}-{compute_digest([compute_weights_digest(network), metadata.classes])[:8]}"
    return EXPORT_DIRECTORY / f"{name}-{precision}.onnx"


@contextmanager
def open_outputs(
    model_path: Path,
    page_path: Path | None,
    inputs: Sequence[Path],
    overwrite: bool,
    required_model: Metadata | None,
) -> Iterator[ExportOutputs]:
    """Validate and lock the outputs before the export's work begins.

    Args:
        model_path: the model file, which may replace an edgeseg model file.
        page_path: the INT8 report, which may replace an edgeseg report.
        inputs: files that are never replaced.
        overwrite: whether any other existing file may be replaced.
        required_model: if given, `model_path` replaces no export of other trained weights.
    """
    for suffix, path in ((".onnx", model_path), (".html", page_path)):
        if path:
            require_output_file(path, *inputs)
            if path.suffix != suffix:
                raise EdgesegError(f"The name {path} must end in {suffix}.")
    is_replaceable = partial(_is_replaceable_model, required_model)
    with ExitStack() as stack:
        model = OutputFile(model_path, overwrite=overwrite, is_replaceable=is_replaceable)
        stack.enter_context(model)
        page = None
        if page_path:
            page = OutputFile(page_path, overwrite=overwrite, is_replaceable=is_report_page)
            stack.enter_context(page)
        yield ExportOutputs(model, page, overwrite)


def _is_replaceable_model(required_model: Metadata | None, path: Path) -> bool:
    if (existing := read_model_metadata(path)) is None:
        return False
    if required_model is None or existing.has_random_weights:
        return True
    # 0.1.0 gave the starter's name to every export of its architecture. Scores identify weights.
    return (existing.classes, existing.scores) == (required_model.classes, required_model.scores)
