"""How fast each library multiplies the matrices of a training step, and what a core could do."""

import subprocess

from benchmarks.common import TIMEOUT_SECONDS, print_table, program


def run(*arguments: str) -> str:
    command = [
        "env",
        "MUSTER_CPU=true",
        "OMP_NUM_THREADS=1",
        program("muster-bench-products"),
        *arguments,
    ]
    return subprocess.check_output(command, text=True, timeout=TIMEOUT_SECONDS)


def peak_flops() -> float:
    """Of one core, in float32: multiply-adds on registers, with nothing to load."""
    return float(run("peak"))


def measure() -> None:
    header, *rows = (line.split("\t") for line in run().splitlines())
    print_table(header, rows)
    print(f"\nGFLOP/s of one thread. Its peak is {peak_flops() / 1e9:.0f}.")
