"""INT8 in a training run: learning with it, and recording its plan in the checkpoints."""

import logging
from dataclasses import replace

from msgspec import structs
from torch import Tensor, nn

from edgeseg.calibration.accuracy import DEFAULT_MAX_DROP, AccuracyEvaluator
from edgeseg.calibration.calibrate import calibrate_network, get_layer_parameters
from edgeseg.calibration.config import create_quantization_config, get_int8_parameters
from edgeseg.calibration.frames import select_training_frames
from edgeseg.calibration.layers import find_layers
from edgeseg.calibration.search import search
from edgeseg.calibration.simulation import build_fake_quantized_network
from edgeseg.data.dataset import Dataset
from edgeseg.distributed import DistributedContext
from edgeseg.evaluation.scoring import score_predictor, serialize_scores
from edgeseg.export.rewrites import rewrite_network
from edgeseg.imaging.size import Size
from edgeseg.imaging.windows import FrameFit
from edgeseg.model_file.metadata import AccuracyResult, Calibration, QuantizationConfig
from edgeseg.models.module_transforms import shallow_copy
from edgeseg.models.network import Network, select_device
from edgeseg.models.predictor import Predictor
from edgeseg.progress import ProgressCallback
from edgeseg.sampling import sample_evenly

HELD_OUT_IMAGES = 50

log = logging.getLogger(__name__)


def calibrate_on_dataset(
    network: Network, dataset: Dataset, progress: ProgressCallback
) -> Calibration:
    frames = select_training_frames(dataset, network.metadata, progress)
    return calibrate_network(rewrite_network(network), frames, progress=progress)


def prepare_qat(
    network: Network, dataset: Dataset, team: DistributedContext, progress: ProgressCallback
) -> Calibration:
    """Record the score in floating point, and find the ranges to learn with."""
    predictor = Predictor(network.to(select_device()), FrameFit.resolve(None, network.metadata))
    before = score_predictor(predictor, dataset.get_split("val"), dataset.classes, team, progress)
    log.info("In floating point, the model starts from %.2f mIoU.", before.miou)
    scores = serialize_scores(before, network.metadata.size, "fp32")
    scores["before_qat"] = before.miou
    network.metadata = replace(network.metadata, scores={"val": scores})
    return team.run_on_rank_zero(lambda: calibrate_on_dataset(network, dataset, progress))


class QuantizationAwareModel(nn.Module):
    """Runs a network as its INT8 export will run: rewritten, smoothed and rounded.

    BatchNorm keeps its statistics, and the ranges stay as they were calibrated.
    """

    def __init__(self, network: Network, calibration: Calibration, freeze_encoder: bool) -> None:
        super().__init__()
        self.network, self.calibration = (
            network,
            structs.replace(calibration, bias_corrections={}, is_quantization_aware=True),
        )
        network.encoder.requires_grad_(not freeze_encoder)

    def build_quantized_network(self, size: Size, keep_gradients: bool = False) -> Network:
        network = shallow_copy(self.network)
        network.metadata = replace(network.metadata, size=size)
        rewritten = rewrite_network(network, keep_gradients)
        return build_fake_quantized_network(
            rewritten, self.calibration.smoothing, get_layer_parameters(self.calibration)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        return [self.build_quantized_network(Size(images.shape[2], images.shape[1]), True)(images)]

    def record_int8_config(
        self, network: Network, dataset: Dataset, progress: ProgressCallback
    ) -> None:
        """Every layer that it learnt in INT8 stays so."""
        judge = _judge(network, dataset, progress)
        plan = create_quantization_config(network, self.calibration)
        plan = structs.replace(plan, accuracy=_measure(rewrite_network(network), plan, judge))
        network.metadata = replace(network.metadata, quantization=plan)


def record_int8_config(network: Network, dataset: Dataset, progress: ProgressCallback) -> None:
    """Calibrate and search now, so that `export --int8` needs no images."""
    start = create_quantization_config(
        network, calibrate_on_dataset(network.eval(), dataset, progress)
    )
    rewritten, judge = rewrite_network(network), _judge(network, dataset, progress)
    layers = find_layers(rewritten)
    plan = search(start, layers, lambda each: _measure(rewritten, each, judge), DEFAULT_MAX_DROP)
    network.metadata = replace(network.metadata, quantization=plan)


def _judge(network: Network, dataset: Dataset, progress: ProgressCallback) -> AccuracyEvaluator:
    return AccuracyEvaluator(
        network, sample_evenly(dataset.get_split("val"), HELD_OUT_IMAGES), progress
    )


def _measure(
    rewritten: Network, plan: QuantizationConfig, judge: AccuracyEvaluator
) -> AccuracyResult:
    rounded = build_fake_quantized_network(
        rewritten, plan.calibration.smoothing, get_int8_parameters(plan)
    )
    task = f"Scoring INT8 with {len(plan.fp16_layers)} layers in FP16"
    return judge(Predictor(rounded, judge.windows), task)
