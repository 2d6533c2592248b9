"""Times reductions of float32 between two ranks in Muster's shared memory, Gloo and Open MPI."""

import json
import subprocess
import sys
from collections import defaultdict

from benchmarks.common import TIMEOUT_SECONDS, launch, program, python_peer
from benchmarks.results import Comparison

RANKS = 2
TARGETS = {"Gloo": 10, "Open MPI": 3}


def measure(rounds: int) -> list[Comparison]:
    own = program("muster-bench-collectives")
    commands = {
        "Gloo": python_peer(RANKS, "peer_collectives"),
        "Open MPI": [*launch(RANKS, "--backend=mpi", gpu=False), own, "mpi"],
        "Muster": [*launch(RANKS, "--backend=shm", gpu=False), own, "muster"],
    }
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for turn in range(1, rounds + 1):
        for name, command in commands.items():
            print(f"round {turn}: {name}", file=sys.stderr)
            for line in subprocess.check_output(command, timeout=TIMEOUT_SECONDS).splitlines():
                result = json.loads(line)
                times[f"{result['call']}, {result['mib']} MiB"][name].append(
                    result["seconds"] * 1e3
                )
    return [
        Comparison(case, "ms", peer, sides[peer], sides["Muster"], target)
        for case, sides in times.items()
        for peer, target in TARGETS.items()
    ]
