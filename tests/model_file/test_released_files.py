"""Files that releases wrote, with random weights. Never regenerate them: fix the reader."""

import numpy as np
import pytest

from edgeseg import Segmenter, export_model
from edgeseg.imaging.image_files import read_image
from edgeseg.model_file.metadata import FORMAT_VERSION
from edgeseg.models.loading import load_network
from edgeseg.models.predictor import predict_logits
from tests.support.paths import RELEASED

MIN_INT8_AGREEMENT = 0.93  # Random weights leave many pixels near a tie.


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def release_directory(request):
    return RELEASED / str(request.param)


def compute_agreement(model_file, release_directory):
    with Segmenter(model_file) as segmenter:
        mask = segmenter(read_image(release_directory / "image.png")).mask
    return np.mean(mask == np.load(release_directory / "outputs.npz")["mask"])


@pytest.mark.parametrize("family", ["sasformer", "segformer", "setr_pup", "setr_mla"])
def test_checkpoint_logits_match_release(release_directory, family):
    network = load_network(release_directory / f"{family}.safetensors").eval()
    logits = predict_logits(network, read_image(release_directory / "image.png"))
    expected = np.load(release_directory / "outputs.npz")[family]
    np.testing.assert_allclose(logits[:, ::4, ::4], expected, atol=1e-3)


@pytest.mark.slow
def test_model_file_mask_matches_release(release_directory):
    assert (
        compute_agreement(release_directory / "sasformer-int8.onnx", release_directory)
        > MIN_INT8_AGREEMENT
    )


@pytest.mark.slow
def test_stored_quantization_config_exports_without_images(release_directory):
    report = export_model(
        release_directory / "sasformer.safetensors", "again.onnx", precision="int8"
    )
    assert compute_agreement(report.path, release_directory) > MIN_INT8_AGREEMENT
