"""Time edgeseg and other CPU pipelines from a 1280x720 frame to its mask, with the same weights.

    python -m benchmarks.inference.frame_to_mask [--model MODEL] [--data DATA]

The pipelines run interleaved in one process, so that they all see the same machine load. NNCF is
included if it is installed.
"""

import importlib.util
import os
import re
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.inference.baseline_export import export_baseline, normalize_frame
from benchmarks.inference.baseline_pipelines import (
    create_onnxruntime_pipeline,
    create_openvino_pipeline,
    create_pytorch_pipeline,
    quantize_with_nncf,
)
from benchmarks.inference.interleaved_timing import (
    Pipeline,
    compare_pipelines,
    create_edgeseg_pipelines,
    parse_arguments,
    read_scenes,
)
from edgeseg import Size
from edgeseg.models.loading import load_network

FRAME_SIZE = Size(1280, 720)
LOW_RESOLUTION = "low-resolution argmax"  # at the model's input size, which gives a blockier mask


def main() -> None:
    arguments = parse_arguments(__doc__)
    model, data, network = arguments.model, arguments.data, load_network(arguments.model)
    metadata = network.metadata

    @cache
    def get_quantized_model() -> Any:
        scenes = read_scenes(data, FRAME_SIZE, "train")
        return quantize_with_nncf(
            baseline_path, [normalize_frame(scene.frame, metadata) for scene in scenes]
        )

    factories: dict[str, Callable[[], Pipeline]] = {
        "PyTorch eager": lambda: create_pytorch_pipeline(model, is_compiled=False),
        "PyTorch compiled": lambda: create_pytorch_pipeline(model, is_compiled=True),
        "ONNX Runtime": lambda: create_onnxruntime_pipeline(baseline_path, metadata),
        "OpenVINO": lambda: create_openvino_pipeline(baseline_path, metadata, FRAME_SIZE),
        f"OpenVINO, {LOW_RESOLUTION}": lambda: create_openvino_pipeline(
            baseline_path, metadata, metadata.size
        ),
    }
    if importlib.util.find_spec("nncf"):
        factories["OpenVINO, NNCF"] = lambda: create_openvino_pipeline(
            get_quantized_model(), metadata, FRAME_SIZE
        )
        factories[f"OpenVINO, NNCF, {LOW_RESOLUTION}"] = lambda: create_openvino_pipeline(
            get_quantized_model(), metadata, metadata.size
        )
    with tempfile.TemporaryDirectory() as temporary:
        (directory := arguments.keep or Path(temporary)).mkdir(exist_ok=True)
        baseline_path = export_baseline(model, directory)
        peers = {
            name: create_pipeline()
            for name, create_pipeline in factories.items()
            if not re.search(arguments.skip, name)
        }
        pipelines = peers | create_edgeseg_pipelines(model, directory, ["openvino"], data)
        description = f"{metadata.architecture} at {metadata.size}"
        print(f"{FRAME_SIZE} frames, {description}, {os.cpu_count()} cores")
        scenes = read_scenes(data, FRAME_SIZE)
        compare_pipelines(pipelines, list(peers), network, scenes, arguments.passes)


if __name__ == "__main__":
    main()
