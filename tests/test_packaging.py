"""Building and installing the package, and starting it with few libraries."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

from edgeseg import Size, __version__
from edgeseg.data.synthetic import scene
from edgeseg.runtime.streaming.sources import open_source
from tests.support.paths import ROOT


def run_command(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree as a fresh git repository."""
    copy = tmp_path / "repository"
    for name in run_command("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if os.path.lexists(ROOT / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Test"]):
        run_command("git", *command, cwd=copy)
    return copy


def list_package_files(repository):
    return set(run_command("git", "ls-files", "edgeseg", cwd=repository).splitlines())


@pytest.mark.slow
def test_wheel_built_from_sdist_has_every_file_and_both_licenses(repository):
    run_command(sys.executable, "-m", "build", "--installer", "uv", "--outdir", "dist", repository)
    (wheel_path,) = Path("dist").glob("*.whl")
    info_directory = f"edgeseg-{__version__}.dist-info"
    with zipfile.ZipFile(wheel_path) as wheel:
        names = set(wheel.namelist())
        metadata = message_from_bytes(wheel.read(f"{info_directory}/METADATA"))
    package_files = {name for name in names if not name.startswith(info_directory)}
    assert package_files == list_package_files(repository)
    expected = "Apache-2.0 AND LicenseRef-NonCommercial-Starter-Weights"
    assert metadata["License-Expression"] == expected
    for name in ("LICENSE", "NOTICE", "edgeseg/starter/MODEL_CARD.md"):
        assert f"{info_directory}/licenses/{name}" in names


@pytest.mark.slow
def test_setup_py_builds_every_file(repository):
    run_command(
        sys.executable, "setup.py", "build", "--build-lib", Path("lib").resolve(), cwd=repository
    )
    built = {str(path.relative_to("lib")) for path in Path("lib").rglob("*") if path.is_file()}
    assert built == list_package_files(repository)


@pytest.mark.slow
def test_copy_installed_from_git_exports(repository, tmp_path, tiny_checkpoint, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    # A new environment that has this one's dependencies, but not its edgeseg.
    run_command(sys.executable, "-m", "venv", "--without-pip", "env")
    python, requirement = tmp_path / "env" / "bin" / "python", f"git+{repository.as_uri()}"
    pip_arguments = ["--python", python, "install", "--no-deps", requirement]
    run_command(sys.executable, "-m", "pip", *pip_arguments)
    (packages,) = Path("env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(repository)
    assert str(tmp_path) in run_command(python, "-c", "import edgeseg; print(edgeseg.__file__)")
    run_command("env/bin/edgeseg", "export", "--model", tiny_checkpoint, "-o", "tiny.onnx")
    assert "Exported as fp32" in run_command("env/bin/edgeseg", "info", "tiny.onnx")


def test_version_option_prints_the_version(cli):
    result = cli("--version")
    assert (result.code, result.out) == (0, f"edgeseg {__version__}\n")


def test_help_imports_no_heavy_library():
    program = "import sys, edgeseg.cli; print({'numpy', 'torch', 'cv2', 'onnx'} & set(sys.modules))"
    assert run_command(sys.executable, "-c", program) == "set()\n"


def test_export_without_pytorch_names_the_extra():
    program = "import sys; sys.modules['torch'] = None; from edgeseg.cli import main; main()"
    command = [sys.executable, "-c", program, "export", "--model", "sasformer_b0"]
    process = subprocess.run(command, capture_output=True, text=True)
    expected = "Error: This command needs torch. Install edgeseg with the [train] extra.\n"
    assert process.stderr == expected


@pytest.mark.slow
def test_example_script_writes_demo_clip(monkeypatch):
    generate_frames = scene.generate_frames

    def generate_small_frames(seed, frame_count, size):  # Rendering is most of the script's time.
        return generate_frames(seed, frame_count, Size(size.width // 8, size.height // 8))

    monkeypatch.setattr(scene, "generate_frames", generate_small_frames)
    monkeypatch.setattr(sys, "argv", ["synthetic_clip.py", "street.mp4"])
    runpy.run_path(str(ROOT / "examples" / "synthetic_clip.py"), run_name="__main__")
    assert open_source("street.mp4").frame_count == 100
