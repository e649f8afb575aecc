"""The probe that a model file carries."""

import onnx
import torch

from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.errors import EdgesegError
from edgeseg.imaging.preprocess import Image, preprocess_frame
from edgeseg.imaging.size import Size
from edgeseg.model_file.metadata import Probe
from edgeseg.models.network import Network
from edgeseg.models.predictor import predict_logits
from edgeseg.runtime.backends.pytorch.interpreter import Interpreter
from edgeseg.runtime.upsample import upsample_argmax
from edgeseg.runtime.verification import PROBE_IMAGE_SIDE, make_probe, resize_nearest

SEED = 999


def stored_probe() -> Image:
    """A synthetic street, so that no user's image is ever in a model file."""
    return preprocess_frame(
        SyntheticScene(SEED).load()[0], Size(PROBE_IMAGE_SIDE, PROBE_IMAGE_SIDE)
    )


@torch.no_grad()
def record_probe(network: Network, graph: onnx.GraphProto, precision: str) -> Probe:
    stored, size = stored_probe(), network.metadata.size
    image = resize_nearest(stored, size)
    rounded, expected = Interpreter(graph).run_image(image), predict_logits(network, image)
    if not rounded.isfinite().all():
        raise EdgesegError(f"This model overflows in {precision}. Export it as FP32.")
    reference = upsample_argmax(expected, size) if rounded.ndim == 2 else expected
    return make_probe(stored, reference, rounded.numpy(), precision)
