"""Refuses an INT8 export that loses more accuracy than its budget allows."""

from collections.abc import Sequence

from edgeseg.calibration.accuracy import AccuracyEvaluator, UnlabeledFrame
from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.errors import EdgesegError
from edgeseg.export.checks.agreement import MIN_AGREEMENT, TIE_MARGIN, ReferenceOutputs
from edgeseg.export.int8 import Int8Stage
from edgeseg.imaging.preprocess import Image
from edgeseg.model_file.metadata import CLASS_DROP_MULTIPLIER, AccuracyResult
from edgeseg.models.predictor import Predictor
from edgeseg.parameters import format_parameter
from edgeseg.progress import ProgressCallback
from edgeseg.runtime.verification import format_fp16_parameter

SYNTHETIC_SCENE_COUNT = 16


def require_budget(
    accuracy: AccuracyResult | None, max_drop: float, message_prefix: str, has_frames: bool = False
) -> None:
    """Raise EdgesegError if `accuracy` is outside the budget.

    Args:
        accuracy: the measured or recorded accuracy. None passes.
        max_drop: the budget, in mIoU points.
        message_prefix: the words before "loss is" in the error.
        has_frames: whether the user gave calibration frames, which changes the suggested fix.
    """
    if accuracy is None or accuracy.is_within_tolerance(max_drop):
        return
    loss = f"{accuracy.drop:.2f} mIoU, past the budget of {max_drop:g}"
    if accuracy.drop <= max_drop:
        loss = (
            f"{accuracy.class_drop:.2f} IoU on {accuracy.worst_class}, past the "
            f"{CLASS_DROP_MULTIPLIER * max_drop:g} that a class may lose"
        )
    frames = "more varied frames" if has_frames else "frames from your camera"
    raise EdgesegError(
        f"{message_prefix} {'' if accuracy.is_labelled else 'estimated '}loss is {loss}. Nothing "
        "was written.",
        f"Try {format_parameter('calib')} with {frames}, training with "
        f"{format_parameter('qat', True)}, a larger {format_parameter('max_drop')}, or "
        f"{format_fp16_parameter()}.",
    )


def check_budget_without_frames(
    int8: Int8Stage,
    check_frames: Sequence[Image],
    dropped_windows: bool,
    progress: ProgressCallback,
) -> AccuracyResult | None:
    """Check the budget on synthetic scenes, and return the accuracy that they give.

    Returns None, without that check, for random weights and where the recorded accuracy applies.

    Args:
        int8: the stage, with its final configuration.
        check_frames: synthetic scenes, as uint8 BGR at the export's input size.
        dropped_windows: whether the export stretches frames that training divided into windows.
        progress: called with the task, the completed amount and the total.
    """
    network, config, size = int8.network, int8.config, int8.network.metadata.size
    if network.metadata.has_random_weights:
        return None
    predictor = Predictor(int8.build_simulated_network())
    if config.accuracy and config.input_size == str(size) and not dropped_windows:
        # Quantization-aware training can make the INT8 masks better than the float ones.
        if config.calibration.is_quantization_aware:
            return None
        reference = ReferenceOutputs(network, check_frames)
        masks = map(predictor.predict_mask, check_frames)
        if reference.compute_agreement(masks, TIE_MARGIN["int8"]) >= MIN_AGREEMENT["int8"]:
            return None
    scenes = [
        UnlabeledFrame(str(seed), SyntheticScene(seed, size).load()[0])
        for seed in range(SYNTHETIC_SCENE_COUNT)
    ]
    evaluator = AccuracyEvaluator(network, scenes, progress)
    accuracy = evaluator.measure_accuracy(predictor, "Scoring INT8")
    require_budget(accuracy, int8.max_drop, f"On synthetic scenes at {size}, the")
    return accuracy
