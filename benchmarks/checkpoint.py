"""Times checkpoints of GPT-2 124M with AdamW under Muster and torch.distributed.checkpoint."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import TIMEOUT_SECONDS, launch, print_table, program, python_peer

#: Weights and two moments.
STATE_BYTES = 3 * 4 * 124_439_808
OPERATIONS = ("save", "stall", "load")


def plain_write_seconds(path: Path) -> float:
    """What the disk takes for as many bytes, written and synced by one process."""
    block = os.urandom(8 << 20)
    start = time.perf_counter()
    with path.open("wb", buffering=0) as file:
        for _ in range(STATE_BYTES // len(block)):
            file.write(block)
        os.fsync(file.fileno())
    seconds = time.perf_counter() - start
    path.unlink()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench checkpoint", description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--folder", help="a place on the disk to measure")
    parser.add_argument("--rounds", type=int, default=2, help="turns that each side takes")
    parser.add_argument("--saves", type=int, default=3, help="timed saves in each turn")
    arguments = parser.parse_args()
    commands = {
        "torch.distributed.checkpoint": python_peer(arguments.ranks, "peer_checkpoint"),
        "Muster": [
            *launch(arguments.ranks, "--use-fsdp", gpu=False),
            program("muster-bench-checkpoint"),
        ],
    }
    results: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
    plain = []
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for turn in range(1, arguments.rounds + 1):
            for name, command in commands.items():
                print(f"round {turn}: {name}", file=sys.stderr)
                whole = [*command, f"{folder}/checkpoints", str(arguments.saves + 1)]
                lines = subprocess.check_output(whole, timeout=TIMEOUT_SECONDS).splitlines()
                # The first makes the buffers.
                results[name] += [json.loads(line) for line in lines[1:]]
            plain.append(plain_write_seconds(Path(folder) / "plain"))

    def cell(name: str, operation: str) -> str:
        times = [result[operation] for result in results[name]]
        return f"{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})"

    print_table(
        ["Median seconds", "Blocking save", "Stall of an asynchronous one", "Load"],
        [[name, *(cell(name, operation) for operation in OPERATIONS)] for name in commands],
    )
    print(f"\nA plain write and sync of as many bytes takes {statistics.median(plain):.2f} s.")


if __name__ == "__main__":
    main()
