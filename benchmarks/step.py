"""Times a training step of GPT-2 124M under Muster, Accelerate and PyTorch's FSDP2."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.common import TIMEOUT_SECONDS, Command, muster_train, print_table, python_peer

WARM_UP_STEPS = 2
#: A faster step counts only if it computes the same thing.
LOSS_TOLERANCE = 1e-4


@dataclass
class Contestant:
    name: str
    command: Command
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)

    def run(self, flags: Command, metrics: Path) -> None:
        command = [*self.command, *flags, "--metrics", str(metrics)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=TIMEOUT_SECONDS)
        steps = [json.loads(line) for line in metrics.read_text().splitlines()]
        self.seconds += [step["seconds"] for step in steps[WARM_UP_STEPS:]]
        self.losses += [step["loss"] for step in steps]

    def row(self, reference: "Contestant") -> list[str]:
        low, median, high = statistics.quantiles(self.seconds, n=4)
        ratio = statistics.median(reference.seconds) / median
        return [self.name, f"{median:#.3g}", f"{low:#.3g} to {high:#.3g}", f"{ratio:.2f}"]


def write_inputs(folder: Path, rows: int, length: int) -> None:
    torch.manual_seed(0)
    config = GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    GPT2LMHeadModel(config).save_pretrained(folder / "model")
    ids = torch.randint(config.vocab_size, (rows, length))
    save_file({"input_ids": ids}, folder / "data.safetensors")


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench step", description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="one GPU for each rank")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=2, help="rows per rank")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each round")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contestant takes")
    arguments = parser.parse_args()
    ranks, steps = arguments.ranks, WARM_UP_STEPS + arguments.steps

    def peer(name: str, strategy: str) -> Contestant:
        return Contestant(name, [*python_peer(ranks, "peer_step", gpu=arguments.gpu), strategy])

    def muster(name: str, *flags: str) -> Contestant:
        return Contestant(name, [*muster_train(ranks, *flags, gpu=arguments.gpu), "--no-shuffle"])

    reference = peer("Accelerate DDP", "ddp")
    contestants = [
        reference,
        peer("PyTorch FSDP2", "fsdp2"),
        muster("Muster DDP"),
        muster("Muster FSDP", "--use-fsdp"),
    ]
    if not arguments.gpu:
        contestants += [
            muster("Muster DDP, MPI", "--backend=mpi"),
            muster("Muster FSDP, MPI", "--backend=mpi", "--use-fsdp"),
        ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder, steps * ranks * arguments.batch_size, arguments.length)
        flags = ["--model", str(folder / "model"), "--data", str(folder / "data.safetensors")]
        flags += ["--batch-size", str(arguments.batch_size), "--lr", "1e-4"]
        for turn in range(1, arguments.rounds + 1):
            for contestant in contestants:
                print(f"round {turn}: {contestant.name}", file=sys.stderr)
                contestant.run(flags, folder / "metrics.jsonl")

    print_table(
        ["", "Median seconds", "Quartiles", f"Speed against {reference.name}"],
        [contestant.row(reference) for contestant in contestants],
    )
    if arguments.gpu:
        print(f"\nOn {torch.cuda.get_device_name()}.")
    losses = torch.tensor([contestant.losses for contestant in contestants], dtype=torch.float64)
    gap = (losses - losses[0]).abs().max().item()
    print(f"\nThe losses differ by at most {gap:.1e} (allowed: {LOSS_TOLERANCE:.0e}).")
    return 0 if gap <= LOSS_TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
