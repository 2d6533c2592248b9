"""Shows how a step's time and memory grow with ten times the layers, the tensors or the ranks."""

import dataclasses
import statistics
import tempfile
from pathlib import Path

from benchmarks.common import print_table
from benchmarks.memory import samples
from benchmarks.training import SMALL, Workload, muster, take_turns

BASE = dataclasses.replace(SMALL, steps=4)


def narrow(layers: int) -> Workload:
    """So little arithmetic that what remains is the cost of having tensors."""
    config = {"n_layer": layers, "n_embd": 8, "n_head": 1, "vocab_size": 256}
    return dataclasses.replace(BASE, config=config, batch_size=1, length=8)


CASES = {
    "Small, 2 ranks": (BASE, 2),
    "40 layers": (dataclasses.replace(BASE, config={**BASE.config, "n_layer": 40}), 2),
    "20 ranks": (BASE, 20),
    "484 tiny tensors": (narrow(40), 2),
    "4,804 tiny tensors": (narrow(400), 2),
}


def measure(rounds: int) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for case, (workload, ranks) in CASES.items():
            flags = workload.write(folder, ranks)
            pair = [muster(f"{case}, DDP", ranks), muster(f"{case}, FSDP", ranks, "--use-fsdp")]
            take_turns(pair, flags, folder, rounds)
            row = [case]
            for contestant in pair:
                peak = max(samples([*contestant.command, *flags], folder / "output")) / ranks
                row += [f"{statistics.median(contestant.step_seconds):#.3g}", f"{peak:.0f}"]
            rows.append(row)
    print_table(["", "DDP, seconds", "MiB a rank", "FSDP, seconds", "MiB a rank"], rows)
