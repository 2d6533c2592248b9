"""Fine-tunes SmolLM2 on chats with LoRA, beside TRL on Accelerate."""

import json
import random
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.common import TIMEOUT_SECONDS, Command, muster_train, python_peer
from benchmarks.memory import samples
from benchmarks.results import Comparison
from benchmarks.training import KEEP_MEMORY

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANKS = 2
BATCH_SIZE = 4
STEPS = 6


def write_chats(file: Path, count: int) -> None:
    """The answers are paragraphs of Python's language reference."""
    answers = [
        (topic, " ".join(paragraph.split()))
        for topic, text in sorted(topics.items())
        for paragraph in text.split("\n\n")
        if paragraph[:1].isalpha() and 100 < len(paragraph) < 700
    ]
    with file.open("w") as stream:
        for topic, answer in random.Random(0).sample(answers, count):
            turns = {"user": f"Tell me about {topic} in Python.", "assistant": answer}
            chat = [{"role": role, "content": content} for role, content in turns.items()]
            print(json.dumps({"messages": chat}), file=stream)


def common_flags(folder: Path, steps: int) -> Command:
    write_chats(data := folder / "chats.jsonl", steps * RANKS * BATCH_SIZE)
    return ["--model", MODEL, "--data", str(data), "--batch-size", str(BATCH_SIZE), "--lr", "1e-4"]


def like_trl(*launcher: str) -> Command:
    """With the decay and the clipping that the peer has."""
    flags = ["--no-shuffle", "--weight-decay", "0.01", "--max-grad-norm", "1"]
    return [*muster_train(RANKS, *launcher), *flags]


def new_adapter(folder: Path) -> Command:
    """Both sides start from it."""
    flags = ["--model", MODEL, "--lora-rank", "8", "--steps", "0", "--output", str(folder)]
    subprocess.run(
        [*muster_train(1), *flags], check=True, capture_output=True, timeout=TIMEOUT_SECONDS
    )
    return ["--adapter", str(folder)]


def steps_in(metrics: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in metrics.read_text().splitlines()]


@dataclass
class Tuner:
    command: Command
    seconds: list[float] = field(default_factory=list)
    peak_gib: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)

    def run(self, flags: Command, folder: Path) -> None:
        (metrics := folder / "metrics.jsonl").write_text("")
        peak = 0.0
        for mib in samples(
            [*self.command, *flags, "--metrics", str(metrics)], folder / "output", with_files=True
        ):
            peak = max(peak, mib)
            time.sleep(0.2)  # A sample takes time from the ranks.
        steps = steps_in(metrics)
        self.seconds.append(sum(step["seconds"] for step in steps[1:]))
        self.peak_gib.append(peak / 1024)
        self.losses = [step["loss"] for step in steps]


def measure(rounds: int) -> list[Comparison]:
    recomputing = ["--use-fsdp", "--activation-checkpointing", "true"]
    pairs = {
        "LoRA": (
            Tuner(python_peer(RANKS, "peer_trl", *KEEP_MEMORY)),
            Tuner(like_trl("--use-fsdp")),
        ),
        "LoRA, recomputing": (
            Tuner([*python_peer(RANKS, "peer_trl"), "--recompute"]),
            Tuner(like_trl(*recomputing)),
        ),
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = [*common_flags(folder, STEPS), *new_adapter(folder / "adapter")]
        for _ in range(rounds):
            for pair in pairs.values():
                for tuner in pair:
                    tuner.run(flags, folder)
    comparisons = []
    for name, (peer, own) in pairs.items():
        gap = max(abs(a - b) for a, b in zip(peer.losses, own.losses, strict=True))
        print(f"{name}: the losses differ by at most {gap:.1e}.")
        if not gap <= 1e-3:
            raise SystemExit("That is too much for the same training.")
        comparisons += [
            Comparison(f"{name}, {STEPS - 1} steps", "s", "TRL", peer.seconds, own.seconds, 1.5),
            Comparison(f"{name}, peak memory", "GiB", "TRL", peer.peak_gib, own.peak_gib, 1 / 0.6),
        ]
    return comparisons
