"""The pipelines that a user could assemble without edgeseg, each configured for speed."""

import importlib
import os
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.inference.baseline_export import load_unnormalized_network, normalize_frame
from benchmarks.inference.interleaved_timing import Pipeline
from edgeseg import Size
from edgeseg.imaging.preprocess import Image, get_size
from edgeseg.model_file.metadata import Metadata
from edgeseg.runtime.backends.onnx_runtime import create_session_options, import_onnxruntime
from edgeseg.runtime.backends.openvino import import_openvino

os.environ.setdefault("NNCF_CI", "1")  # NNCF then sends no telemetry.


def _compute_mask(logits: NDArray[np.float32], frame: Image) -> NDArray[Any]:
    """Upsample one class at a time, which fits the cache and beats PyTorch's and NumPy's argmax."""
    first_plane, *other_planes = logits
    max_logits = cv2.resize(first_plane, get_size(frame))
    mask = np.zeros(max_logits.shape, np.uint8)
    for class_index, plane in enumerate(other_planes, 1):
        plane = cv2.resize(plane, get_size(frame))
        np.copyto(mask, np.uint8(class_index), where=plane > max_logits)
        np.maximum(max_logits, plane, out=max_logits)
    return mask


def create_pytorch_pipeline(model: str, is_compiled: bool) -> Pipeline:
    """Run `model` channels-last, in BF16 if the CPU has it. `is_compiled` adds `torch.compile`."""
    network = load_unnormalized_network(model).requires_grad_(False)
    has_bf16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    forward: Any = torch.compile(network, options={"freezing": True}) if is_compiled else network

    @torch.no_grad()
    def segment(frame: Image) -> NDArray[Any]:
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bf16):
            logits = forward(torch.from_numpy(normalize_frame(frame, network.metadata)))
        return _compute_mask(logits[0].float().contiguous().numpy(), frame)

    return segment


def create_onnxruntime_pipeline(baseline_path: Path, metadata: Metadata) -> Pipeline:
    """Run the export at `baseline_path` on ONNX Runtime's CPU provider."""
    library = import_onnxruntime()
    session = library.InferenceSession(
        baseline_path, create_session_options(library), ["CPUExecutionProvider"]
    )
    return lambda frame: _compute_mask(
        session.run(None, {"images": normalize_frame(frame, metadata)})[0][0], frame
    )


def quantize_with_nncf(baseline_path: Path, batches: list[NDArray[np.float32]]) -> Any:
    """Return the export at `baseline_path` as an INT8 OpenVINO model, calibrated on `batches`."""
    nncf: Any = importlib.import_module("nncf")
    model = import_openvino().Core().read_model(baseline_path)
    model_type = nncf.ModelType.TRANSFORMER
    return nncf.quantize(
        model, nncf.Dataset(batches), model_type=model_type, subset_size=len(batches)
    )


def create_openvino_pipeline(model: Any, metadata: Metadata, argmax_size: Size) -> Pipeline:
    """Run on OpenVINO, with normalization, upsampling and argmax in the graph.

    It computes in the CPU's fastest float type. OpenCV resizes the frame, which is faster than
    resizing in the graph.

    Args:
        model: The path of a baseline export, or an OpenVINO model.
        metadata: The model's input size and normalization.
        argmax_size: The size of the argmax. The mask is then enlarged by nearest neighbor.
    """
    library = import_openvino()
    core, ops = library.Core(), library.opset13
    graph = core.read_model(model) if isinstance(model, Path) else model.clone()

    def upsample_and_argmax(logits: Any) -> Any:
        output_shape = np.array(argmax_size[::-1])
        upsampled = ops.interpolate(logits, output_shape, "linear_onnx", "sizes", axes=[2, 3])
        return ops.convert(ops.topk(upsampled, 1, 1, "max", "none").output(1), np.uint8).output(0)

    processor = library.preprocess.PrePostProcessor(graph)
    color_formats = library.preprocess.ColorFormat
    tensor = processor.input().tensor().set_element_type(library.Type.u8)
    tensor.set_layout(library.Layout("NHWC")).set_color_format(color_formats.RGB)
    processor.input().model().set_layout(library.Layout("NHWC"))
    float_input = processor.input().preprocess().convert_element_type(library.Type.f32)
    float_input.mean(list(metadata.mean)).scale(list(metadata.std))
    processor.output().postprocess().custom(upsample_and_argmax)
    compiled = core.compile_model(processor.build(), "CPU", {"PERFORMANCE_HINT": "LATENCY"})
    request = compiled.create_infer_request()

    def segment(frame: Image) -> NDArray[Any]:
        image = cv2.cvtColor(cv2.resize(frame, metadata.size), cv2.COLOR_BGR2RGB)
        mask = request.infer(image[None], share_inputs=True, share_outputs=True)[0][0, 0]
        return cv2.resize(mask, get_size(frame), interpolation=cv2.INTER_NEAREST_EXACT)

    return segment
