"""Printing, signals and closed terminals, which all commands handle alike."""

import importlib
import json
import logging
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rosbags.highlevel import AnyReader

from edgeseg import interrupts
from edgeseg.cli.console import show_progress
from edgeseg.cli.streams import escape_text
from edgeseg.runtime.backends.tensorrt.monitor import capture_signal_exceptions
from edgeseg.runtime.diagnostics import doctor
from tests.support.videos import write_video

TITLE_CODE = "\x1b]0;title\x07"
ESCAPED_TITLE_CODE = r"\x1b]0;title\x07"
TIMEOUT_SECONDS = 60


@given(st.text(st.characters(max_codepoint=0xFF) | st.characters(categories=["Cs", "Lo"])))
def test_escaped_text_is_printable_and_keeps_printable_characters(text):
    escaped = escape_text(text)
    assert all(character.isprintable() or character in "\t\n\xa0\xad" for character in escaped)
    assert escaped == text or not text.isprintable()


def test_escape_codes_in_reports_and_errors_are_escaped(cli, cli_run):
    Image.new("RGB", (32, 32)).save("in.png")
    results = [
        cli_run("in.png", "-o", f"{TITLE_CODE}.png"),
        cli_run(f"{TITLE_CODE}.mp4"),
        cli("doctor", TITLE_CODE),
    ]
    assert [result.code for result in results] == [0, 1, 2]
    for result in results:
        assert ESCAPED_TITLE_CODE in result.out + result.err
        assert "\x1b" not in result.out + result.err
    assert Path(f"{TITLE_CODE}.png").exists()


@pytest.fixture
def run_as_command(cli, monkeypatch):
    """Run a function in place of a command's work."""

    def run_function(function):
        monkeypatch.setattr(doctor, "examine", lambda progress: function() or [])
        return cli("doctor")

    return run_function


@pytest.mark.parametrize("is_terminal", [False, True])
def test_escape_codes_in_logs_and_progress_are_escaped(run_as_command, monkeypatch, is_terminal):
    monkeypatch.setenv("TERM", "xterm")

    def print_names():
        sys.stderr.isatty = sys.stderr.unescaped.isatty = lambda: is_terminal
        with show_progress() as progress:
            progress(f"task {TITLE_CODE}", 1, 2)
            logging.getLogger("edgeseg.data").warning("class %s", TITLE_CODE)

    stderr = run_as_command(print_names).err
    assert f"task {ESCAPED_TITLE_CODE}" in stderr
    assert f"class {ESCAPED_TITLE_CODE}" in stderr
    assert TITLE_CODE not in stderr
    assert ("\x1b[" in stderr) == is_terminal  # The bar's own codes.


def test_name_that_stdout_cannot_encode_is_escaped(cli_run):
    Image.new("RGB", (32, 32)).save("in.png")
    with Path("stdout.txt").open("w", encoding="ascii") as stdout, redirect_stdout(stdout):
        assert cli_run("in.png", "-o", os.fsdecode(b"\xe9\x81\x93-caf\xe9.png")).code == 0
    assert r"Wrote \u9053-caf\udce9.png." in Path("stdout.txt").read_text()


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as stream:
        yield stream


def test_closed_stdout_pipe_does_not_stop_a_run(cli_run, clip, closed_pipe):
    with redirect_stdout(closed_pipe):
        assert cli_run(clip, "--jsonl", "out.jsonl").code == 0
    assert len(Path("out.jsonl").read_text().splitlines()) == 12


def test_closed_stderr_pipe_is_a_hang_up(cli_run, clip, closed_pipe):
    with redirect_stderr(closed_pipe):
        assert cli_run(clip, "--jsonl", "out.jsonl").code == 130


def test_full_stdout_is_an_error(cli, tiny_model):
    with Path("/dev/full").open("w") as stdout, redirect_stdout(stdout):
        assert "No space left" in cli("info", tiny_model).error


@pytest.fixture(autouse=True)
def default_signal_handlers():
    """The test run itself may have been started by nohup, or in the background."""
    handlers = {
        number: signal.signal(number, signal.default_int_handler)
        for number in interrupts.STOP_SIGNALS
    }
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("signal_number", interrupts.STOP_SIGNALS)
def test_first_signal_interrupts_and_later_signals_are_ignored(run_as_command, signal_number):
    steps = []

    def work():
        try:
            signal.raise_signal(signal_number)
            steps.append("work")
        finally:
            for repeated_number in interrupts.STOP_SIGNALS:
                signal.raise_signal(repeated_number)
            steps.append("cleanup")

    assert (run_as_command(work).code, steps) == (130, ["cleanup"])


def test_signal_after_the_timeout_stops_the_cleanup(run_as_command, monkeypatch):
    monkeypatch.setattr(interrupts, "CLEANUP_TIMEOUT_SECONDS", 0)

    def work():
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            signal.raise_signal(signal.SIGINT)
            print("cleanup")

    result = run_as_command(work)
    assert (result.code, result.out) == (130, "")


def test_sighup_stays_ignored_under_nohup(run_as_command):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert run_as_command(lambda: signal.raise_signal(signal.SIGHUP)).code == 0


@pytest.mark.parametrize("error_type", [RuntimeError, ImportError])
def test_interrupt_that_a_library_wraps_has_no_traceback(run_as_command, error_type):
    def work():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise error_type("Failed to export the model") from None

    result = run_as_command(work)
    assert (result.code, result.err) == (130, "")


def test_interrupt_lost_in_finalizer_is_raised_at_next_progress(run_as_command):
    class InterruptingFinalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def work():
        InterruptingFinalizer()
        with show_progress() as progress:
            progress("Working", 0, None)

    result = run_as_command(work)
    assert (result.code, result.err) == (130, "")


def test_interrupt_waits_for_an_import_to_finish(run_as_command, monkeypatch, tmp_path):
    Path("interrupted_module.py").write_text("import signal; signal.raise_signal(2); print('end')")
    monkeypatch.syspath_prepend(tmp_path)

    def work():
        importlib.import_module("interrupted_module")
        wait_until(lambda: False)

    result = run_as_command(work)
    assert (result.code, result.out) == (130, "end\n")


def test_engine_build_defers_cli_interrupt(run_as_command):
    raised = []

    def build():
        with capture_signal_exceptions(raised):
            signal.raise_signal(signal.SIGHUP)

    run_as_command(build)
    assert [type(error) for error in raised] == [KeyboardInterrupt]


def test_broken_library_is_an_error_without_traceback(run_as_command):
    message = run_as_command(lambda: importlib.import_module("absent_library")).error
    assert "No module named 'absent_library'" in message
    assert "edgeseg doctor" in message


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_closed_terminal_finishes_every_output(tiny_model):
    frame_count = 2000
    write_video(Path("long.mp4"), [np.zeros((48, 64, 3), np.uint8)] * frame_count)
    outputs = ["-o", "out.mp4", "--bag", "bag", "--jsonl", "out.jsonl"]
    command = [sys.executable, "-m", "edgeseg", "run", "long.mp4", "--model", tiny_model, *outputs]
    terminal, device = pty.openpty()
    os.set_blocking(terminal, False)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
    log_path = Path("out.jsonl")

    def has_written_frames():
        with suppress(BlockingIOError):
            os.read(terminal, 1 << 16)
        return log_path.exists() and log_path.read_text().count("\n") > 5

    # setsid makes the pty the controlling terminal, so that the kernel sends the first SIGHUP.
    with subprocess.Popen(["setsid", "--ctty", *command], **streams) as process:
        os.close(device)
        wait_until(has_written_frames)
        os.close(terminal)
        wait_until(lambda: process.send_signal(signal.SIGHUP) or process.poll() is not None)
    written_count = len([json.loads(line) for line in log_path.read_text().splitlines()])
    assert 5 < written_count < frame_count
    with av.open("out.mp4") as video:
        assert sum(1 for _ in video.decode(video=0)) == written_count
    with AnyReader([Path("bag")]) as bag:
        assert bag.topics["/edgeseg/mask"].msgcount == written_count
