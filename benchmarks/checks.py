"""Measures what the checks against hangs cost in a step of GPT-2 124M."""

import subprocess

from benchmarks.common import TIMEOUT_SECONDS, launch, print_table, program

RANKS = 2


def measure() -> None:
    rows = []
    for backend in ("shm", "mpi"):
        for strategy, flags in (("DDP", []), ("FSDP", ["--use-fsdp"])):
            command = launch(RANKS, f"--backend={backend}", *flags, gpu=False)
            command += [program("muster-bench-checks"), f"{backend}, {strategy}"]
            line = subprocess.check_output(command, text=True, timeout=TIMEOUT_SECONDS)
            rows.append(line.strip("| \n").split(" | "))
    print_table(["", "Collectives in a step", "Microseconds each", "Share of the step"], rows)
