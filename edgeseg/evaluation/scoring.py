"""Scoring a model's masks against labels."""

from collections.abc import Sequence

from edgeseg.data.dataset import Sample
from edgeseg.distributed import DistributedContext
from edgeseg.evaluation.metrics import IouAccumulator, Scores
from edgeseg.imaging.size import Size
from edgeseg.model_file.metadata import SplitScores
from edgeseg.progress import ProgressCallback, ignore_progress
from edgeseg.runtime.result import MaskPredictor


def score_predictor(
    predictor: MaskPredictor,
    samples: Sequence[Sample],
    class_names: Sequence[str],
    context: DistributedContext,
    progress: ProgressCallback = ignore_progress,
) -> Scores:
    """Return the metrics of a model's masks, at the resolution of the labels.

    Args:
        predictor: the model.
        samples: the labelled samples. Each counts once, whatever the number of processes.
        class_names: the name of each class index.
        context: the processes that divide the samples between them.
        progress: called after each of this process's samples.
    """

    def accumulate_shard() -> IouAccumulator:
        accumulator, shard = IouAccumulator(class_names), context.get_shard(samples)
        for sample in shard:
            image, labels = sample.load()
            accumulator.update(predictor.predict_mask(image), labels)
            progress("Evaluating", accumulator.image_count, len(shard))
        return accumulator

    total, *others = context.gather_results(accumulate_shard)
    for other in others:
        total.merge(other)
    return total.compute_metrics()


def serialize_scores(scores: Scores, input_size: Size, precision: str) -> SplitScores:
    """Return `scores`, measured at `input_size` in `precision`, as the metadata stores them."""
    return {
        "miou": scores.miou,
        "pixel_accuracy": scores.pixel_accuracy,
        "per_class": scores.per_class,
        "images": scores.images,
        "size": str(input_size),
        "precision": precision,
    }
