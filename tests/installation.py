"""Build the wheel, install it with pip in a temporary directory, and segment a video with it.

    python -m tests.installation newest PYTHON    # no constraints, as a user installs it
    python -m tests.installation oldest PYTHON    # each lower bound, with Ubuntu 22.04's tools

`oldest` then runs the runtime's tests in that environment, which has no PyTorch. They read their
model files from $EDGESEG_TEST_MODELS, which `make test-robot` sets.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from edgeseg import Segmenter, Size, __version__
from edgeseg.data.synthetic.scene import generate_frames
from tests.support.paths import ROOT
from tests.support.videos import write_video

FRAME_COUNT = 5
MIN_AGREEMENT = 0.97
# As on JetPack 6 and ROS 2 Humble. This pip leaks system packages into a build, and this coverage
# breaks a plain `import numba`.
UBUNTU_PACKAGES = ["pip==22.0.2", "setuptools==59.6.0", "coverage==6.2"]
RUNTIME_TESTS = [
    # The other tests of doctor replace the libraries, so the versions make no difference to them.
    "tests/runtime/diagnostics/test_doctor.py::test_doctor_reports_state_of_each_backend",
    "tests/runtime/diagnostics/test_isolation.py",
    "tests/imaging/test_image_files.py",
    "tests/runtime/streaming/sinks/test_recovery.py",
    "tests/runtime/streaming/sinks/test_outputs.py",
    "tests/runtime/streaming/sources/test_files.py",
    "tests/runtime/streaming/test_ros_messages.py",
    "tests/runtime/streaming/test_pipeline.py",
    "tests/runtime/test_segmenter.py",
    "tests/runtime/streaming/sources/test_network.py",
    "tests/cli/test_terminal.py",
    "tests/runtime/test_upsample.py",
    "tests/runtime/streaming/test_decoding.py",
]


def run_command(*command, cwd, capture=False, **variables):
    """Run without PYTHONPATH, which could lead back to the checkout."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    stdout = subprocess.PIPE if capture else None
    options = {"cwd": cwd, "env": environment | variables, "stdout": stdout}
    return subprocess.run(command, check=True, text=True, **options).stdout


def run_pip(directory, *arguments):
    run_command(directory / "env/bin/python", "-m", "pip", "-qq", *arguments, cwd=directory)


def run_uv(directory, *arguments):
    python_option = ["--python", directory / "env/bin/python"]
    run_command(sys.executable, "-m", "uv", "--quiet", *arguments, *python_option, cwd=directory)


def install_wheel(directory, extras, *pip_options):
    run_pip(directory, "wheel", "--no-deps", ROOT)
    wheel = directory / f"edgeseg-{__version__}-py3-none-any.whl"
    run_pip(directory, "install", "--no-compile", f"{wheel}[{','.join(extras)}]", *pip_options)


def check_video(directory):
    """The installed command must give the masks that this environment gives."""
    video = write_video(directory / "street.mp4", generate_frames(1, FRAME_COUNT, Size(320, 240)))
    arguments = ["run", video, "-o", "overlay.mp4", "--masks", "masks", "--bag", "bag", "--json"]
    output = run_command(
        directory / "env/bin/edgeseg",
        *arguments,
        cwd=directory,
        capture=True,
        XDG_CACHE_HOME=str(directory / "cache"),
    )
    report = json.loads(output)
    assert Path(report["model"]).is_relative_to(directory), report
    assert (report["frames"], report["backend"]) == (FRAME_COUNT, "openvino"), report
    assert cv2.VideoCapture(directory / "overlay.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == FRAME_COUNT
    with Segmenter() as segmenter:
        expected = [result.mask for result in segmenter.stream(video)]
    masks = [np.array(Image.open(path)) for path in sorted(directory.glob("masks/*.png"))]
    agreement = np.mean(np.array(masks) == np.array(expected))
    assert agreement > MIN_AGREEMENT, agreement
    print(f"The installed wheel segmented {len(masks)} frames; {agreement:.2%} of pixels agree.")


def check_newest(directory, python):
    run_command(python, "-m", "venv", "env", cwd=directory)
    install_wheel(directory, ["bags", "cpu"])
    check_video(directory)


def check_oldest(directory, python):
    extras = ["bags", "cpu", "jetson"]
    create_options = ["--system-site-packages", f"--python={python}"]
    run_command(
        sys.executable, "-m", "uv", "--quiet", "venv", *create_options, "env", cwd=directory
    )
    run_uv(directory, "pip", "install", *UBUNTU_PACKAGES)
    options = ["--resolution=lowest-direct", "--only-binary=:all:", "--output-file=oldest.txt"]
    options += [f"--extra={extra}" for extra in extras]
    run_uv(directory, "pip", "compile", ROOT / "pyproject.toml", *options)
    install_wheel(directory, extras, "--constraint=oldest.txt")
    check_video(directory)

    # The tests write rotated videos, which PyAV 17.0 can only read.
    run_uv(
        directory, "pip", "install", "av==17.1.*", "hypothesis", "nvidia-cuda-nvrtc-cu12", "pytest"
    )
    for arguments in (RUNTIME_TESTS, ["tests/simulated/test_frames.py", "-k", "cuda-bindings"]):
        pytest = [directory / "env/bin/python", "-m", "pytest", *arguments]
        run_command(*pytest, cwd=ROOT)


if __name__ == "__main__":
    check = {"newest": check_newest, "oldest": check_oldest}[sys.argv[1]]
    with tempfile.TemporaryDirectory(prefix="edgeseg-") as temporary_directory:
        check(Path(temporary_directory).resolve(), sys.argv[2])
