"""Shows what each of Muster's speed-ups contributes, and what Accelerate gains from the same."""

import tempfile
from pathlib import Path

from benchmarks.common import launch, print_table, program
from benchmarks.results import spread
from benchmarks.training import LARGE, SMALL, Contestant, muster, peer, take_turns

RANKS = 2
SWITCHES = ["--cpu-matmul=libtorch", "--cpu-allocator-cache=false", "--fused-optimizer=false"]
SWITCHES += ["--backend=mpi"]
VARIANTS = {"Muster": [], **{f"`{flag}`": [flag] for flag in SWITCHES}, "All four": SWITCHES}


def stock_layers(name: str, flags: list[str]) -> Contestant:
    return Contestant(name, [*launch(RANKS, *flags, gpu=False), program("muster-bench-stock")])


def measure(rounds: int) -> None:
    columns: dict[str, list[Contestant]] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for workload in (LARGE, SMALL):
            flags = workload.write(folder, RANKS)
            column = [muster(variant, RANKS, *switches) for variant, switches in VARIANTS.items()]
            help_flag = f"--help-from={program('muster-bench-help.so')}"
            column += [
                peer("Accelerate", RANKS, "ddp"),
                peer("Accelerate with Muster's products and allocator", RANKS, "ddp", help_flag),
                muster("Muster, FSDP", RANKS, "--use-fsdp"),
                peer("FSDP2 with Muster's products and allocator", RANKS, "fsdp2", help_flag),
            ]
            take_turns(column, flags, folder, rounds)
            clipping = [muster("Muster, clipping", RANKS, "--gradient-clipping=0.01")]
            take_turns(clipping, flags, folder, rounds)
            halves = [
                muster("Muster, bf16", RANKS, "--mixed-precision=bf16"),
                peer("Accelerate, bf16", RANKS, "ddp", "--mixed-precision=bf16"),
            ]
            take_turns(halves, flags, folder, rounds, "bf16")
            columns[f"GPT-2 {workload.name}"] = column + clipping + halves
        columns["Stock layers"] = [stock_layers(*variant) for variant in VARIANTS.items()]
        take_turns(columns["Stock layers"], [], folder, rounds)

    cells = [
        {each.name: spread(each.step_seconds) for each in column} for column in columns.values()
    ]
    print_table(
        ["Seconds a step", *columns],
        [[row, *(column.get(row, "") for column in cells)] for row in cells[0]],
    )
