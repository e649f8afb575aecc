"""Building, verifying and caching engines, and the other GPU back ends."""

import pickle
import re
import shutil
import threading
from pathlib import Path

import filelock
import numpy as np
import pytest

from edgeseg import EdgesegError, Segmenter, Size, build_engine, evaluate, export_model
from edgeseg.cache import write_entry
from edgeseg.data.synthetic.scene import generate_frames
from edgeseg.runtime.backends.tensorrt.library import import_tensorrt
from edgeseg.runtime.cuda import kernels
from tests.simulated.fake_frameworks import install_onnxruntime_gpu, install_torch_cuda

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning"),
]
FRAMES = list(generate_frames(0, 3, Size(128, 64)))


def list_cached_plans():
    return list(Path(".cache").rglob("plan"))


def test_cached_engine_is_rebuilt_only_if_corrupt_or_stale(driver, tiny_model):
    builds = driver.tensorrt.builds
    for _ in range(2):
        Segmenter(tiny_model).close()
    assert builds == [(2**30, b"")]
    (cached,) = list_cached_plans()
    content = bytearray(cached.read_bytes())
    content[len(content) // 2] ^= 1
    cached.write_bytes(content)
    Segmenter(tiny_model).close()
    assert builds[1:] == [(2**30, b"timed;")]
    write_entry(cached, pickle.dumps(("10.0.0", "", b"")))
    Segmenter(tiny_model).close()
    driver.tensorrt.__version__ = "11.0.0"
    Segmenter(tiny_model).close()
    assert (len(builds), builds[-1][1], len(list_cached_plans())) == (4, b"", 2)


def test_cache_lock_blocks_second_build_and_removes_partial_files(driver, tiny_model):
    Segmenter(tiny_model).close()
    (cached,) = list_cached_plans()
    partial_path = cached.rename(cached.with_name(".123.partial"))
    thread = threading.Thread(target=lambda: Segmenter(tiny_model).close())
    with filelock.FileLock(cached.with_name("lock")):
        thread.start()
        thread.join(0.5)
        assert thread.is_alive()
        shutil.copy(partial_path, cached)
    thread.join()
    assert len(driver.tensorrt.builds) == 1
    assert not partial_path.exists()


def test_unwritable_cache_only_logs_a_warning(driver, tiny_model, caplog):
    Path(".cache").write_text("a file in its place")
    Segmenter(tiny_model).close()
    assert "cannot be cached" in caplog.text


@pytest.mark.parametrize(
    ("corrupt_output", "message"),
    [
        (lambda logits: np.where(logits == logits.max(), np.inf, logits), "NaN or infinity"),
        (lambda logits: logits[..., ::-1], "RMSE .* exceeds tolerance"),
        (lambda logits: logits * 0.9, "RMSE .* exceeds tolerance"),
    ],
)
def test_engine_that_fails_verification_is_not_used_or_cached(
    driver, tiny_model, corrupt_output, message
):
    driver.tensorrt.corrupt_output = corrupt_output
    for open_engine in (Segmenter, lambda model: build_engine(model, "model.engine")):
        with pytest.raises(
            EdgesegError, match=f"engine for .* is wrong .*{message}.*another backend"
        ):
            open_engine(tiny_model)
    assert [path.name for path in Path().rglob("*") if path.is_file()] == ["lock"]


def test_wrong_kernel_output_fails_verification(driver, tiny_model, monkeypatch):
    build_arguments = kernels.build_resize_arguments

    def build_wrong_arguments(pointer, strides, frame, *others):
        return build_arguments(pointer, (strides[1], *strides[1:]), frame, *others)

    monkeypatch.setattr(kernels, "build_resize_arguments", build_wrong_arguments)
    with pytest.raises(EdgesegError, match="match the CPU's on only"):
        Segmenter(tiny_model)


def test_engine_runs_without_cuda_graph_if_capture_fails(driver, tiny_model, cpu):
    driver.tensorrt.can_capture = False
    with Segmenter(tiny_model) as segment:
        assert (segment(FRAMES[0]).mask == cpu(FRAMES[0]).mask).mean() > 0.999
    assert not driver.call_counts["cuGraphLaunch"]


def test_keyboard_interrupt_in_progress_callback_cancels_build(driver, tiny_model):
    def record_progress(task, completed, total):
        progress_values.append(completed)
        if len(progress_values) == 2:
            raise KeyboardInterrupt

    progress_values = []
    with pytest.raises(KeyboardInterrupt):
        build_engine(tiny_model, "model.engine", record_progress)
    assert (progress_values, list_cached_plans()) == ([0, 0.5], [])


def test_engine_file_is_evaluated_and_must_match_its_model(
    driver, tiny_model, batched_model, synthetic_dataset
):
    shutil.copy(tiny_model, "model.onnx")
    engine = build_engine("model.onnx")
    shutil.rmtree(".cache")
    scores = evaluate(engine, synthetic_dataset)
    assert (scores.backend, len(driver.tensorrt.builds)) == ("tensorrt", 1)
    assert scores.miou == pytest.approx(
        evaluate(tiny_model, synthetic_dataset, backend="onnxruntime").miou, abs=0.01
    )
    version, _, graph = pickle.loads(engine.read_bytes())
    engine.write_bytes(pickle.dumps((version, "Unnamed Network 0", graph)))  # As trtexec builds it.
    Segmenter(engine).close()
    for plan, message in [
        (pickle.dumps((version, "edgeseg 0123", graph)), "built from another model"),
        (pickle.dumps((version, "", batched_model.read_bytes())), "built from another model"),
        (b"not a plan", "does not load"),
    ]:
        engine.write_bytes(plan)
        with pytest.raises(EdgesegError, match=message):
            Segmenter(engine)
    Path("model.onnx").unlink()
    with pytest.raises(EdgesegError, match="Put its model file beside it"):
        Segmenter(engine)


def test_export_verifies_and_writes_engine(driver, tiny_checkpoint):
    report = export_model(tiny_checkpoint)
    assert report.agreement["tensorrt"] >= 99.9
    assert report.engine.exists()
    assert len(driver.tensorrt.builds) == 1


def test_build_compares_int8_and_fp16_latency(driver, cli):
    result = cli("build", "sasformer_b0")
    assert len(driver.tensorrt.builds) == 2
    assert re.search(r"On tensorrt, INT8 takes .* ms and FP16 .* ms: .*deploy", result.out)


def test_old_tensorrt_is_rejected_and_cpu_fallback_is_logged(driver, tiny_model, caplog):
    driver.tensorrt.__version__ = "8.6.2"
    import_tensorrt.cache_clear()
    with pytest.raises(EdgesegError, match=r"8\.6\.2 is too old"):
        Segmenter(tiny_model, "tensorrt")
    assert Segmenter(tiny_model).device == "CPU"
    assert "Running on the CPU, since the GPU cannot be used: TensorRT 8.6.2" in caplog.text


def test_tensorrt_initialization_error_suggests_cuda_12_package(driver, tiny_model):
    def builder(logger):
        raise TypeError("pybind11::init(): factory function returned nullptr")

    driver.tensorrt.Builder = builder
    with pytest.raises(EdgesegError, match=r"did not start.*tensorrt-cu12"):
        Segmenter(tiny_model, "tensorrt")


@pytest.mark.parametrize("backend", ["onnxruntime-cuda", "onnxruntime-tensorrt", "pytorch"])
@pytest.mark.parametrize("is_batched", [False, True])
def test_other_gpu_backends_match_cpu_mask(
    driver, monkeypatch, cpu, batched_cpu, backend, is_batched
):
    cpu_segmenter = batched_cpu if is_batched else cpu
    model, expected = cpu_segmenter.path, cpu_segmenter.batch(FRAMES)
    install = install_torch_cuda if backend == "pytorch" else install_onnxruntime_gpu
    install(monkeypatch, driver)
    with Segmenter(model, backend) as segment:
        for result, reference in zip(segment.map(FRAMES), expected, strict=True):
            assert (result.mask == reference.mask).mean() > 0.99
    assert driver.call_counts["cuLaunchKernel"]


def test_provider_that_falls_back_to_cpu_is_rejected(driver, tiny_model, monkeypatch):
    with pytest.raises(EdgesegError, match="onnxruntime-gpu"):
        Segmenter(tiny_model, "onnxruntime-cuda")
    install_onnxruntime_gpu(monkeypatch, driver, providers_start=False)
    with pytest.raises(EdgesegError, match="did not start"):
        Segmenter(tiny_model, "onnxruntime-cuda")
