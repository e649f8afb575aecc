"""Measure training throughput in crops per second, and the time spent waiting for data.

python -m benchmarks.training.training_speed DATA [ARCHITECTURE]
"""

import itertools
import sys
from collections.abc import Iterator
from unittest.mock import patch

from torch import Tensor

from edgeseg import Recipe, Size
from edgeseg.data.checks.scan import scan_samples, stack_pixel_counts
from edgeseg.data.dataset import open_dataset
from edgeseg.distributed import DistributedContext
from edgeseg.models.builder import ModelBuilder
from edgeseg.progress import ignore_progress
from edgeseg.runtime.stopwatch import Stopwatch
from edgeseg.training.crops import CropDataset
from edgeseg.training.loop import TrainingLoop

INPUT_SIZE, CROP_SIZE = Size(512, 384), Size(256, 256)
WARM_UP_STEP_COUNT, STEP_COUNT = 3, 25


def main(data: str, architecture: str = "sasformer_b0") -> None:
    dataset, builder, recipe = open_dataset(data), ModelBuilder(architecture), Recipe(steps=1000)
    network = builder.build_network(builder.build_metadata(dataset.classes, INPUT_SIZE), 0)
    samples, stopwatch = dataset.get_split("train"), Stopwatch()
    pixel_counts = stack_pixel_counts(scan_samples(samples, len(dataset.classes), ignore_progress))
    loop = TrainingLoop(
        network,
        CropDataset(samples, pixel_counts, INPUT_SIZE, CROP_SIZE, recipe),
        recipe,
        DistributedContext(),
        None,
    )
    batches = loop._load_batches()

    def generate_timed_batches() -> Iterator[list[Tensor]]:
        while True:
            with stopwatch("waiting"):
                batch = next(batches)
            yield batch

    with patch.object(loop, loop._load_batches.__name__, generate_timed_batches):
        steps = iter(loop)
        list(itertools.islice(steps, WARM_UP_STEP_COUNT))
        stopwatch.seconds.clear()
        with stopwatch("all"):
            list(itertools.islice(steps, STEP_COUNT))
    seconds = stopwatch.seconds
    print(
        f"{STEP_COUNT * recipe.batch / seconds['all']:.1f} crops a second in {loop.dtype}, "
        f"{seconds['waiting'] / seconds['all']:.0%} of the time waiting for them"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
