"""Times a training step of GPT-2 under Muster, Accelerate and PyTorch's FSDP2."""

import dataclasses
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.common import muster_train
from benchmarks.memory import samples
from benchmarks.products import peak_flops
from benchmarks.results import Comparison
from benchmarks.training import LARGE, SMALL, Contestant, muster, peer, take_turns, tuned_peer

RANKS = 2
BF16 = "--mixed-precision=bf16"
#: A bf16 step may take this many times as long as a float32 one.
BF16_COST = 1 if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else 1.3


def steps(measure: str, theirs: Contestant, ours: Contestant, target: float | None) -> Comparison:
    return Comparison(measure, "s", theirs.name, theirs.step_seconds, ours.step_seconds, target)


def the_four(make_peer: Callable[..., Contestant]) -> list[Contestant]:
    return [
        make_peer("Accelerate", RANKS, "ddp"),
        muster("Muster DDP", RANKS),
        make_peer("FSDP2", RANKS, "fsdp2"),
        muster("Muster FSDP", RANKS, "--use-fsdp"),
    ]


def the_two_in_bf16() -> list[Contestant]:
    return [
        muster("Muster DDP, bf16", RANKS, BF16),
        muster("Muster FSDP, bf16", RANKS, BF16, "--use-fsdp"),
    ]


def large(folder: Path, rounds: int) -> list[Comparison]:
    eager, ddp, fsdp2, fsdp = four = the_four(tuned_peer)
    compiled = tuned_peer("Accelerate, compiled", RANKS, "ddp", "--compile")
    threads = max(len(os.sched_getaffinity(0)) // RANKS, 1)
    alone = muster_train(1, f"--num-cpu-threads-per-process={threads}")
    lone = Contestant("Two lone processes", [*alone, "--no-shuffle"], RANKS)
    mpi = muster("Muster DDP over MPI", RANKS, "--backend=mpi")
    ddp_bf16, fsdp_bf16 = in_bf16 = the_two_in_bf16()
    flags = LARGE.write(folder, RANKS)
    peak = peak_flops()
    take_turns([compiled, *four, lone, mpi], flags, folder, rounds, in_bf16=in_bf16)
    at_peak = [LARGE.step_flop() / (max(peak, peak_flops()) * threads)] * rounds
    slower, best = sorted([eager, compiled], key=lambda each: -statistics.median(each.step_seconds))

    def peak_gib(contestant: Contestant) -> list[float]:
        command = [*contestant.command, *flags, "--metrics", str(folder / "metrics")]
        return [max(samples(command, folder / "output")) / 1024]

    # For memory, the peer is at its best when glibc gives memory back.
    peaks = peak_gib(peer("FSDP2", RANKS, "fsdp2")), peak_gib(fsdp)
    return [
        steps("124M step, DDP", best, ddp, 1.35),
        steps("124M step, DDP", slower, ddp, None),
        Comparison("124M step, DDP", "s", "The cores' peak", at_peak, ddp.step_seconds, 0.7),
        steps("124M step, FSDP", fsdp2, fsdp, 3),
        steps("124M step, DDP over MPI", best, mpi, None),
        steps("124M step, DDP, bf16", ddp, ddp_bf16, 1 / BF16_COST),
        steps("124M step, FSDP, bf16", fsdp, fsdp_bf16, 1 / BF16_COST),
        steps("124M, DDP against no communication", lone, ddp, 0.95),
        steps("124M, FSDP against no communication", lone, fsdp, 0.9),
        Comparison("124M, FSDP, peak memory", "GiB", "FSDP2", *peaks, 1 / 0.6),
    ]


def small(folder: Path, rounds: int) -> list[Comparison]:
    accelerate, ddp, fsdp2, fsdp = four = the_four(peer)
    ddp_bf16, fsdp_bf16 = in_bf16 = the_two_in_bf16()
    take_turns(four, SMALL.write(folder, RANKS), folder, rounds, in_bf16=in_bf16)
    starts = accelerate.start_seconds, ddp.start_seconds
    return [
        steps("Small step, DDP", accelerate, ddp, 1.5),
        steps("Small step, FSDP", fsdp2, fsdp, 1.7),
        steps("Small step, DDP, bf16", ddp, ddp_bf16, 1 / BF16_COST),
        steps("Small step, FSDP, bf16", fsdp, fsdp_bf16, 1 / BF16_COST),
        Comparison("Small, command to first step", "s", accelerate.name, *starts, 5),
    ]


def measure(rounds: int) -> list[Comparison]:
    with tempfile.TemporaryDirectory() as name:
        return [comparison for part in (large, small) for comparison in part(Path(name), rounds)]


def measure_on_gpu(rounds: int, rehearse: bool) -> list[Comparison]:
    gpu = not rehearse
    workload = dataclasses.replace(LARGE, batch_size=8, length=1024, steps=20)
    if rehearse:
        workload = dataclasses.replace(SMALL, batch_size=1, length=16, steps=10)
    plain = muster("Muster", 1, BF16, gpu=gpu)
    own = muster("Muster, own kernels", 1, BF16, "--gpu-kernels=true", gpu=gpu)
    fsdp = muster("Muster FSDP", 1, BF16, "--use-fsdp", gpu=gpu)
    eager = tuned_peer("Accelerate", 1, "ddp", BF16, gpu=gpu)
    compiled = tuned_peer("Accelerate, compiled", 1, "ddp", BF16, "--compile", gpu=gpu)
    with tempfile.TemporaryDirectory() as name:
        flags = workload.write(Path(name), 1)
        take_turns([plain, own, eager, fsdp, compiled], flags, Path(name), rounds, "bf16")
    title = f"124M step, bf16, {torch.cuda.get_device_name()}" if gpu else "Rehearsal on the CPU"
    return [
        steps(title, eager, plain, 1.25 if gpu else None),
        steps(title, compiled, plain, 1 if gpu else None),
        steps("The same, with --gpu-kernels", eager, own, None),
        steps("The same, with --gpu-kernels", compiled, own, None),
        steps("The same, FSDP on one rank", plain, fsdp, 0.95 if gpu else None),
    ]
