"""Compare a model file's time on OpenVINO with its compute-bound minimum.

    python -m benchmarks.int8.roofline FILE [FILE ...]

The minimum is the file's multiply-accumulates at the rate of one large convolution, in INT8 and in
the CPU's fastest float type. The convolutions and the network run interleaved.
"""

import math
import statistics
import sys
import time
from collections import Counter
from typing import Any

import numpy as np

from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.model_file.precision_conversion import convert_to_fp32
from edgeseg.runtime.backends.openvino import import_openvino
from edgeseg.runtime.backends.openvino_graph import compile_model, find_quantizer

CHANNEL_COUNT, FEATURE_MAP_SIDE, ROUND_COUNT = 1024, 64, 15
# Of a MatMul's first input, and of a convolution's weight.
FIRST_REDUCED_AXIS = {"MatMul": -1, "Convolution": 1, "GroupConvolution": 2}


def count_macs(graph: Any) -> Counter[str]:
    """Return the multiply-accumulates of an OpenVINO model, under "int8" and "float"."""
    macs = Counter[str]()
    for node in graph.get_ops():
        if axis := FIRST_REDUCED_AXIS.get(node.get_type_name()):
            reduction_shape = list(node.input_value(0 if axis < 0 else 1).shape)[axis:]
            precision = "int8" if find_quantizer(node.input_value(0)) else "float"
            macs[precision] += math.prod(node.output(0).shape) * math.prod(reduction_shape)
    return macs


def build_large_convolution(openvino: Any, precision: str) -> Any:
    ops, amax = openvino.opset13, np.float32(1)
    source = feature_map = ops.parameter(
        [1, FEATURE_MAP_SIDE, FEATURE_MAP_SIDE, CHANNEL_COUNT], np.float32
    )
    integers = np.random.default_rng(0).integers(
        -63, 64, (CHANNEL_COUNT, CHANNEL_COUNT, 3, 3), np.int8
    )
    weight = ops.constant(integers / np.float32(999))
    if precision == "int8":
        feature_map = ops.fake_quantize(source, 0 * amax, amax, 0 * amax, amax, 256)
        weight = ops.multiply(ops.convert(ops.constant(integers), np.float32), amax / 999)
    feature_map = ops.convolution(
        ops.transpose(feature_map, [0, 3, 1, 2]), weight, [1, 1], [1, 1], [1, 1], [1, 1]
    )
    return openvino.Model([ops.transpose(feature_map, [0, 2, 3, 1])], [source])


def main(*paths: str) -> None:
    core = (openvino := import_openvino()).Core()
    convolutions = {
        precision: core.compile_model(build_large_convolution(openvino, precision), "CPU")
        for precision in ("int8", "float")
    }
    for file in map(ModelFile.open, paths):
        models = convolutions | {"network": compile_model(openvino, core, file, {})}
        requests = {name: model.create_infer_request() for name, model in models.items()}
        times = {name: list[float]() for name in models}
        for _ in range(ROUND_COUNT):
            for name, request in requests.items():
                start = time.perf_counter()
                request.infer(share_outputs=True)
                times[name].append(time.perf_counter() - start)
        seconds = {name: statistics.median(durations) for name, durations in times.items()}
        rates = {
            precision: 9 * (CHANNEL_COUNT * FEATURE_MAP_SIDE) ** 2 / seconds[precision]
            for precision in convolutions
        }
        min_seconds = sum(
            mac_count / rates[precision]
            for precision, mac_count in count_macs(core.read_model(convert_to_fp32(file))).items()
        )
        print(
            f"{file.metadata.architecture}: {seconds['network'] / min_seconds:.1f} times its "
            f"lower bound of {1000 * min_seconds:.1f} ms, at {rates['int8'] / 1e9:.0f} GMAC/s in "
            f"INT8 and {rates['float'] / 1e9:.0f} in floating point"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
