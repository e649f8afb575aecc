"""Validating a run's current weights, and saving them as checkpoints."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from edgeseg.data.dataset import Dataset
from edgeseg.errors import NotFiniteError
from edgeseg.evaluation.metrics import Scores
from edgeseg.evaluation.scoring import score_predictor, serialize_scores
from edgeseg.imaging.windows import FrameFit
from edgeseg.model_file.training_state import HistoryRecord
from edgeseg.models.checkpoint import load_checkpoint, save_checkpoint
from edgeseg.models.network import Network
from edgeseg.models.predictor import Predictor
from edgeseg.parameters import format_parameter
from edgeseg.progress import ProgressCallback
from edgeseg.training.loop import TrainingLoop
from edgeseg.training.qat import QuantizationAwareModel, record_int8_config
from edgeseg.training.run_directory import RunDirectory
from edgeseg.training.tensorboard_logger import TensorBoardLogger, draw_predictions

log = logging.getLogger(__name__)


def record_scores(network: Network, scores: Scores, precision: str = "fp32") -> None:
    """Store validation scores in a network's metadata.

    Args:
        network: the network that was scored.
        scores: its metrics on the validation split.
        precision: the precision that it was scored in.
    """
    recorded = serialize_scores(scores, network.metadata.size, precision)
    if (miou_before_qat := network.metadata.miou_before_qat) is not None:
        recorded["before_qat"] = miou_before_qat
    network.metadata = replace(network.metadata, scores={"val": recorded})


def validate(
    loop: TrainingLoop,
    dataset: Dataset,
    run_directory: RunDirectory,
    logger: TensorBoardLogger | None,
    progress: ProgressCallback,
) -> float:
    """Score the current weights, save them, and return the validation mIoU.

    A quantization-aware run is scored in INT8. The last validation also records the INT8
    configuration in the checkpoints.

    Args:
        loop: the training loop, between two steps.
        dataset: supplies the validation split.
        run_directory: where the checkpoints are written.
        logger: the logger on rank 0, and None in other processes.
        progress: called after each image.
    """
    model, network, step = loop.model, loop.model.network.eval(), loop.step
    qat_model = model if isinstance(model, QuantizationAwareModel) else None
    metadata, samples = network.metadata, dataset.get_split("val")
    frame_fit = FrameFit.resolve(None, metadata)
    predictor = Predictor(
        qat_model.build_quantized_network(metadata.size) if qat_model else network, frame_fit
    )
    try:
        scores = score_predictor(predictor, samples, dataset.classes, loop.context, progress)
    except NotFiniteError as error:
        raise loop.make_divergence_error(
            step.number, "the logits overflowed in validation"
        ) from error
    record_scores(network, scores, "int8" if qat_model else "fp32")

    def save_results() -> None:
        assert logger is not None
        logger.log_validation(step, scores, draw_predictions(predictor, samples, metadata.colours))
        if step.progress_fraction == 1:
            _record_int8_configs(
                network,
                qat_model.record_int8_config if qat_model else record_int8_config,
                dataset,
                run_directory,
                progress,
            )
        record = HistoryRecord(
            step.number, step.seconds, step.progress_fraction, step.loss, scores.miou
        )
        run_directory.save_validation(network, record)

    loop.context.run_on_rank_zero(save_results)
    return scores.miou


def _record_int8_configs(
    network: Network,
    record_config: Callable[[Network, Dataset, ProgressCallback], None],
    dataset: Dataset,
    run_directory: RunDirectory,
    progress: ProgressCallback,
) -> None:
    """Record an INT8 configuration for the final weights, and for the best if they differ."""
    save_checkpoint(
        network, run_directory.last
    )  # Calibration takes minutes, so the weights are saved first.
    try:
        record_config(network, dataset, progress)
        if network.metadata.validation_miou <= run_directory.read_best_miou():
            best_network = load_checkpoint(run_directory.best).to(network.device)
            record_config(best_network, dataset, progress)
            save_checkpoint(best_network, run_directory.best)
    except torch.OutOfMemoryError:
        log.warning(
            "The GPU has too little memory to calibrate, so an INT8 export will need %s.",
            format_parameter("calib"),
        )
