"""`edgeseg bench`."""

import itertools
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from edgeseg import EdgesegError, Size, bench, starter
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.runtime.diagnostics import measurement
from edgeseg.runtime.diagnostics.isolation import call_in_subprocess
from edgeseg.runtime.diagnostics.measurement import load_frames
from edgeseg.runtime.stopwatch import Stopwatch


def test_bench_times_each_stage_of_each_usable_backend(cli, tiny_model, clip, monkeypatch):
    def isolate_one_backend(function, model, backend, *arguments):  # A process takes a second.
        if backend == "onnxruntime":
            return call_in_subprocess(function, model, backend, *arguments)
        return function(model, backend, *arguments)

    monkeypatch.setattr("edgeseg.runtime.diagnostics.bench.call_in_subprocess", isolate_one_backend)
    options = ["--model", tiny_model, "--seconds", 0.1, "--frame", "320x200", "--source", clip]
    report = cli("bench", *options, "--json").json
    assert {"openvino", "onnxruntime"} <= report["backends"].keys()
    assert len(report["backends"] | report["unusable"]) == 6
    timing = report["backends"]["onnxruntime"]
    assert list(timing["stage_ms"]) == ["preprocess", "network", "postprocess", "total"]
    assert all(stage["p50"] > 0 for stage in timing["stage_ms"].values())
    assert min(timing["fps"], timing["start_seconds"], timing["peak_mb"]) > 0


class FakeSegmenter:
    """Advances a fake clock: 2 ms to preprocess a batch, then the next of `network_ms`."""

    def __init__(self, monkeypatch, network_ms, batch_size=1):
        self.metadata = SimpleNamespace(batch=batch_size)
        self._network_ms, self._now_ms = iter(network_ms), 0
        monkeypatch.setattr(time, "perf_counter", lambda: self._now_ms / 1000)

    def map(self, frames, stopwatch=None):
        stopwatch = stopwatch or Stopwatch()
        for start in range(0, len(frames), self.metadata.batch):
            with stopwatch("preprocess"):
                self._now_ms += 2
            with stopwatch("network"):
                self._now_ms += next(self._network_ms)
            yield from frames[start : start + self.metadata.batch]


def test_latency_percentiles_match_fake_clock(monkeypatch):
    # 201 rounds, slowest first. With preprocessing, they take 20.703 seconds.
    segmenter = FakeSegmenter(monkeypatch, range(201, 0, -1))
    round_count, stage_ms = measurement._measure_latency(segmenter, itertools.count(), 20.702)
    assert round_count == 201
    assert stage_ms == {
        "preprocess": pytest.approx({"p50": 2, "p99": 2}),
        "network": pytest.approx({"p50": 101, "p99": 199}),
        "total": pytest.approx({"p50": 103, "p99": 201}),
    }


def test_latency_runs_minimum_rounds_after_deadline(monkeypatch):
    segmenter = FakeSegmenter(monkeypatch, itertools.repeat(1000))
    assert measurement._measure_latency(segmenter, itertools.count(), 0.1)[0] == 5


def test_throughput_counts_each_frame_of_batch(monkeypatch):
    segmenter = FakeSegmenter(monkeypatch, itertools.repeat(38), batch_size=2)
    assert measurement._measure_throughput(segmenter, itertools.count(), 3) == pytest.approx(50)


def test_bench_rejects_invalid_arguments(cli):
    assert "not a back end" in cli("bench", "--backend", "tpu").error
    assert "does not exist" in cli("bench", "--source", "gone.mp4").error
    assert "--frame must be positive; got 0x0" in cli("bench", "--frame", "0x0").error
    assert "--seconds must be above 0" in cli("bench", "--seconds", 0).error


@pytest.mark.parametrize("parameter", ["model", "backend", "source"])
def test_bench_function_rejects_empty_string(parameter):
    with pytest.raises(EdgesegError, match=f"^{parameter} is an empty string"):
        bench(**{parameter: ""})


def test_load_frames_applies_model_input_range():
    file = ModelFile.open(starter.MODEL_FILE)
    file = replace(file, metadata=replace(file.metadata, input_range=(0, 1020)))
    Image.fromarray(np.array([[0, 400, 1020]], np.uint16)).save("deep.png")
    (frame,) = load_frames(file, "deep.png", Size(3, 1))
    assert frame[0, :, 0].tolist() == [0, 100, 255]
