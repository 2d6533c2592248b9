"""Shows what each of Muster's speed-ups contributes, and what Accelerate gains from the same."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.common import launch, print_table, program
from benchmarks.results import spread
from benchmarks.training import LARGE, SMALL, Contestant, Workload, muster, peer, take_turns

RANKS = 2
SWITCHES = ["--cpu-matmul=libtorch", "--cpu-allocator-cache=false", "--fused-optimizer=false"]
SWITCHES += ["--backend=mpi"]
VARIANTS = {"Muster": [], **{f"`{flag}`": [flag] for flag in SWITCHES}, "All four": SWITCHES}
if torch.backends.cpu.get_cpu_capability() == "AVX512":
    # Beside the first two rows, this one shows whether `auto` chose well.
    VARIANTS["`--cpu-matmul=onednn`"] = ["--cpu-matmul=onednn"]


def stock_layers(name: str, flags: list[str]) -> Contestant:
    return Contestant(name, [*launch(RANKS, *flags, gpu=False), program("muster-bench-stock")])


def gpt2(workload: Workload, folder: Path, rounds: int) -> Iterator[Contestant]:
    flags = workload.write(folder, RANKS)
    help_flag = f"--help-from={program('muster-bench-help.so')}"
    alike = [
        *(muster(variant, RANKS, *switches) for variant, switches in VARIANTS.items()),
        peer("Accelerate", RANKS, "ddp"),
        peer("Accelerate with Muster's kernels and allocator", RANKS, "ddp", help_flag),
        muster("Muster, FSDP", RANKS, "--use-fsdp"),
        peer("FSDP2 with Muster's kernels and allocator", RANKS, "fsdp2", help_flag),
    ]
    clipping = [muster("Muster, clipping", RANKS, "--gradient-clipping=0.01")]
    for group in (alike, clipping):
        take_turns(group, flags, folder, rounds)
        yield from group


def measure(rounds: int) -> None:
    columns: dict[str, dict[str, str]] = defaultdict(dict)
    try:
        with tempfile.TemporaryDirectory() as name:
            for workload in (LARGE, SMALL):
                for each in gpt2(workload, Path(name), rounds):
                    columns[f"GPT-2 {workload.name}"][each.name] = spread(each.step_seconds)
            stock = [stock_layers(*variant) for variant in VARIANTS.items()]
            take_turns(stock, [], Path(name), rounds)
            columns["Stock layers"] = {each.name: spread(each.step_seconds) for each in stock}
    finally:
        cells = list(columns.values())
        rows = [[row, *(c.get(row, "") for c in cells)] for first in cells[:1] for row in first]
        print_table(["Seconds a step", *columns], rows)
