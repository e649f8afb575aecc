"""Resuming a killed run, and training in several processes."""

import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import cv2
import filelock
import pytest
import torch

from edgeseg import EdgesegError, evaluate, train
from edgeseg.models.checkpoint import load_checkpoint
from edgeseg.training import trainer
from tests.support.networks import NARROW_SASFORMER, make_quick_recipe
from tests.support.paths import RELEASED

CHECKPOINT_NAMES = ("best.safetensors", "last.safetensors")
MODEL_FLAGS = (
    "--model sasformer_b0 --set depths=1,0,0,1 --set blocks=1 --set widths=8,16,40,64 "
    "--set head_width=16"
)
NARROW_SETR = {
    "depth": 1,
    "width": 64,
    "heads": 1,
    "ffn_width": 64,
    "head_width": 16,
    "stream_width": 8,
}


class SimulatedKill(BaseException): ...


def read_run_results(directory):
    history = json.loads(Path(directory, "history.json").read_text())
    scores = [(record["step"], record["loss"], record["miou"]) for record in history]
    return scores, [Path(directory, name).read_bytes() for name in CHECKPOINT_NAMES]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("sasformer_b0", {"precision": "fp32", "model": NARROW_SASFORMER}),
        ("setr_mla_s", {"optimiser": "sgd", "model": NARROW_SETR | {"drop_path": 0.1}}),
    ],
)
def test_resume_after_each_write_matches_uninterrupted_run(
    synthetic_dataset, monkeypatch, model, settings
):
    recipe = make_quick_recipe(steps=3, validate_every=2, size="64x64", **settings)
    monkeypatch.setattr(trainer, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(trainer, "MAX_SAVE_TIME_FRACTION", 1e9)
    train(model, synthetic_dataset, "uninterrupted", recipe)

    replace, killed_writes = Path.replace, set()

    def replace_or_kill(source, target):
        # Each write fails once. Its key is the saved state, the file, and its count in the attempt.
        writes.append(target.name)
        state = Path("run/resume.pt")
        key = (
            state.exists() and hash(state.read_bytes()[-(10**6) :]),
            target.name,
            writes.count(target.name),
        )
        if key not in killed_writes and len(killed_writes) < 12:
            killed_writes.add(key)
            raise SimulatedKill
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_kill)
    for attempt in itertools.count():  # noqa: B007
        writes = []
        try:
            train(model, synthetic_dataset, "run", recipe, resume=True)
            break
        except SimulatedKill:
            continue
    assert attempt >= 8
    assert read_run_results("run") == read_run_results("uninterrupted")
    assert not Path("run/resume.pt").exists()


@pytest.mark.usefixtures("skip_int8_search")
def test_finished_run_is_never_modified(synthetic_dataset):
    first = train("sasformer_b0", synthetic_dataset, "run", make_quick_recipe(steps=1))
    modification_time = first.checkpoint.stat().st_mtime_ns
    assert (
        train("sasformer_b0", synthetic_dataset, "run", make_quick_recipe(steps=1), resume=True)
        == first
    )
    with pytest.raises(EdgesegError, match="Add resume=True"):
        train("sasformer_b0", synthetic_dataset, "run", make_quick_recipe(steps=1))
    with pytest.raises(EdgesegError, match=r"steps is 2, but run\.json records 1"):
        train("sasformer_b0", synthetic_dataset, "run", make_quick_recipe(steps=2), resume=True)
    with filelock.FileLock("run/.lock"), pytest.raises(EdgesegError, match="Another run"):
        train("sasformer_b0", synthetic_dataset, "run", make_quick_recipe(steps=1), resume=True)
    Path("run/run.json").unlink()
    with pytest.raises(EdgesegError, match="would be overwritten"):
        train("sasformer_b0", synthetic_dataset, "run", make_quick_recipe(steps=1), resume=True)
    assert first.checkpoint.stat().st_mtime_ns == modification_time


@pytest.fixture
def resume_run(synthetic_dataset, monkeypatch, skip_int8_search):
    """Interrupts a run on a copy of the dataset, and returns a function that resumes it."""
    shutil.copytree(synthetic_dataset, "data")
    checkpoint = RELEASED / "1" / "segformer.safetensors"
    recipe = make_quick_recipe(steps=2, model={})

    def interrupt(*_):
        if Path("run/resume.pt").exists():
            raise SimulatedKill

    monkeypatch.setattr(trainer, "SECONDS_BETWEEN_SAVES", 0)
    with pytest.raises(SimulatedKill):
        train(checkpoint, "data", "run", recipe, interrupt)
    return lambda: train(checkpoint, "data", "run", recipe, resume=True)


@pytest.mark.parametrize(("directory", "content"), [("images", "pixels"), ("masks", "labels")])
def test_resume_rejects_changed_sample(resume_run, directory, content):
    path = min(Path("data", directory).iterdir())
    cv2.imwrite(str(path), cv2.imread(str(path), cv2.IMREAD_UNCHANGED)[:, ::-1])
    expected = rf"the {content} of 1 train image\(s\) have changed, such as images/{path.stem}"
    with pytest.raises(EdgesegError, match=expected):
        resume_run()
    assert Path("run/resume.pt").exists()


def test_resume_rejects_corrupt_state(resume_run):
    content = bytearray(Path("run/resume.pt").read_bytes())
    content[len(content) // 2 : len(content) // 2 + 2000] = bytes(2000)
    Path("run/resume.pt").write_bytes(content)
    with pytest.raises(EdgesegError, match=r"resume\.pt is damaged"):
        resume_run()


def test_run_without_checksums_or_input_range_resumes(resume_run):
    identity = json.loads(Path("run/run.json").read_text())
    del identity["input_range"]
    Path("run/run.json").write_text(json.dumps(identity))
    Path("run/checksums.json").unlink()
    assert resume_run().steps == 2
    assert Path("run/checksums.json").exists()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_with_torchrun(arguments):
    launch = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {find_free_port()}"
    command = f"-m torch.distributed.run {launch} -m edgeseg {arguments} --json"
    process = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def start_two_nodes(arguments, directories):
    """Start two processes as torchrun would, each with its own output directory."""
    variables = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
        "WORLD_SIZE": "2",
    }
    return [
        subprocess.Popen(
            [sys.executable, "-m", "edgeseg", *arguments.split(), "--out", directory],
            env=os.environ | variables | {"RANK": str(rank), "OMP_NUM_THREADS": "1"},
        )
        for rank, directory in enumerate(directories)
    ]


@pytest.mark.slow
def test_two_processes_match_single_process_weights(cli, synthetic_dataset, tiny_vit):
    flags = "--set drop_path=0 --set dropout=0 --optimiser sgd --learning-rate 0.1 --precision fp32"
    arguments = f"train {MODEL_FLAGS} {flags} --data {synthetic_dataset} --steps 3 --batch 4"
    arguments += f" --teacher {tiny_vit} --overlap-loss 1"
    distributed_report = run_with_torchrun(f"{arguments} --out two")
    single_report = cli(*arguments.split(), "--out", "one", "--json").json
    distributed_network, single_network = (
        load_checkpoint(report["checkpoint"]) for report in (distributed_report, single_report)
    )
    torch.testing.assert_close(
        distributed_network.state_dict(), single_network.state_dict(), atol=2e-4, rtol=1e-3
    )
    assert distributed_network.metadata.scores["val"]["images"] == 2


@pytest.mark.slow
def test_distributed_evaluation_counts_an_odd_number_of_images_once(
    synthetic_dataset, tiny_checkpoint
):
    for subdirectory in ("images", "masks"):
        Path(subdirectory, "val").mkdir(parents=True)
        for file in sorted((synthetic_dataset / subdirectory).iterdir())[:5]:
            Path(subdirectory, "val", file.name).write_bytes(file.read_bytes())
    distributed_report = run_with_torchrun(f"eval --model {tiny_checkpoint} --data .")
    assert distributed_report["images"] == 5
    assert distributed_report["per_class"] == pytest.approx(
        evaluate(tiny_checkpoint, ".").per_class, abs=0.01
    )


@pytest.mark.slow
def test_two_nodes_resume_to_same_weights_after_sigkill(synthetic_dataset):
    arguments = f"train {MODEL_FLAGS} --data {synthetic_dataset} --steps 12 --batch 2"
    arguments += " --validate-every 4 --resume"

    def run_to_completion(directory):
        processes = start_two_nodes(arguments, [directory, "second_node"])
        assert [process.wait() for process in processes] == [0, 0]

    run_to_completion("uninterrupted")
    processes = start_two_nodes(arguments, ["run", "second_node"])
    while not Path("run/resume.pt").exists():
        assert processes[0].poll() is None
        time.sleep(0.01)
    for process in processes:
        process.kill()
    assert [process.wait() for process in processes] == [-9, -9]
    run_to_completion("run")
    assert read_run_results("run") == read_run_results("uninterrupted")
    assert not Path("second_node").exists()
