"""Train the models that the inference benchmarks time.

    python -m benchmarks.training.train_benchmark_models CAMVID OUTPUT_DIRECTORY

The runs are only long enough to give realistic masks. The SegFormer starts from the starter's
encoder, and has 150 classes, of which CamVid uses the first 11.
"""

import sys
from pathlib import Path

from benchmarks.training.datasets import write_dataset
from edgeseg import Recipe, Size, train
from edgeseg.data.dataset import open_dataset
from edgeseg.models.builder import ModelBuilder
from edgeseg.models.checkpoint import save_checkpoint
from edgeseg.models.loading import load_network

CLASS_COUNT = 150


def write_padded_dataset(camvid: str, directory: Path) -> Path:
    dataset = open_dataset(camvid)
    pairs = {
        name: (sample.load() for sample in dataset.get_split(name)) for name in ("train", "val")
    }
    unused_names = (f"unused {index}" for index in range(len(dataset.classes), CLASS_COUNT))
    return write_dataset(directory, [*dataset.classes, *unused_names], pairs)


def main(camvid: str, output_directory: str) -> None:
    directory = Path(output_directory)
    data = write_padded_dataset(camvid, directory / "camvid150")
    builder = ModelBuilder("segformer_b0")
    network = builder.build_network(
        builder.build_metadata(open_dataset(data).classes, Size(512, 512)), 0
    )
    network.encoder = load_network("sasformer_b0").encoder
    save_checkpoint(network, initial_checkpoint := directory / "start.safetensors")
    recipe = Recipe(steps=400, batch=4, size=Size(512, 512), freeze_encoder=True, decoder_factor=60)
    train(initial_checkpoint, data, directory / "segformer_b0", recipe)
    recipe = Recipe(steps=200, batch=4, crop=224)
    train("setr_pup_s", camvid, directory / "setr_pup_s", recipe, encoder="facebook/dinov2-small")
    recipe = Recipe(steps=300, batch=4, crop=192, optimiser="adamw", learning_rate=3e-4)
    train("sasformer_b2", camvid, directory / "sasformer_b2", recipe)


if __name__ == "__main__":
    main(*sys.argv[1:])
