"""What the benchmarks share: how jobs are started, and how results are shown."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

Command = list[str]

#: A benchmark that takes longer than this has hung.
TIMEOUT_SECONDS = 1800


def program(name: str) -> str:
    return str(Path(os.environ["MUSTER_BIN_DIR"]) / name)


def launch(ranks: int, *flags: str, gpu: bool) -> Command:
    """The peers start this way too, so that all get the same share of the cores."""
    device = "--backend=nccl" if gpu else "--cpu"
    return [program("muster"), "launch", "--num-processes", str(ranks), device, *flags]


def muster_train(ranks: int, *flags: str, gpu: bool = False) -> Command:
    return [*launch(ranks, *flags, gpu=gpu), program("muster-train")]


def python_peer(ranks: int, module: str, *variables: str, gpu: bool = False) -> Command:
    # Gloo would otherwise listen on the address of the machine's name.
    python = ["env", "GLOO_SOCKET_IFNAME=lo", *variables, sys.executable]
    return [*launch(ranks, gpu=gpu), *python, "-m", f"benchmarks.{module}"]


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    name, family, model = (
        next(iter(re.findall(rf"^{key}\s*: (.*)", cpuinfo, re.MULTILINE)), "unknown")
        for key in ("model name", "cpu family", "model")
    )
    print(f"\n{len(os.sched_getaffinity(0))} cores of {name}, family {family}, model {model}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")
