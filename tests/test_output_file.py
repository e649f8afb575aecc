"""Claiming and replacing output files."""

import errno
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from edgeseg import EdgesegError
from edgeseg.output_file import OutputFile
from edgeseg.output_lock import OutputInUseError
from tests.support.paths import list_tree


def write_output(path, content=b"new", **options):
    with OutputFile(path, **options) as output:
        output.write_bytes(content)


@pytest.fixture
def existing_file():
    Path("out.bin").write_bytes(b"old")
    return Path("out.bin")


@pytest.mark.parametrize("options", [{}, {"is_replaceable": lambda path: False}])
def test_existing_file_is_rejected_without_overwrite(existing_file, options):
    with pytest.raises(EdgesegError, match=r"out\.bin already exists.*overwrite=True"):
        write_output(existing_file, **options)
    assert (existing_file.read_bytes(), list_tree()) == (b"old", ["out.bin"])


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o666])
@pytest.mark.parametrize(
    "options", [{"overwrite": True}, {"is_replaceable": lambda path: path.read_bytes() == b"old"}]
)
def test_replaced_file_keeps_its_mode(existing_file, options, mode):
    existing_file.chmod(mode)
    with OutputFile(existing_file, **options) as output, output.stage() as staging_path:
        assert staging_path.stat().st_mode & 0o077 & ~mode == 0
        staging_path.write_bytes(b"new")
    assert existing_file.stat().st_mode & 0o777 == mode
    assert (existing_file.read_bytes(), list_tree()) == (b"new", ["out.bin"])


def test_inputs_directories_and_special_files_are_never_replaced(existing_file):
    Path("symbolic.bin").symlink_to(existing_file)
    os.link(existing_file, "hard.bin")
    os.mkfifo("fifo.bin")
    Path("loop.bin").symlink_to("loop.bin")
    for name, expected_message in [
        ("symbolic.bin", "overwrite the input"),
        ("hard.bin", "overwrite the input"),
        ("fifo.bin", "not a regular file"),
        ("loop.bin", "not a regular file"),
        (".", "Give a file name"),
    ]:
        with pytest.raises(EdgesegError, match=expected_message):
            write_output(name, overwrite=True, inputs=[existing_file])


def test_symbolic_link_is_kept_and_shares_the_lock_of_its_target(existing_file):
    Path("link.bin").symlink_to(existing_file)
    with OutputFile("link.bin", overwrite=True) as output:
        with pytest.raises(OutputInUseError, match=r"Another run is writing the output out\.bin"):
            write_output(existing_file, overwrite=True)
        output.write_bytes(b"new")
    assert Path("link.bin").is_symlink()
    assert existing_file.read_bytes() == b"new"


@pytest.mark.parametrize("name", ["out.bin", "new/nested/out.bin"])
def test_failure_keeps_existing_file_and_leaves_no_other(existing_file, name):
    with (
        pytest.raises(OSError, match=name),
        OutputFile(name, overwrite=True) as output,
        output.stage() as staging_path,
    ):
        staging_path.write_bytes(b"incomplete")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert (existing_file.read_bytes(), list_tree()) == (b"old", ["out.bin"])


def test_file_created_by_another_program_after_the_claim_is_kept():
    with OutputFile("out.bin") as output:
        Path("out.bin").write_bytes(b"other")
        with pytest.raises(EdgesegError, match="already exists"):
            output.write_bytes(b"new")
    assert Path("out.bin").read_bytes() == b"other"


def test_contending_threads_never_hold_one_output_together():
    holders, holder_counts = [], []

    def claim_repeatedly(index):
        for _ in range(200):
            with suppress(OutputInUseError), OutputFile("new/out.bin", overwrite=True):
                holders.append(index)
                time.sleep(0)
                holder_counts.append(len(holders))
                holders.remove(index)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(claim_repeatedly, range(4)))
    assert set(holder_counts) == {1}


def test_killed_process_leaves_no_stale_lock():
    script = """
from edgeseg.output_file import OutputFile
with OutputFile("out.bin") as output, output.stage():
    input("locked\\n")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        assert process.stdout.readline() == b"locked\n"
        with pytest.raises(OutputInUseError):
            write_output("out.bin", overwrite=True)
        process.kill()
    write_output("out.bin")
    assert list_tree() == ["out.bin"]


def test_file_system_without_links_modes_or_owners_is_supported(existing_file, monkeypatch):
    def raise_permission_error(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    for function_name in ("link", "symlink", "chmod", "chown"):
        monkeypatch.setattr(os, function_name, raise_permission_error)
    write_output(existing_file, overwrite=True)
    assert existing_file.read_bytes() == b"new"
