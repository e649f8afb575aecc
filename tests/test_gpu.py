"""Tests that need a real GPU. `scripts/on_gpu.sh` runs them."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from edgeseg import Recipe, Segmenter, Size, evaluate, export_model, train
from edgeseg.data.synthetic.scene import generate_frames
from edgeseg.imaging.windows import FrameFit
from edgeseg.models.loading import load_network
from edgeseg.models.predictor import Predictor
from edgeseg.runtime import cuda
from edgeseg.runtime.backends.registry import GPU_BACKENDS
from tests.support.networks import randomize_parameters

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def pytest_generate_tests(metafunc):
    if "open_segmenter" in metafunc.fixturenames:
        requested = metafunc.config.getoption("gpu_backends")
        backends = GPU_BACKENDS if requested in (None, "all") else requested.split(",")
        libraries = metafunc.config.getoption("cuda_libraries").split(",")
        pairs = list(itertools.product(backends, libraries))
        metafunc.parametrize("open_segmenter", pairs, indirect=True, ids="-".join)


@pytest.fixture(scope="session", autouse=True)
def require_gpu(pytestconfig):
    if pytestconfig.getoption("gpu_backends") is None:
        pytest.skip("the GPU tests run only with --gpu-backends")
    assert torch.cuda.is_available(), "--gpu-backends was given, but PyTorch finds no GPU"


@pytest.fixture(scope="module")
def frames():
    return list(generate_frames(0, 12, Size(1283, 717)))


@pytest.fixture(scope="module")
def expected(frames):
    return list(map(Predictor(load_network("sasformer_b0")).predict_mask, frames))


@pytest.fixture
def open_segmenter(request, monkeypatch):
    backend, library = request.param
    monkeypatch.setenv(cuda.LIBRARY_VARIABLE, library)
    return partial(Segmenter, backend=backend)


def assert_masks_agree(masks, expected):
    for mask, reference in zip(masks, expected, strict=True):
        assert np.mean(mask == reference) > 0.99


def test_masks_match_pytorch_from_multiple_threads(
    open_segmenter, starter_export, frames, expected
):
    with open_segmenter(starter_export.path) as segment, ThreadPoolExecutor(3) as pool:
        results = [*pool.map(segment, frames), *segment.map(frames)]
        assert np.abs(results[-1].confidence - results[len(frames) - 1].confidence).max() < 0.01
    assert_masks_agree([result.mask for result in results], expected * 2)


def test_batched_mask_output_matches_pytorch(open_segmenter, frames, expected):
    path = export_model("sasformer_b0", precision="fp16", batch=3, output="mask").path
    with open_segmenter(path) as segment:
        assert_masks_agree([result.mask for result in segment.batch(frames[:5])], expected[:5])


def test_pytorch_tensors_keep_their_stream_order(open_segmenter, frames, expected):
    planes = [torch.from_numpy(frame).cuda().flip(-1).permute(2, 0, 1) for frame in frames]
    buffer, masks = torch.empty(planes[0].shape, dtype=torch.uint8, device="cuda"), []
    torch.cuda.synchronize()
    with open_segmenter(colour="rgb") as segment, torch.cuda.stream(torch.cuda.Stream()):
        for frame in planes:
            torch.cuda._sleep(20_000_000)  # The frame is not yet written when the call is made.
            buffer.copy_(frame)
            masks.append(torch.from_dlpack(segment(buffer.permute(1, 2, 0)).mask))
    assert_masks_agree([mask.cpu().numpy() for mask in masks], expected)


def test_cupy_input_gives_cupy_compatible_output(open_segmenter, frames, expected):
    import cupy

    with open_segmenter() as segment, cupy.cuda.Stream(non_blocking=True):
        results = list(segment.map(map(cupy.asarray, frames)))
        assert_masks_agree([cupy.asarray(result.mask).get() for result in results], expected)
        assert 0.5 < cupy.from_dlpack(results[0].confidence).mean() <= 1


def test_panorama_on_the_gpu_matches_pytorch(open_segmenter, frames):
    network, panorama = load_network("sasformer_b0"), np.hstack(frames[:3])
    expected = Predictor(network, FrameFit.resolve(None, network.metadata)).predict_mask(panorama)
    with open_segmenter() as segment:
        on_gpu = torch.from_dlpack(segment(torch.from_numpy(panorama).cuda()).mask)
        assert_masks_agree([segment(panorama).mask, on_gpu.cpu().numpy()], [expected] * 2)


def test_close_releases_gpu_memory(open_segmenter, frames):
    free_bytes = []
    for _ in range(4):
        with open_segmenter() as segment:
            segment.batch(frames)
        free_bytes.append(torch.cuda.mem_get_info()[0])
    # Libraries keep their first-use allocations, and cuBLAS keeps a workspace for each stream.
    assert free_bytes[1] - free_bytes[-1] < 80 * 2**20


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_training_converges_on_gpu(synthetic_dataset, precision):
    report = train("sasformer_b0", synthetic_dataset, "run", Recipe(steps=100, precision=precision))
    assert evaluate(report.checkpoint, synthetic_dataset).per_class["Road"] > 60


def test_distillation_converges_on_gpu(synthetic_dataset, clip):
    import transformers

    config = transformers.Dinov2Config(hidden_size=96, num_hidden_layers=2)
    randomize_parameters(transformers.Dinov2Model(config)).save_pretrained("vit")
    report = train(
        "sasformer_b0", synthetic_dataset, "run", Recipe(steps=100), teacher="vit", unlabelled=clip
    )
    for checkpoint in (report.checkpoint, "run/teacher.safetensors"):
        assert evaluate(checkpoint, synthetic_dataset).per_class["Road"] > 50
