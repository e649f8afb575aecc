"""Fixtures and command-line options for all tests."""

import gc
import importlib.util
import json
import logging
import os
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import pytest
from hypothesis import settings

from edgeseg import Segmenter, Size
from edgeseg.cli import main
from edgeseg.data.synthetic.scene import generate_frames, write_dataset
from edgeseg.interrupts import STOP_SIGNALS
from tests.support.videos import write_video

# `make test` exports the tiny models once for all its processes, and names their directory here.
MODELS_DIRECTORY = os.getenv("EDGESEG_TEST_MODELS")
pytest_plugins = ["tests.support.exports"] if importlib.util.find_spec("torch") else []

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Tests change XDG_CACHE_HOME, which must not move Hugging Face's downloads.
os.environ.setdefault("HF_HOME", str(platformdirs.user_cache_path("huggingface")))

SHARED_DATA_DIRECTORY = Path(
    os.getenv("EDGESEG_TEST_DATA", Path(__file__).parents[2] / "shared" / "data")
)
# Each takes seconds, so a test that uses one, even through another fixture, is marked slow.
SLOW_FIXTURES = {"batched_model", "starter_export", "tiny_model", "tiny_vit"}


def pytest_configure():
    # A shell's background job starts with SIGINT ignored, and some tests send that signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        if not SLOW_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-backends",
        metavar="NAME,NAME|all",
        help="Run the GPU tests on these back ends. They fail if the GPU or a library is missing.",
    )
    parser.addoption(
        "--cuda-libraries",
        default="cuda-bindings",
        metavar="NAME,NAME",
        help="The CUDA layers for the GPU tests: cuda-bindings, pycuda or both.",
    )


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.parent / "cache"))


@pytest.fixture
def empty_cache(isolate_directories, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA_DIRECTORY.is_dir():
        pytest.skip("needs CamVid and sample media; set EDGESEG_TEST_DATA to their directory")
    return SHARED_DATA_DIRECTORY


@pytest.fixture(scope="session")
def synthetic_dataset(tmp_path_factory):
    """The directory of a data set of 14 synthetic images at 128x64."""
    return write_dataset(tmp_path_factory.mktemp("streets"), 14, Size(128, 64))


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """An MP4 file of 12 synthetic frames at 320x240."""
    return write_video(
        tmp_path_factory.mktemp("clip") / "clip.mp4", generate_frames(1, 12, Size(320, 240))
    )


def get_model_file(name, request, tmp_path_factory):
    if MODELS_DIRECTORY:  # A copy, since tests write engines beside it.
        source = Path(MODELS_DIRECTORY, f"{name}.onnx")
        return Path(shutil.copy(source, tmp_path_factory.mktemp(name)))
    from tests.support.exports import export_tiny_model

    return export_tiny_model(request.getfixturevalue("tiny_checkpoint"), name)


@pytest.fixture(scope="session")
def tiny_model(request, tmp_path_factory):
    return get_model_file("tiny", request, tmp_path_factory)


@pytest.fixture(scope="session")
def batched_model(request, tmp_path_factory):
    return get_model_file("batched", request, tmp_path_factory)


@dataclass
class CliResult:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The error message, which must be the last line of stderr and the only error."""
        assert self.code == 1
        assert self.err.count("Error: ") == 1
        assert self.err.splitlines()[-1].startswith("Error: ")
        return self.err.splitlines()[-1]


@pytest.fixture
def cli(capfd):
    """A function that runs `edgeseg` with the given arguments in this process."""

    def run_cli(*arguments):
        capfd.readouterr()
        handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        try:
            with pytest.raises(SystemExit) as exit_info:
                main([str(argument) for argument in arguments])
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        logging.getLogger("edgeseg").handlers.clear()  # Their stream closes with this test.
        gc.unfreeze()
        return CliResult(exit_info.value.code, *capfd.readouterr())

    return run_cli


@pytest.fixture
def segment(tiny_model):
    with Segmenter(tiny_model) as segmenter:
        yield segmenter


@pytest.fixture
def cli_run(cli, tiny_model):
    """A function that runs `edgeseg run` with the tiny model and the given arguments."""
    return lambda *arguments: cli("run", "--model", tiny_model, *arguments)
