"""Times checkpoints of GPT-2 124M with AdamW under Muster and torch.distributed.checkpoint."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.common import TIMEOUT_SECONDS, launch, program, python_peer
from benchmarks.results import Comparison

#: Weights and two moments.
STATE_BYTES = 3 * 4 * 124_439_808
RANKS = 2
#: Timed ones, in each round.
SAVES = 3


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


def measure(rounds: int) -> list[Comparison]:
    """It measures the disk of the temporary folder, which TMPDIR chooses."""
    commands = {
        "PyTorch": python_peer(RANKS, "peer_checkpoint"),
        "Muster": [*launch(RANKS, "--use-fsdp", gpu=False), program("muster-bench-checkpoint")],
    }
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    plain = []
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(1, rounds + 1):
            for name, command in commands.items():
                print(f"round {turn}: {name}", file=sys.stderr)
                whole = [*command, f"{folder}/checkpoints", str(SAVES + 1)]
                lines = subprocess.check_output(whole, timeout=TIMEOUT_SECONDS).splitlines()
                # The first makes the buffers.
                timed = [json.loads(line) for line in lines[1:]]
                for operation in timed[0]:
                    times[name, operation].append(statistics.median(s[operation] for s in timed))
            plain.append(plain_write_seconds(Path(folder) / "plain"))

    def compare(name: str, operation: str, target: float | None) -> Comparison:
        sides = times["PyTorch", operation], times["Muster", operation]
        return Comparison(f"124M checkpoint, {name}", "s", "PyTorch", *sides, target)

    saves, stalls = times["Muster", "save"], times["Muster", "stall"]
    return [
        compare("save", "save", 2),
        compare("load", "load", 2),
        compare("asynchronous stall", "stall", None),
        Comparison("The same stall", "s", "a blocking save", saves, stalls, 4),
        Comparison("The same save", "s", "a plain write and sync", plain, saves),
    ]
