"""Logging a run's curves and example predictions for TensorBoard."""

import logging
import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import cv2
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]
from torch.utils.tensorboard import summary

from edgeseg.data.dataset import Sample
from edgeseg.evaluation.metrics import Scores
from edgeseg.imaging.image_files import write_image
from edgeseg.imaging.preprocess import Color, Image
from edgeseg.model_file.training_state import TrainingStep
from edgeseg.runtime.result import MaskPredictor
from edgeseg.sampling import sample_evenly
from edgeseg.training.run_directory import RunDirectory

PREDICTION_ROW_COUNT = 4
PANEL_WIDTH = 384

log = logging.getLogger(__name__)


class TensorBoardLogger:
    """Writes TensorBoard events. A write error logs one warning, and does not stop the run.

    Events are written in the caller's thread, because the thread of `SummaryWriter` would print a
    traceback on a write error.

    Args:
        run_directory: the directory of the run.
        completed_steps: the number of steps that a resumed run starts after, or 0.
    """

    def __init__(self, run_directory: RunDirectory, completed_steps: int) -> None:
        self._run_directory, self._writer, self._has_failed = run_directory, None, False
        # TensorBoard reads the files in the order of their names.
        name = f"events.out.tfevents.{time.time():017.6f}.{socket.gethostname()}.{os.getpid()}"
        with self._handle_write_error():
            run_directory.logs.mkdir(exist_ok=True)
            self._writer = RecordWriter((run_directory.logs / name).open("xb"))
        self._write_event(completed_steps + 1, file_version="brain.Event:2")
        # TensorBoard then drops what a killed run logged after its last saved step.
        self._write_event(completed_steps + 1, session_log=SessionLog(status=SessionLog.START))

    def log_step(self, step: TrainingStep) -> None:
        """Record the loss and the learning rate of `step`."""
        self._write_scalars(
            step, {"train/loss": step.loss, "train/learning_rate": step.learning_rate}
        )

    def log_validation(self, step: TrainingStep, scores: Scores, predictions_image: Image) -> None:
        """Record a validation, and write predictions.png.

        Args:
            step: the step that was validated.
            scores: the validation metrics.
            predictions_image: uint8 BGR, (height, width, 3), from `draw_predictions`.
        """
        ious = {f"val_iou/{name}": iou for name, iou in scores.per_class.items() if iou is not None}
        totals = {"val/miou": scores.miou, "val/pixel_accuracy": scores.pixel_accuracy}
        self._write_scalars(step, totals | ious)
        image_summary = summary.image(
            "val/predictions", predictions_image[..., ::-1], dataformats="HWC"
        )
        self._write_event(step.number, summary=image_summary)
        with self._handle_write_error():
            write_image(self._run_directory.predictions_image, predictions_image)

    def close(self) -> None:
        """Close the event file. Later events are discarded."""
        writer, self._writer = self._writer, None
        if writer:
            with suppress(OSError):  # Only a write that already failed is left to flush.
                writer.close()

    def _write_scalars(self, step: TrainingStep, values: dict[str, float]) -> None:
        for tag, value in values.items():
            self._write_event(step.number, summary=summary.scalar(tag, value))

    def _write_event(self, step_number: int, **fields: Any) -> None:
        if self._writer:
            event = Event(wall_time=time.time(), step=step_number, **fields)
            with self._handle_write_error():
                self._writer.write(event.SerializeToString())
                self._writer.flush()

    @contextmanager
    def _handle_write_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.close()
            if not self._has_failed:
                log.warning(
                    "Cannot write the logs in %s: %s. Training continues without curves.",
                    self._run_directory.path,
                    error.strerror,
                )
            self._has_failed = True


def draw_predictions(
    predictor: MaskPredictor, samples: Sequence[Sample], colors: Sequence[Color]
) -> Image:
    """Return a uint8 BGR image whose rows show a sample, its labels and the prediction.

    Args:
        predictor: the model.
        samples: the samples, of which a few are selected at even intervals.
        colors: the RGB color of each class.
    """
    palette = np.array([*colors, (0, 0, 0)], np.uint8)[:, ::-1]  # IGNORE, -1, selects black.
    rows = []
    for sample in sample_evenly(samples, PREDICTION_ROW_COUNT):
        image, labels = sample.load()
        height = np.clip(round(PANEL_WIDTH * len(image) / image.shape[1]), 1, 2 * PANEL_WIDTH)
        panels = (image, palette[labels], palette[predictor.predict_mask(image)])
        size = (PANEL_WIDTH, int(height))
        rows.append(
            np.hstack([cv2.resize(panel, size, interpolation=cv2.INTER_AREA) for panel in panels])
        )
    return np.asarray(np.vstack(rows), np.uint8)
