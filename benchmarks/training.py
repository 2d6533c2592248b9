"""Programs that take turns to train the same model on the same data."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedModel

from benchmarks.common import TIMEOUT_SECONDS, Command, muster_train, python_peer

WARM_UP_STEPS = 2
#: A faster step counts only if it computes the same thing.
LOSS_TOLERANCE = {"no": 1e-4, "bf16": 2e-2}
#: So few that the loss falls quickly, and a side that does not learn stands out.
TOKENS_USED = 64
#: Tells glibc to keep freed memory, as Muster's allocator does.
KEEP_MEMORY = ("MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**40}")


@dataclass(frozen=True)
class Workload:
    name: str
    config: dict[str, int]
    #: Rows for each rank.
    batch_size: int
    #: Those that are timed, in each round.
    steps: int
    length: int = 128

    def gpt2_config(self) -> GPT2Config:
        config = GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **self.config)
        config.bos_token_id = config.eos_token_id = None
        return config

    def make_model(self) -> PreTrainedModel:
        return GPT2LMHeadModel(self.gpt2_config())

    def step_flop(self) -> int:
        """Of one rank's linear layers: three products for each, and none of attention's."""
        config = self.gpt2_config()
        weights: int = (12 * config.n_layer * config.n_embd + config.vocab_size) * config.n_embd
        return 6 * weights * self.batch_size * self.length

    def write(self, folder: Path, ranks: int) -> Command:
        """Returns the flags that name what it has written."""
        torch.manual_seed(0)
        self.make_model().save_pretrained(folder / "model")
        rows = (WARM_UP_STEPS + self.steps) * ranks * self.batch_size
        ids = torch.randint(TOKENS_USED, (rows, self.length))
        save_file({"input_ids": ids}, folder / "data.safetensors")
        return [
            *["--model", str(folder / "model"), "--data", str(folder / "data.safetensors")],
            *["--batch-size", str(self.batch_size), "--lr", "1e-4"],
            *["--steps", str(WARM_UP_STEPS + self.steps)],
        ]


LARGE = Workload("124M", {}, batch_size=2, steps=4)
SMALL = Workload(
    "small", {"n_layer": 4, "n_embd": 256, "n_head": 4, "vocab_size": 256}, batch_size=8, steps=15
)


@dataclass
class Contestant:
    name: str
    command: Command
    #: How many unconnected copies run at once. Their losses are not those of the others.
    copies: int = 1
    #: These two have a value for each round.
    step_seconds: list[float] = field(default_factory=list)
    start_seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)

    def run(self, flags: Command, folder: Path) -> None:
        files = [folder / f"metrics-{copy}.jsonl" for copy in range(self.copies)]
        for file in files:
            file.write_text("")
        start = time.perf_counter()
        jobs = [
            subprocess.Popen(
                [*self.command, *flags, "--metrics", str(file)], stdout=subprocess.DEVNULL
            )
            for file in files
        ]
        try:
            while jobs[0].poll() is None and files[0].stat().st_size == 0:
                if time.perf_counter() - start > TIMEOUT_SECONDS:
                    raise subprocess.TimeoutExpired(self.command, TIMEOUT_SECONDS)
                time.sleep(0.005)
            self.start_seconds.append(time.perf_counter() - start)
            for job in jobs:
                if job.wait(TIMEOUT_SECONDS) != 0:
                    raise subprocess.CalledProcessError(job.returncode, job.args)
        finally:
            for job in jobs:
                job.terminate()
        runs = [[json.loads(line) for line in file.read_text().splitlines()] for file in files]
        timed = [step["seconds"] for steps in runs for step in steps[WARM_UP_STEPS:]]
        self.step_seconds.append(statistics.median(timed))
        self.losses += [step["loss"] for step in runs[0]]


def muster(name: str, ranks: int, *flags: str, gpu: bool = False) -> Contestant:
    return Contestant(name, [*muster_train(ranks, *flags, gpu=gpu), "--no-shuffle"])


def peer(name: str, ranks: int, *arguments: str, gpu: bool = False) -> Contestant:
    return Contestant(name, [*python_peer(ranks, "peer_step", gpu=gpu), *arguments])


def tuned_peer(name: str, ranks: int, *arguments: str, gpu: bool = False) -> Contestant:
    return Contestant(name, [*python_peer(ranks, "peer_step", *KEEP_MEMORY, gpu=gpu), *arguments])


def take_turns(
    contestants: Sequence[Contestant],
    flags: Command,
    folder: Path,
    rounds: int,
    precision: str = "no",
    in_bf16: Sequence[Contestant] = (),
) -> None:
    """Fails unless their losses agree. Those `in_bf16` are held to the first, at that precision."""
    for turn in range(1, rounds + 1):
        for contestant in [*contestants, *in_bf16]:
            contestant.run(flags, folder)
            seconds = contestant.step_seconds[-1]
            print(f"round {turn}: {contestant.name}: {seconds:.3g} s", file=sys.stderr)
    require_same_losses(contestants, precision)
    if in_bf16:
        require_same_losses([contestants[0], *in_bf16], "bf16")


def require_same_losses(contestants: Sequence[Contestant], precision: str) -> None:
    joined = [each.losses for each in contestants if each.copies == 1]
    losses = torch.tensor(joined, dtype=torch.float64)
    gap, allowed = (losses - losses[0]).abs().max().item(), LOSS_TOLERANCE[precision]
    message = f"The losses differ by at most {gap:.1e} (allowed: {allowed:.0e})."
    if not gap <= allowed:
        raise SystemExit(message)
    if precision != "no" and losses[0].max() - losses[0].min() < 10 * allowed:
        raise SystemExit("The loss changes too little for that to mean anything.")
    print(message)
