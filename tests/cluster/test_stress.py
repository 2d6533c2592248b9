"""One machine under strain. Each test must leave nothing behind on it."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
import torch
from jobs import BIN, SmallRun, small_model

from benchmarks.machines import Machine, wait_until

LAUNCH = [BIN / "muster", "launch", "--cpu", "--num-processes"]
TEXT = Path(__file__)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """It has a /dev/shm of 1 MiB, and a temporary folder of its own."""
    made = Machine("alpha", tmp_path)
    monkeypatch.setenv("TMPDIR", "/run")
    try:
        made.run("mount", "-t", "tmpfs", "-o", "size=1m", "none", "/dev/shm")
        yield made
        # Descriptors and anonymous segments cannot outlive their processes.
        wait_until(lambda: list(made.processes()) == [made.holder.pid])
        assert made.run("find", "/dev/shm", "/run", "-mindepth", 1) == "/run/mount\n"
    finally:
        made.shut_down()


@pytest.fixture
def trainer(tmp_path):
    sizes = {"vocab_size": 4096, "n_positions": 8, "n_embd": 57, "n_layer": 3, "n_head": 3}
    (tmp_path / "new").mkdir()
    (tmp_path / "new/config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    return [BIN / "muster-train", "--model", tmp_path / "new", "--data", TEXT, "--seq-len", 8]


@pytest.mark.parametrize("strategy", [[], ["--use-fsdp"]])
def test_sixteen_ranks_on_two_cores_train_as_one_process_does(machine, tmp_path, strategy):
    run = SmallRun(tmp_path, rows=16)
    two_cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    machine.run("taskset", "-c", two_cores, *LAUNCH, 16, *strategy, *run.command(16))
    run.expect_like_pytorch()


def test_mpi_trains_beside_a_small_dev_shm(machine, tmp_path):
    run = SmallRun(tmp_path)
    output = machine.run(*LAUNCH, 3, "--backend", "mpi", "--use-fsdp", *run.command(3))
    assert "/dev/shm is too small" in output
    run.expect_like_pytorch()


@pytest.mark.parametrize("backend", ["shm", "mpi"])
def test_a_killed_rank_leaves_nothing(machine, trainer, backend):
    machine.run("mount", "-o", "remount,size=1g", "/dev/shm")
    job = machine.start(*LAUNCH, 2, "--backend", backend, *trainer, "--steps", 10**6)
    wait_until(lambda: "loss" in job.output())
    ranks = [pid for pid, name in machine.processes().items() if name == "muster-train"]
    os.kill(ranks[-1], signal.SIGKILL)
    assert job.wait() == 128 + signal.SIGKILL, job.output()


def test_two_hundred_launches_in_a_row(machine, trainer):
    # Loading LibTorch takes most of a launch, so only every tenth is a training.
    for number in range(200):
        program = [*trainer, "--steps", 1] if number % 10 == 0 else ["printenv", "RANK"]
        machine.run(*LAUNCH, 2, *program)


def test_restarts_use_up_no_descriptors(machine):
    script = "ls /proc/$PPID/fd | wc -l; exit 1"
    job = machine.start(*LAUNCH, 1, "--max-restarts", 50, "sh", "-c", f"sleep 0.02; {script}")
    assert job.wait() == 1
    counts = [int(count) for count in re.findall(r"^(\d+)$", job.output(), re.MULTILINE)]
    assert len(counts) == 51
    assert min(counts[-5:]) <= max(counts[:5])


def test_several_jobs_at_once_keep_to_their_own_ranks(machine, tmp_path):
    runs = []
    for seed in range(4):
        model = small_model()
        torch.manual_seed(seed)
        runs.append(SmallRun(tmp_path / str(seed), model))
    flags = [[], ["--use-fsdp"]] * 2
    jobs = [machine.start(*LAUNCH, 2, *flags[i], *run.command(2)) for i, run in enumerate(runs)]
    for job, run in zip(jobs, runs, strict=True):
        job.succeed()
        run.expect_like_pytorch()


@pytest.mark.parametrize("flood", ["yes", "cat /dev/zero"])
def test_a_flood_of_output_fills_no_memory_and_hides_no_failure(machine, flood):
    script = f'[ "$RANK" = 0 ] && exec {flood}; sleep 2; exit 7'
    limited = ["sh", "-c", 'ulimit -d 200000; exec "$@" >/dev/null', "sh"]
    job = machine.start(*limited, *LAUNCH, 2, "sh", "-c", script)
    assert job.wait() == 7, job.output()
    assert "rank 1" in job.output()


def test_a_slow_reader_loses_no_line_and_fills_no_memory(machine):
    slow = ["sh", "-c", 'ulimit -d 200000; "$@" | { sleep 3; wc -l; }', "sh"]
    flood = ["sh", "-c", f"yes {'x' * 99} | head -n 2000000"]
    assert machine.run(*slow, *LAUNCH, 2, *flood) == "4000000\n"


def test_a_closed_pipe_ends_a_training(machine, trainer):
    piped = ["sh", "-c", '"$@" | head -n 1', "sh"]
    assert "SIGPIPE" in machine.run(*piped, *LAUNCH, 2, *trainer, "--steps", 10**6)


@pytest.mark.parametrize("saving", [[], ["--async-save"]])
def test_a_full_disk_costs_no_earlier_checkpoint(machine, trainer, tmp_path, saving):
    disk = tmp_path / "disk"
    disk.mkdir()
    # A checkpoint takes 4.3 MB.
    machine.run("mount", "-t", "tmpfs", "-o", "size=6m", "none", disk)
    command = [*LAUNCH, 2, "--use-fsdp", *trainer, "--steps", 4, "--resume", *saving]
    command += ["--checkpoint-dir", disk, "--checkpoint-every", 2, "--keep-checkpoints", 1]
    job = machine.start(*command)
    assert job.wait() == 1
    assert "No space left on device" in job.output()
    assert machine.run("ls", "-A", disk) == "checkpoint-2\nmodel-files\n"

    machine.run("mount", "-o", "remount,size=12m", disk)
    assert "resuming after step 2" in machine.run(*command)
    assert machine.run("ls", "-A", disk) == "checkpoint-4\nmodel-files\n"
