"""Segmenting frames on the simulated GPU, with both CUDA libraries."""

import gc
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from edgeseg import EdgesegError, Segmenter, Size, run
from edgeseg.data.synthetic.scene import generate_frames
from edgeseg.imaging.image_files import list_images
from tests.simulated.driver import LEGACY_STREAM
from tests.simulated.fake_arrays import ArrayProducer, read_dlpack

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.parametrize("driver", ["cuda-bindings", "pycuda"], indirect=True),
]
# At twice the model's size, the kernel and OpenCV resize to identical bytes.
FRAMES = [frame.repeat(2, 0).repeat(2, 1) for frame in generate_frames(0, 10, Size(128, 64))]


@pytest.fixture(scope="module")
def expected(cpu):
    results = list(cpu.map(FRAMES))
    assert len({result.mask.tobytes() for result in results}) == len(FRAMES)
    return results


def assert_results_match(results, expected, read=np.asarray):
    for result, reference in zip(results, expected, strict=True):
        assert (read(result.mask) != reference.mask).mean() < 1e-3
        np.testing.assert_allclose(read(result.confidence), reference.confidence, atol=1e-4)


def test_results_from_multiple_threads_stay_valid_after_close(driver, tiny_model, expected):
    with Segmenter(tiny_model) as segment, ThreadPoolExecutor(3) as pool:
        assert (segment.backend, segment.device) == ("tensorrt", "Simulated Orin")
        early, late = list(pool.map(segment, FRAMES)), list(pool.map(segment, FRAMES))
        assert_results_match(early, expected)
        assert_results_match(late[-1:], expected[-1:])
    assert not driver.live_handles
    assert_results_match(late, expected)
    with pytest.raises(EdgesegError, match="is closed"):
        segment(FRAMES[0])


def test_steady_state_replays_graph_without_allocation(driver, tiny_model):
    with Segmenter(tiny_model) as segment:
        for result in segment.map(FRAMES):
            assert result.confidence.max() <= 1
        del result
        driver.call_counts.clear()
        for result in segment.map(FRAMES):
            assert result.confidence.max() <= 1
        call_counts = driver.call_counts.copy()
    assert call_counts["cuGraphLaunch"] == len(FRAMES)
    forbidden_calls = (
        "cuMemAlloc",
        "cuMemHostAlloc",
        "pageable copy",
        "execute_async_v3",
        "cuEventCreate",
    )
    assert [name for name in forbidden_calls if call_counts[name]] == []


def test_map_enqueues_next_frame_before_waiting(driver, tiny_model, expected):
    def generate_camera_frames():
        for frame in FRAMES:
            buffer[:] = frame
            yield buffer

    buffer, launch_counts, results = FRAMES[0].copy(), [], []
    with Segmenter(tiny_model) as segment:
        driver.call_counts.clear()
        for result in segment.map(generate_camera_frames()):
            launch_counts.append(driver.call_counts["cuGraphLaunch"])
            results.append(result)
        assert_results_match(results, expected)
    assert launch_counts == [*range(2, 11), 10]


def test_interleaved_and_abandoned_iterators_are_independent(driver, tiny_model, expected):
    with Segmenter(tiny_model) as segment:
        streams = [segment.map(FRAMES[start:]) for start in range(6)]
        assert_results_match([next(stream) for stream in streams], expected[:6])
        assert_results_match([next(stream) for stream in streams], expected[1:7])


def test_any_size_stride_and_pixel_format_matches_cpu(driver, tiny_model, cpu):
    frames = [cv2.resize(FRAMES[0], size) for size in [(1, 1), (333, 77), (31, 700), (64, 64)]]
    with Segmenter(tiny_model, colour="rgb") as segment:
        for frame in frames:
            mask = segment(frame[..., ::-1]).mask
            assert mask.shape == frame.shape[:2]
            assert (mask == cpu(frame).mask).mean() > 0.97


def test_invalid_frame_or_out_of_memory_fails_only_that_frame(driver, tiny_model, expected):
    with Segmenter(tiny_model) as segment:
        results = segment.map([FRAMES[0], FRAMES[1].astype(int)])
        assert_results_match([next(results)], expected[:1])
        with pytest.raises(EdgesegError, match="must be uint8"):
            next(results)
        driver.free_bytes = 10**6
        with pytest.raises(EdgesegError, match=r"cuMemHostAlloc failed"):
            segment(np.zeros((1000, 1000, 3), np.uint8))
        driver.tensorrt.corrupt_output = lambda logits: logits * np.inf
        with pytest.raises(EdgesegError, match="NaN or infinity"):
            segment(FRAMES[0])
        driver.tensorrt.corrupt_output = None
        assert_results_match(segment.batch(FRAMES), expected)


def test_garbage_collected_segmenter_releases_device(driver, tiny_model):
    segment = Segmenter(tiny_model)
    next(segment.map(FRAMES))
    assert driver.live_handles
    del segment
    gc.collect()
    assert not driver.live_handles


def test_batch_accepts_frames_of_different_sizes(driver, batched_model, batched_cpu):
    frames = [FRAMES[0], FRAMES[5][::2, ::2], FRAMES[9]]
    with Segmenter(batched_model) as segment:
        driver.call_counts.clear()
        results = segment.batch(frames)
        assert driver.call_counts["cuGraphLaunch"] == 2
        for frame, result in zip(frames, results, strict=True):
            assert (result.mask == batched_cpu(frame).mask).mean() > 0.99
        assert (results[0].mask != results[2].mask).mean() > 0.02


def test_reused_gpu_buffer_gives_one_mask_per_frame(driver, batched_model):
    def generate_camera_frames():
        for frame in FRAMES[:4]:
            producer.write(frame)
            yield producer.as_dlpack(producer.memory)

    producer = ArrayProducer(driver, FRAMES[0].shape)
    with Segmenter(batched_model) as segment:
        for result, reference in zip(
            segment.map(generate_camera_frames()), segment.batch(FRAMES[:4]), strict=True
        ):
            np.testing.assert_array_equal(read_dlpack(result.mask), reference.mask)
    producer.close()


@pytest.mark.parametrize("protocol", ["dlpack", "interface", "interface without a stream"])
def test_gpu_frames_give_gpu_masks(driver, tiny_model, expected, protocol):
    # A planar crop of a wider frame, as is common in PyTorch.
    producer = ArrayProducer(driver, (3, 128, 300))
    view = producer.memory.transpose(1, 2, 0)[:, :256]

    def generate_camera_frames():
        for frame in FRAMES:
            planes = np.pad(frame, ((0, 0), (0, 44), (0, 0))).transpose(2, 0, 1)
            producer.write(planes, LEGACY_STREAM if "without" in protocol else None)
            if protocol == "dlpack":
                yield producer.as_dlpack(view)
            else:
                yield producer.as_interface(
                    view, **{} if "without" in protocol else {"stream": producer.stream}
                )
            producer.zero_memory()  # The caller may overwrite a frame once it has been read.

    with Segmenter(tiny_model) as segment:
        results = list(segment.map(generate_camera_frames()))
        assert_results_match(results, expected, read_dlpack)
        interface = results[0].mask.__cuda_array_interface__
        assert (interface["shape"], interface["typestr"]) == ((128, 256), "|u1")
        retained_mask = read_dlpack(results[3].mask)
        del results
        driver.call_counts.clear()
        for result in segment.map(generate_camera_frames()):
            assert result.mask.shape == (128, 256)
        assert (driver.call_counts["cuMemAlloc"], driver.call_counts["cuMemcpyHtoDAsync"]) == (0, 0)
    assert (retained_mask != expected[3].mask).mean() < 1e-3
    producer.close()


def test_unreadable_gpu_frame_is_rejected(driver, tiny_model, cpu):
    producer = ArrayProducer(driver, (8, 8, 12))
    with Segmenter(tiny_model) as segment:
        for frame, message in [
            (producer.as_dlpack(producer.memory.view(np.float32)), "not float32"),
            (producer.as_interface(producer.memory), "must have shape"),
            (producer.as_interface(FRAMES[0]), "not in the memory of the first visible GPU"),
        ]:
            with pytest.raises(EdgesegError, match=message):
                segment(frame)
        driver.foreign_context_pointers.add(producer.pointer)
        with pytest.raises(EdgesegError, match="autoprimaryctx"):
            segment(producer.as_interface(producer.memory[..., :3]))
        with pytest.raises(EdgesegError, match="needs a GPU back end"):
            cpu(producer.as_interface(producer.memory[..., :3]))
    producer.close()


def test_run_and_windows_use_the_gpu_backend(driver, tiny_model, clip, tmp_path):
    with Segmenter(tiny_model) as segment:
        assert (
            run(segment, clip, masks="masks").frames == len(list_images(tmp_path / "masks")) == 12
        )
    with (
        Segmenter(tiny_model, windows=True) as gpu,
        Segmenter(tiny_model, "onnxruntime", windows=True) as cpu,
    ):
        assert (gpu(FRAMES[0]).mask == cpu(FRAMES[0]).mask).mean() > 0.999


@pytest.mark.parametrize("protocol", ["as_dlpack", "as_interface"])
def test_gpu_panorama_is_tiled_and_gives_gpu_mask(driver, tiny_model, cpu, protocol):
    panorama = np.hstack(FRAMES[:3])
    producer = ArrayProducer(driver, panorama.shape)
    producer.write(panorama[..., ::-1], LEGACY_STREAM if protocol == "as_interface" else None)
    with Segmenter(tiny_model) as gpu:
        actual = gpu(getattr(producer, protocol)(producer.memory), colour="rgb")
        assert_results_match([actual], [cpu(panorama)], read_dlpack)
        assert_results_match([gpu(panorama)], [cpu(panorama)])
    producer.close()
