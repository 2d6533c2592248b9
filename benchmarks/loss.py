"""Peak memory of a step whose logits are far larger than the rest of the model."""

import dataclasses
import tempfile
from pathlib import Path

from benchmarks.memory import watch
from benchmarks.results import Comparison
from benchmarks.training import SMALL, Contestant, muster, peer

#: 4,096 tokens, whose float32 logits take 1,563 MiB.
WORKLOAD = dataclasses.replace(
    SMALL,
    config={"n_layer": 1, "n_embd": 64, "n_head": 1, "vocab_size": 100_000},
    batch_size=32,
    steps=1,
)
TARGET_GIB = 780 / 1024


def measure() -> list[Comparison]:
    with tempfile.TemporaryDirectory() as name:
        flags = [*WORKLOAD.write(Path(name), 1), "--metrics", str(Path(name) / "metrics")]

        def peak_gib(contestant: Contestant) -> list[float]:
            return [watch([*contestant.command, *flags]).with_mapped_files_bytes / 2**30]

        theirs, ours = peak_gib(peer("Accelerate", 1, "ddp")), peak_gib(muster("Muster", 1))
    title = "A step on 100,000 words, peak memory"
    return [Comparison(title, "GiB", "Accelerate", theirs, ours, theirs[0] / TARGET_GIB)]
