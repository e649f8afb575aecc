"""Time edgeseg and other FP16 GPU pipelines from a host frame to its mask in host memory.

python -m benchmarks.inference.gpu_frame_to_mask [--model MODEL] [--data DATA]
"""

import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from benchmarks.inference.baseline_export import export_baseline, load_unnormalized_network
from benchmarks.inference.interleaved_timing import (
    Pipeline,
    compare_pipelines,
    create_edgeseg_pipelines,
    parse_arguments,
    read_scenes,
)
from edgeseg import Size
from edgeseg.errors import BackendUnavailableError
from edgeseg.imaging.preprocess import Image
from edgeseg.models.loading import load_network
from edgeseg.models.network import Network
from edgeseg.runtime.backends.registry import GPU_BACKENDS
from edgeseg.runtime.backends.tensorrt.library import get_logger, import_tensorrt, is_rtx

FRAME_SIZES = (Size(1280, 720), Size(1920, 1080))
PASS_COUNT = 10

# From normalized FP16 (1, height, width, 3) to logits (1, classes, rows, columns), on the GPU.
Infer = Callable[[Tensor], Tensor]


def compile_network(model: str, mode: str) -> Infer:
    return torch.compile(load_unnormalized_network(model).cuda().half(), mode=mode)


def build_plain_engine(model: str, directory: Path, use_cuda_graph: bool) -> Infer:
    """Build and run a plain FP16 export through TensorRT's own API."""
    trt = import_tensorrt()
    builder = trt.Builder(get_logger())
    graph = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(graph, get_logger())
    if not parser.parse(export_baseline(model, directory, torch.float16).read_bytes()):
        sys.exit(str(parser.get_error(0)))
    config = builder.create_builder_config()
    if is_rtx():
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    serialized_engine = builder.build_serialized_network(graph, config)
    engine = serialized_engine and trt.Runtime(get_logger()).deserialize_cuda_engine(
        serialized_engine
    )
    if not engine:
        raise BackendUnavailableError("TensorRT cannot build or load the plain export.")
    context, tensors = engine.create_execution_context(), []
    for name in engine:
        shape = tuple(engine.get_tensor_shape(name))
        tensors.append(torch.zeros(shape, dtype=torch.float16, device="cuda"))
        context.set_tensor_address(name, tensors[-1].data_ptr())
    image, logits = tensors

    def enqueue() -> None:
        context.execute_async_v3(torch.cuda.current_stream().cuda_stream)

    enqueue()
    with torch.cuda.graph(cuda_graph := torch.cuda.CUDAGraph()):
        enqueue()

    def infer(normalized: Tensor) -> Tensor:
        image.copy_(normalized)
        cuda_graph.replay() if use_cuda_graph else enqueue()
        return logits

    return infer


def create_peer_pipeline(network: Network, infer: Infer) -> Pipeline:
    """Put pre- and post-processing in PyTorch, on the GPU, around `infer`."""
    size, normalize = network.metadata.size, network.normalise

    @torch.no_grad()
    def segment(frame: Image) -> NDArray[Any]:
        planes = torch.from_numpy(frame).cuda().permute(2, 0, 1)[None].half()
        image: Tensor = functional.interpolate(planes, size[::-1], mode="bilinear")
        logits = infer(normalize(image.permute(0, 2, 3, 1)).half())
        logits = functional.interpolate(logits, frame.shape[:2], mode="bilinear")
        return logits[0].argmax(0).to(torch.uint8).cpu().numpy()

    return segment


def run_benchmark(
    model: str, directory: Path, data: str | None, skip_pattern: str, pass_count: int
) -> None:
    network = load_network(model).cuda()
    factories: dict[str, Callable[[], Infer]] = {
        "torch.compile": partial(compile_network, model, "default"),
        "torch.compile, CUDA graph": partial(compile_network, model, "reduce-overhead"),
        "plain TensorRT": partial(build_plain_engine, model, directory, False),
        "plain TensorRT, CUDA graph": partial(build_plain_engine, model, directory, True),
    }
    scenes, peers = [read_scenes(data, size) for size in FRAME_SIZES], {}
    for name, create_infer in factories.items():
        if re.search(skip_pattern, name):
            continue
        try:
            peers[name] = create_peer_pipeline(network, create_infer())
        except BackendUnavailableError as error:
            print(f"Skipped {name}: {error}", file=sys.stderr)
            continue
        for scene in scenes[0]:  # Compiling frees memory, so it is done before edgeseg has any.
            peers[name](scene.frame)
    pipelines = peers | create_edgeseg_pipelines(model, directory, GPU_BACKENDS, data)
    for size, frames in zip(FRAME_SIZES, scenes, strict=True):
        print(f"\n{size} frames, model at {network.metadata.size}, {torch.cuda.get_device_name()}")
        compare_pipelines(pipelines, list(peers), network, frames, pass_count, pause_seconds=0)


def main() -> None:
    arguments = parse_arguments(__doc__, PASS_COUNT)
    if not torch.cuda.is_available():
        sys.exit("This needs PyTorch on an NVIDIA GPU.")
    # TensorRT synchronizes more often on the default stream.
    with tempfile.TemporaryDirectory() as temporary, torch.cuda.stream(torch.cuda.Stream()):
        directory = arguments.keep or Path(temporary)
        run_benchmark(arguments.model, directory, arguments.data, arguments.skip, arguments.passes)


if __name__ == "__main__":
    main()
