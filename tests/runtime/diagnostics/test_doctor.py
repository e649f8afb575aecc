"""`edgeseg doctor`, with simulated boards and broken libraries."""

import json
import os
from pathlib import Path

import pytest

from edgeseg.runtime import machine
from edgeseg.runtime.backends.registry import GPU_BACKENDS
from edgeseg.runtime.diagnostics import doctor
from edgeseg.runtime.diagnostics.isolation import SubprocessTimeoutError, call_in_subprocess

HANG = "import time; time.sleep(600)"


def parse_findings(result):
    return {finding["name"]: finding for finding in json.loads(result.out)["findings"]}


@pytest.fixture
def no_optional_libraries(monkeypatch):
    """Importing PyTorch and the other libraries of the train extra takes seconds."""
    monkeypatch.setattr(doctor, "EXTRA_BY_MODULE", {})


@pytest.fixture
def no_backends(monkeypatch, no_optional_libraries, replace_module):
    """Leave only checks whose child processes import no heavy library."""
    replace_module("tensorrt", "__version__ = '10.3.0'")
    monkeypatch.setattr(doctor, "REQUIRED_MODULES", ("platformdirs",))
    monkeypatch.setattr(doctor, "_check_backends", lambda *_: [])


@pytest.fixture
def replace_module(monkeypatch, tmp_path):
    """Shadow a library in doctor's child processes, which take this process's sys.path."""
    (site_directory := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(site_directory)
    return lambda name, code: (site_directory / f"{name}.py").write_text(code)


@pytest.fixture
def gpu_backends_in_process(monkeypatch):
    """Start no process for the GPU back ends, since each takes a second to import the runtime."""

    def call_function(function, *arguments, **options):
        if function is doctor._list_backends:
            return function()
        if function is doctor._run_backend and arguments[0] in GPU_BACKENDS:
            return function(*arguments, options["progress"])
        return call_in_subprocess(function, *arguments, **options)

    monkeypatch.setattr(doctor, "call_in_subprocess", call_function)


@pytest.mark.slow
def test_doctor_reports_state_of_each_backend(cli, no_optional_libraries, gpu_backends_in_process):
    result = cli("doctor", "--json")
    findings = parse_findings(result)
    assert result.json["problems"] == []
    assert {"JetPack", "Driver", "CUDA", "TensorRT", "tensorrt", "pytorch"} < findings.keys()
    assert findings["openvino"]["state"].startswith("verified on CPU")
    if findings["Driver"]["state"] == "none":
        assert "no NVIDIA GPU driver" in findings["tensorrt"]["state"]


@pytest.mark.parametrize(("revision", "is_old"), [("4.3", False), ("3.0", True)])
def test_jetson_findings_include_version_and_power_mode(
    cli, monkeypatch, no_backends, revision, is_old
):
    Path("release").write_text(f"# R36 (release), REVISION: {revision}, GCID: 1, BOARD: generic\n")
    Path("board").write_text("NVIDIA Jetson Orin Nano Developer Kit\0")
    Path("nvpmodel").write_text("#!/bin/sh\necho 'NV Power Mode: 15W'; echo 0\n")
    Path("nvpmodel").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(machine, "TEGRA_RELEASE", Path("release"))
    monkeypatch.setattr(machine, "BOARD", Path("board"))
    monkeypatch.setattr(machine, "get_max_cuda_version", lambda: (12, 6))
    findings = parse_findings(cli("doctor", "--json"))
    jetpack = findings["JetPack"]
    assert jetpack["state"] == f"6 (L4T 36.{revision}), NVIDIA Jetson Orin Nano Developer Kit"
    assert jetpack["is_problem"] == is_old
    assert findings["Power mode"]["state"] == "15W"
    assert "nvpmodel" in findings["Power mode"]["fix"]


@pytest.mark.parametrize(
    ("packages", "fix"),
    [
        ({"onnxruntime": "1", "onnxruntime-gpu": "1"}, "pip uninstall onnxruntime onnxruntime-gpu"),
        ({"opencv-python": "4", "opencv-python-headless": "4"}, "then install only one"),
        ({"cuda-bindings": "13.0.1"}, "cuda-bindings==12.*"),
    ],
)
def test_package_conflict_exits_with_fix(cli, monkeypatch, no_backends, packages, fix):
    monkeypatch.setattr(machine, "get_max_cuda_version", lambda: (12, 6))
    monkeypatch.setattr(
        machine,
        "get_package_versions",
        lambda *names: {n: packages[n] for n in names if n in packages},
    )
    result = cli("doctor")
    assert result.code == 1
    assert fix in result.out


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("raise ValueError('dtype size changed')", "ValueError in broken: dtype size changed"),
        ("raise SystemExit(0)", "SystemExit in broken"),
        ("import os; os.kill(os.getpid(), 11)", "Python crashed with Segmentation fault"),
        ("import os; print('no AVX', flush=True); os._exit(0)", "exit status 0: no AVX"),
    ],
)
def test_broken_library_is_named(cli, monkeypatch, no_backends, replace_module, code, expected):
    monkeypatch.setattr(doctor, "REQUIRED_MODULES", ("broken", "platformdirs"))
    replace_module("broken", code)
    result = cli("doctor", "--json")
    assert (result.code, json.loads(result.out)["problems"]) == (1, ["broken"])
    assert expected in parse_findings(result)["broken"]["state"]


@pytest.mark.slow
def test_broken_backends_and_optional_libraries_are_named(
    cli, monkeypatch, replace_module, gpu_backends_in_process
):
    monkeypatch.setattr(doctor, "REQUIRED_MODULES", ())
    monkeypatch.setattr(doctor, "_list_backends", lambda: (["openvino", "onnxruntime"], []))
    monkeypatch.setattr(doctor, "EXTRA_BY_MODULE", {"broken": "train", "absent": "train"})
    replace_module("broken", "1 / 0")
    replace_module("tensorrt", "import os; os.abort()")
    replace_module("openvino", "import os; os.abort()")
    replace_module("onnxruntime", "raise ImportError('libstdc++.so.6: version not found')")
    problems = json.loads(cli("doctor", "--json").out)["problems"]
    assert {"TensorRT", "broken", "openvino", "onnxruntime"} <= set(problems)
    assert "absent" not in problems


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr(doctor, "TIMEOUT_SECONDS", 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module_name", "code", "expected_name"),
    [
        ("hanging", HANG, "hanging"),
        ("tensorrt", HANG, "TensorRT"),
        ("hanging", "import atexit, time; atexit.register(time.sleep, 600)", "Libraries"),
    ],
    ids=["import", "tensorrt", "exit"],
)
def test_hanging_library_is_named_and_ends_checks(
    cli, monkeypatch, no_backends, replace_module, short_timeout, module_name, code, expected_name
):
    monkeypatch.setattr(doctor, "REQUIRED_MODULES", ("json", "hanging", "platformdirs"))
    replace_module(module_name, code)
    result = cli("doctor", "--json")
    report = json.loads(result.out)
    assert (result.code, report["problems"]) == (1, [expected_name])
    assert report["findings"][0]["name"] == "Python"
    assert report["findings"][-1]["state"] == "hangs (no response for 2 seconds)"


def test_hanging_cpu_backend_is_found_before_gpu_backends_run(
    cli, monkeypatch, no_optional_libraries
):
    timeouts = {}

    def time_out_backend(function, *arguments, progress=None, timeout_seconds=None):
        if function is doctor._run_backend:
            timeouts[arguments[0]] = timeout_seconds
            raise SubprocessTimeoutError("no response")
        return {doctor._list_backends: (["gpu", "cpu"], ["gpu"])}.get(function, {})

    monkeypatch.setattr(doctor, "call_in_subprocess", time_out_backend)
    assert json.loads(cli("doctor", "--json").out)["problems"] == ["cpu"]
    assert timeouts == {"cpu": doctor.TIMEOUT_SECONDS}


def test_working_directory_does_not_shadow_a_library(cli, no_backends):
    Path("platformdirs.py").write_text("1 / 0")
    assert cli("doctor", "--json").json["problems"] == []


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("ImportError('libnvdla_compiler.so: cannot open')", "apt install nvidia-l4t-dla-compiler"),
        ("OSError('libnvinfer.so.10: cannot open')", "Reinstall it"),
        ("ModuleNotFoundError('absent', name='tensorrt')", "--system-site-packages"),
    ],
)
def test_tensorrt_fix_matches_the_import_error(cli, no_backends, replace_module, error, expected):
    replace_module("tensorrt", f"raise {error}")
    replace_module("tensorrt_rtx", "raise ModuleNotFoundError('absent', name='tensorrt_rtx')")
    assert expected in parse_findings(cli("doctor", "--json"))["TensorRT"]["fix"]


@pytest.mark.parametrize(
    ("modes", "current_mode", "expected"),
    [
        ("15W 25W MAXN_SUPER 7W", "15W", "`sudo nvpmodel -m 2` selects MAXN_SUPER"),
        ("MAXN MODE_15W MODE_30W MODE_50W", "MODE_50W", "`sudo nvpmodel -m 0` selects MAXN"),
        ("15W 7W", "7W", "`sudo nvpmodel -m 0` selects 15W"),
        ("", "15W", "the id of MAXN"),
        ("15W 7W", "15W", ""),
        ("15W 25W MAXN_SUPER 7W", "MAXN_SUPER", ""),
    ],
)
def test_power_mode_suggestion_names_fastest_mode(monkeypatch, modes, current_mode, expected):
    lines = [f"< POWER_MODEL ID={index} NAME={name} >" for index, name in enumerate(modes.split())]
    Path("nvpmodel.conf").write_text("\n".join(["# < POWER_MODEL ID=9 NAME=99W >", *lines]))
    monkeypatch.setattr(machine, "NVPMODEL_CONFIG", Path("nvpmodel.conf"))
    suggestion = doctor._suggest_power_mode(machine.Jetson("Orin", (36, 4, 3), current_mode))
    assert expected in suggestion
    assert bool(suggestion) == bool(expected)
