"""Evaluating a checkpoint, a model file or an engine on a labelled dataset."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import NamedTuple

from edgeseg.arguments import require_nonempty
from edgeseg.data.class_matching import require_same_classes
from edgeseg.data.dataset import open_dataset
from edgeseg.distributed import init_distributed
from edgeseg.errors import EdgesegError
from edgeseg.evaluation.metrics import Scores
from edgeseg.evaluation.scoring import score_predictor
from edgeseg.files import PathLike
from edgeseg.imaging.input_range import InputRange, InputRangeLike, parse_input_range
from edgeseg.imaging.windows import FrameFit, Windows, resolve_windows
from edgeseg.model_file.metadata import Metadata
from edgeseg.model_file.onnx_file import is_model_file
from edgeseg.parameters import format_parameter
from edgeseg.progress import ProgressCallback, ignore_progress
from edgeseg.runtime.result import MaskPredictor
from edgeseg.runtime.segmenter import Segmenter


@dataclass(frozen=True)
class EvaluationReport(Scores):
    """The metrics of a model, and how it was run.

    Attributes:
        backend: the back end that ran the model, such as "openvino" or "pytorch".
        precision: the precision that it ran in.
        windows: the sliding windows that were requested or stored in the model, or None.
        terms: the licence terms of the weights.
        input_range: the range that scaled 16-bit and float images, or None.
    """

    backend: str
    precision: str
    windows: Windows | None
    terms: str
    input_range: InputRange | None


class _LoadedModel(NamedTuple):
    predictor: MaskPredictor
    metadata: Metadata
    backend: str
    precision: str


def evaluate(
    model: PathLike,
    data: PathLike,
    split: str = "val",
    backend: str = "auto",
    progress: ProgressCallback = ignore_progress,
    *,
    weights: PathLike | None = None,
    windows: Windows | bool | None = None,
    input_range: InputRangeLike | None = None,
) -> EvaluationReport:
    """Score a model on one split of a labelled dataset.

    A model file or an engine runs as it would be deployed. Any other model runs in PyTorch. Under
    `torchrun`, the processes divide the images between them.

    Args:
        model: a model file, an engine, trained weights, or an architecture name.
        data: the dataset's directory. Its classes must match the model's.
        split: "train", "val" or "test".
        backend: the back end for a model file or an engine, as for `Segmenter`.
        progress: called with a task's name, the completed count and the total count.
        weights: the trained weights, if `model` is an architecture name.
        windows: the sliding windows, as for `Segmenter`.
        input_range: the range of 16-bit and float images, as for `Segmenter`.
    """
    require_nonempty(model=model, weights=weights)
    dataset, parsed_range = open_dataset(data), parse_input_range(input_range)
    dataset.get_split(split)  # Checks the split before an engine is built.
    with (
        init_distributed() as context,
        _open_model(model, weights, backend, windows, progress) as loaded_model,
    ):
        metadata = loaded_model.metadata
        require_same_classes(metadata.classes, dataset)
        dataset = dataset.with_input_range(parsed_range or metadata.input_range)
        scores = score_predictor(
            loaded_model.predictor, dataset.get_split(split), metadata.classes, context, progress
        )
    return EvaluationReport(
        **asdict(scores),
        backend=loaded_model.backend,
        precision=loaded_model.precision,
        windows=resolve_windows(windows, metadata.windows),
        terms=metadata.terms,
        input_range=dataset.input_range,
    )


@contextmanager
def _open_model(
    model: PathLike,
    weights: PathLike | None,
    backend: str,
    windows: Windows | bool | None,
    progress: ProgressCallback,
) -> Iterator[_LoadedModel]:
    if is_model_file(model):
        if weights:
            raise EdgesegError(
                f"{format_parameter('weights', str(weights))} is valid only with an architecture "
                f"name; got {format_parameter('model', str(model))}.",
                f"Omit {format_parameter('weights')}.",
            )
        with Segmenter(model, backend, windows=windows, progress=progress) as segment:
            yield _LoadedModel(segment, segment.metadata, segment.backend, segment.precision)
        return
    if backend != "auto":
        raise EdgesegError(
            f"{format_parameter('backend', backend)} needs a model file, but {model} runs in "
            "PyTorch.",
            f"Export it first, or omit {format_parameter('backend')}.",
        )
    # Imported here, so that a robot with no PyTorch can score a model file.
    from edgeseg.models.loading import load_network
    from edgeseg.models.network import select_device
    from edgeseg.models.predictor import Predictor

    network = load_network(model, weights).to(select_device())
    predictor = Predictor(network, FrameFit.resolve(windows, network.metadata))
    yield _LoadedModel(predictor, network.metadata, "pytorch", "fp32")
