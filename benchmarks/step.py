"""Times a training step of GPT-2 under Muster, Accelerate and PyTorch's FSDP2."""

import dataclasses
import os
import tempfile
from pathlib import Path

import torch

from benchmarks.common import muster_train
from benchmarks.memory import samples
from benchmarks.results import Comparison
from benchmarks.training import LARGE, SMALL, Contestant, Workload, muster, peer, take_turns

RANKS = 2


def steps(measure: str, theirs: Contestant, ours: Contestant, target: float | None) -> Comparison:
    return Comparison(measure, "s", theirs.name, theirs.step_seconds, ours.step_seconds, target)


def the_four() -> list[Contestant]:
    return [
        peer("Accelerate", RANKS, "ddp"),
        muster("Muster DDP", RANKS),
        peer("FSDP2", RANKS, "fsdp2"),
        muster("Muster FSDP", RANKS, "--use-fsdp"),
    ]


def large(folder: Path, rounds: int) -> list[Comparison]:
    accelerate, ddp, fsdp2, fsdp = four = the_four()
    threads = f"--num-cpu-threads-per-process={max(len(os.sched_getaffinity(0)) // RANKS, 1)}"
    lone = Contestant("Two lone processes", [*muster_train(1, threads), "--no-shuffle"], RANKS)
    mpi = muster("Muster DDP over MPI", RANKS, "--backend=mpi")
    flags = LARGE.write(folder, RANKS)
    take_turns([*four, lone, mpi], flags, folder, rounds)

    def peak_gib(contestant: Contestant) -> list[float]:
        command = [*contestant.command, *flags, "--metrics", str(folder / "metrics")]
        return [max(samples(command, folder / "output")) / 1024]

    return [
        steps("124M step, DDP", accelerate, ddp, 2),
        steps("124M step, FSDP", fsdp2, fsdp, 3),
        steps("124M step, DDP over MPI", accelerate, mpi, None),
        steps("124M, DDP against no communication", lone, ddp, 0.95),
        steps("124M, FSDP against no communication", lone, fsdp, 0.9),
        Comparison(
            "124M, FSDP, peak memory", "GiB", "FSDP2", peak_gib(fsdp2), peak_gib(fsdp), 1 / 0.6
        ),
    ]


def small(folder: Path, rounds: int) -> list[Comparison]:
    accelerate, ddp, fsdp2, fsdp = four = the_four()
    take_turns(four, SMALL.write(folder, RANKS), folder, rounds)
    starts = accelerate.start_seconds, ddp.start_seconds
    return [
        steps("Small step, DDP", accelerate, ddp, 1.5),
        steps("Small step, FSDP", fsdp2, fsdp, 1.7),
        Comparison("Small, command to first step", "s", accelerate.name, *starts, 5),
    ]


def on_one_gpu(folder: Path, rounds: int) -> list[Comparison]:
    workload: Workload = dataclasses.replace(LARGE, batch_size=8, length=1024, steps=20)
    accelerate = peer("Accelerate", 1, "ddp", "--mixed-precision=bf16", gpu=True)
    plain = muster("Muster", 1, "--mixed-precision=bf16", gpu=True)
    fsdp = muster("Muster FSDP", 1, "--mixed-precision=bf16", "--use-fsdp", gpu=True)
    take_turns([accelerate, plain, fsdp], workload.write(folder, 1), folder, rounds, "bf16")
    name = torch.cuda.get_device_name()
    return [
        steps(f"124M step, bf16, {name}", accelerate, plain, 1.1),
        steps("The same, FSDP on one rank", plain, fsdp, 0.95),
    ]


def measure(rounds: int, gpu: bool = False) -> list[Comparison]:
    with tempfile.TemporaryDirectory() as name:
        parts = [on_one_gpu] if gpu else [large, small]
        return [comparison for part in parts for comparison in part(Path(name), rounds)]
