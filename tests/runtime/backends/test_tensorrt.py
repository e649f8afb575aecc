"""Tests with NVIDIA's real builder and bindings. tests/simulated runs the engines."""

import ast
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from edgeseg import EdgesegError, build_engine
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.runtime.backends.tensorrt.builder import build_plan, get_engine_name
from edgeseg.runtime.backends.tensorrt.library import (
    get_logger,
    get_tensorrt_version,
    import_tensorrt,
    pop_error_messages,
)
from edgeseg.runtime.engine import ENGINE_NAME_PATTERN, refresh_engine
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

PROTOCOLS = {
    "Dims": "__iter__(self) -> typing.Iterator[int]",
    "IHostMemory": "__buffer__(self, flags: int) -> memoryview",
}
MYPY_SETTINGS = """
[mypy]
mypy_path = stubs
no_site_packages = True
follow_imports = silent
ignore_missing_imports = True
[mypy-tensorrt.*]
ignore_errors = True
"""


def test_builder_reports_progress_and_names_engine(tiny_model):
    progress_values = []
    engine = build_engine(
        tiny_model, "model.engine", lambda task, completed, total: progress_values.append(completed)
    )
    model = ModelFile.open(tiny_model)
    assert model.digest.encode() in engine.read_bytes()
    assert ENGINE_NAME_PATTERN.search(engine.read_bytes())[0].decode() == get_engine_name(model)
    assert len(progress_values) > 2
    assert 0 <= min(progress_values) < max(progress_values) <= 1


def test_refresh_engine_replaces_only_edgeseg_engines(tiny_model, monkeypatch):
    monkeypatch.setattr("edgeseg.runtime.engine._build_plan_for_this_machine", lambda *_: b"new")
    model_path, engine_path = shutil.copy(tiny_model, "model.onnx"), Path("model.engine")
    engine_path.write_bytes(b"built by trtexec")
    with pytest.raises(EdgesegError, match="overwrite"):
        build_engine(model_path)
    assert refresh_engine(model_path) is None
    assert engine_path.read_bytes() == b"built by trtexec"
    engine_path.write_bytes(b"plan of edgeseg " + 32 * b"0")
    assert refresh_engine(model_path) == engine_path
    assert engine_path.read_bytes() == b"new"


def test_sigint_cancels_build(tiny_model):
    def send_sigint(task, completed, total):
        if completed and not sent_signals:
            sent_signals.append(signal.raise_signal(signal.SIGINT))

    sent_signals = []
    with pytest.raises(KeyboardInterrupt):
        build_engine(tiny_model, "model.engine", send_sigint)
    assert not Path("model.engine").exists()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_parse_error_names_unknown_operator(tiny_model):
    model_file = ModelFile.open(tiny_model)
    proto = model_file.parse_proto()
    proto.graph.node[3].op_type = "Unheard"
    with pytest.raises(EdgesegError, match=r"cannot parse .*Unheard"):
        build_plan(replace(model_file, content=proto.SerializeToString()))


def test_tensorrt_warnings_are_logged_and_errors_are_collected(caplog):
    logger, severity = get_logger(), import_tensorrt().ILogger.Severity
    pop_error_messages()
    logger.log(severity.INFO, "Tactic timing")
    logger.log(severity.WARNING, "Weights are\nsubnormal.")
    logger.log(severity.WARNING, "Weights are subnormal.")
    logger.log(severity.ERROR, "Out of memory.")
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("WARNING", "TensorRT: Weights are subnormal.")
    ]
    assert pop_error_messages() == "Out of memory."


def test_version_text_names_the_library():
    assert re.fullmatch(r"TensorRT(-RTX)? \d[\d.]+", get_tensorrt_version())


def test_build_without_tensorrt_suggests_gpu_extra(cli, tiny_model, monkeypatch):
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    import_tensorrt.cache_clear()
    assert "[gpu] extra" in cli("build", tiny_model).error


def generate_stubs(version):
    """Write stubs of the bindings, which import once dummy libraries export their symbols."""
    install = f"-m pip install --quiet --no-deps --target wheel tensorrt-cu12-bindings=={version}"
    if subprocess.run([sys.executable, *install.split()]).returncode:
        pytest.skip(f"needs TensorRT {version}'s bindings from PyPI")
    package = Path("wheel/tensorrt_bindings").rename("wheel/tensorrt")
    undefined = subprocess.check_output(["nm", "-Du", package / "tensorrt.so"], text=True)
    symbols = re.findall(r"U ((?:create|get|initLib)\w+)$", undefined, re.MULTILINE)
    Path("empty.c").write_text("".join(f"long {name}() {{ return 0; }}\n" for name in symbols))
    for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        library = f"lib{name}.so.{version.split('.')[0]}"
        subprocess.run(["gcc", "-shared", "-fPIC", "empty.c", "-o", library], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(Path.cwd()), "PYTHONPATH": "wheel"}
    generate = [sys.executable, "-m", "pybind11_stubgen", "tensorrt", "--ignore-all-errors"]
    subprocess.run(generate, env=environment, check=True, capture_output=True)
    # A few unused signatures are not valid Python.
    stub = Path("stubs/tensorrt/tensorrt.pyi")
    lines = stub.read_text().splitlines()
    for index, line in enumerate(lines):
        if signature := re.fullmatch(r"(\s*def \w+)\(.*:", line):
            try:
                ast.parse(f"{line.strip()} ...")
            except SyntaxError:
                lines[index] = f"{signature[1]}(*arguments):"
    # The module defines its own `bool`.
    text = "\n".join(lines).replace("-> bool:", "-> builtins.bool:")
    # pybind11 implements these protocols in C, where stubgen cannot see them.
    for name, method in PROTOCOLS.items():
        text = re.sub(rf"(?m)^class {name}:$", f"class {name}:\n    def {method}: ...", text)
    stub.write_text(text.replace("import typing\n", "import builtins\nimport typing\n", 1))


@pytest.mark.parametrize("version", ["10.3.0", "11.4.0.106"])
def test_tensorrt_calls_type_check_against_real_bindings(version):
    generate_stubs(version)
    # TensorRT 11 lacks this flag and 10.3 lacks this class, so mypy must report one error here.
    Path("control.py").write_text(
        "import tensorrt\ntensorrt.BuilderFlag.FP16\ntensorrt.IAttention\n"
    )
    Path("mypy.ini").write_text(MYPY_SETTINGS)
    source_paths = sorted((ROOT / "edgeseg/runtime/backends/tensorrt").glob("*.py"))
    check = [sys.executable, "-m", "mypy", "--no-error-summary", "control.py", *source_paths]
    errors = subprocess.run(check, capture_output=True, text=True).stdout.splitlines()
    assert [error.partition(":")[0] for error in errors] == ["control.py"], "\n".join(errors)
