"""A soak test of one Segmenter on several threads, with faults injected into its cameras.

Usage: python -m tests.support.soak MODEL [FRAME_COUNT]

Two threads read network cameras that stall, disconnect and send invalid data. Two others call `map`
on sequences that end in an invalid frame. Masks are compared with single-frame calls.
"""

import gc
import json
import logging
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np

from edgeseg import EdgesegError, Segmenter, Size
from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.runtime.streaming.sources import live
from tests.support.cameras import Camera, read_serial

RESULT_TIMEOUT_SECONDS = 30
MAX_GROWTH_MB = 30
# Both ends of each camera's connection, which may have been closed at the first sample.
MAX_EXTRA_DESCRIPTORS = 6


def select_injected_fault(serial):
    if serial % 97 == 0:
        return "garbage"
    return {150: "disconnect", 400: "stall"}.get(serial % 500)


def get_resource_usage():
    gc.collect()
    page_count = int(Path("/proc/self/statm").read_text().split()[1])
    return page_count * 4096 / 2**20, len(list(Path("/proc/self/fd").iterdir()))


def check_camera_stream(segmenter, camera, count_frame):
    last_serial = result_count = 0
    with closing(segmenter.stream(camera.url)) as results:
        for result in results:
            serial = read_serial(result.image)
            assert serial > last_serial, "frames out of order"
            assert int(result.name) == result_count + result.dropped, "a frame is unaccounted for"
            assert result_count % 8 or (result.mask == segmenter(result.image).mask).all(), (
                "a wrong mask"
            )
            last_serial, result_count = serial, result_count + 1
            if not count_frame():
                return


def check_mapped_frames(segmenter, seed, count_frame):
    rng = np.random.default_rng(seed)
    frames = [SyntheticScene(index, Size(96 + 8 * index, 64)).load()[0] for index in range(8)]
    masks = [segmenter(frame).mask for frame in frames]
    while True:
        frame_indices, result_count = rng.integers(len(frames), size=rng.integers(1, 40)), 0
        try:
            for result in segmenter.map([*(frames[index] for index in frame_indices), None]):
                assert np.array_equal(result.mask, masks[frame_indices[result_count]]), (
                    "a wrong mask"
                )
                result_count += 1
                if not count_frame():
                    return
        except EdgesegError:
            assert result_count == len(frame_indices), "an invalid frame discarded earlier results"
        else:
            raise AssertionError("an invalid frame was accepted")


def run_soak_test(model, frame_count=20_000):
    frame_counts, errors, usage_samples = [0] * 4, [], []

    def run_worker(index, check, argument):
        def count_frame():
            frame_counts[index] += 1
            return frame_counts[index] < frame_count // len(frame_counts) and not errors

        try:
            check(segmenter, argument, count_frame)
        except Exception as error:
            errors.append(repr(error))

    with (
        patch.object(live, "READ_TIMEOUT_SECONDS", 1.0),
        Segmenter(model) as segmenter,
        Camera("http", 200, select_injected_fault) as http_camera,
        Camera("rtsp", 200, select_injected_fault) as rtsp_camera,
    ):
        jobs = [
            (check_camera_stream, http_camera),
            (check_camera_stream, rtsp_camera),
            (check_mapped_frames, 0),
            (check_mapped_frames, 1),
        ]
        threads = [
            threading.Thread(target=run_worker, args=[index, *job], daemon=True)
            for index, job in enumerate(jobs)
        ]
        descriptor_counts, start_time = get_resource_usage()[1], time.monotonic()
        for thread in threads:
            thread.start()
        completed_count, last_progress_time = 0, start_time
        while any(thread.is_alive() for thread in threads):
            time.sleep(0.5)
            usage_samples.append(get_resource_usage())
            if sum(frame_counts) > completed_count:
                completed_count, last_progress_time = sum(frame_counts), time.monotonic()
            elif time.monotonic() - last_progress_time > RESULT_TIMEOUT_SECONDS:
                raise TimeoutError(f"deadlock after {completed_count} frames")
        descriptor_counts = descriptor_counts, get_resource_usage()[1]
    warm_samples = usage_samples[len(usage_samples) // 4 :]
    megabytes = round(warm_samples[0][0]), round(max(size for size, _ in warm_samples))
    if megabytes[1] - megabytes[0] > MAX_GROWTH_MB:
        errors.append("memory grew")
    if descriptor_counts[1] - descriptor_counts[0] > MAX_EXTRA_DESCRIPTORS:
        errors.append("file descriptors leaked")
    return {
        "frames": sum(frame_counts),
        "seconds": round(time.monotonic() - start_time),
        "reconnections": http_camera.connection_count + rtsp_camera.connection_count - 2,
        "megabytes_warm_and_peak": megabytes,
        "descriptors_before_and_after": descriptor_counts,
        "errors": errors,
    }


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print(json.dumps(report := run_soak_test(sys.argv[1], *map(int, sys.argv[2:]))))
    sys.exit(bool(report["errors"]))
