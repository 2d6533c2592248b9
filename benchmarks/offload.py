"""GPT-2 774M generates within a budget of a quarter of its size, under Muster and Accelerate."""

import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import GPT2Config

from benchmarks.common import TIMEOUT_SECONDS, Command, muster_train, print_table, program
from benchmarks.memory import watch
from benchmarks.results import Comparison

MIB = 2**20
BUDGET = 700 * MIB
#: The limit on data also has to hold the libraries' own data, thread stacks and activations.
DATA_LIMIT = BUDGET + 200 * MIB
PROMPT_TOKENS = 8
NEW_TOKENS = 16
LARGE = {"n_layer": 36, "n_embd": 1280, "n_head": 20}
REHEARSAL = {"n_layer": 24, "n_embd": 256, "n_head": 4, "vocab_size": 256}


@dataclass(frozen=True)
class Run:
    seconds_per_token: float
    peak_bytes: int
    tokens: list[int]


def draw_model(folder: Path, config: GPT2Config) -> Path:
    # With the usual, smaller weights, a random model would only repeat its last token.
    config.initializer_range = 0.05
    config.bos_token_id = config.eos_token_id = None
    config.save_pretrained(folder)
    draw = [*muster_train(1), "--steps", "0", "--model", str(folder), "--output", str(folder)]
    subprocess.run(draw, check=True, stdout=sys.stderr, timeout=TIMEOUT_SECONDS)
    return folder


def with_data_limit(command: Command) -> Command:
    return ["sh", "-c", f'ulimit -d {DATA_LIMIT // 1024} && exec "$@"', "sh", *command]


class Generation:
    """One prompt, for any program that takes muster-infer's flags."""

    def __init__(self, folder: Path, gpu: bool = False) -> None:
        self.gpu = gpu
        self.input, self.output = folder / "input.safetensors", folder / "output.safetensors"
        self.metrics = folder / "metrics.json"
        save_file({"input_ids": torch.arange(1, PROMPT_TOKENS + 1)[None]}, self.input)

    def command(self, start: Command, model: Path, budget: int) -> Command:
        budgets = f"0={budget // MIB}MiB,cpu=8GiB" if self.gpu else f"cpu={budget // MIB}MiB"
        return [
            *([] if self.gpu else ["env", "CUDA_VISIBLE_DEVICES="]),
            *[*start, "--model", str(model)],
            *["--input", str(self.input), "--output", str(self.output)],
            *["--metrics", str(self.metrics), "--max-new-tokens", str(NEW_TOKENS)],
            *["--device-map", "auto", "--max-memory", budgets],
        ]

    def run(self, start: Command, model: Path, budget: int = BUDGET) -> Run:
        usage = watch(self.command(start, model, budget))
        metrics = json.loads(self.metrics.read_text())
        return Run(
            metrics["seconds"] / metrics["new_tokens"],
            usage.with_mapped_files_bytes,
            load_file(self.output)["sequences"][0, PROMPT_TOKENS:].tolist(),
        )


def measure(rounds: int) -> list[Comparison]:
    muster = [program("muster-infer")]
    contestants = {
        "Accelerate": [sys.executable, "-m", "benchmarks.peer_offload"],
        "Muster": muster,
        f"Muster, data limited to {DATA_LIMIT // MIB} MiB": with_data_limit(muster),
    }

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        large = draw_model(folder / "large", GPT2Config(**LARGE))
        tiny = draw_model(folder / "tiny", GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=99))
        size = (large / "model.safetensors").stat().st_size
        generation = Generation(folder)
        # This also brings the whole file into the system's cache.
        resident = generation.run(muster, large, budget=2 * size)
        too_large = generation.command(with_data_limit(muster), large, budget=2 * size)
        control = subprocess.run(too_large, capture_output=True, timeout=TIMEOUT_SECONDS)
        idle = {name: generation.run(start, tiny).peak_bytes for name, start in contestants.items()}
        runs: dict[str, list[Run]] = {name: [] for name in contestants}
        for _ in range(rounds):
            for name, start in contestants.items():
                runs[name].append(generation.run(start, large))

    runs["Muster, all in memory"], idle["Muster, all in memory"] = [resident], idle["Muster"]
    seconds = {name: statistics.median(r.seconds_per_token for r in runs[name]) for name in runs}
    peaks = {name: max(run.peak_bytes for run in runs[name]) for name in runs}
    print_table(
        ["", "Seconds a token", "Peak MiB", "Above a tiny model"],
        [
            [
                name,
                f"{seconds[name]:.3f}",
                f"{peaks[name] / MIB:.0f}",
                f"{(peaks[name] - idle[name]) / MIB:.0f}",
            ]
            for name in runs
        ],
    )
    print(f"\nThe model has {size // MIB} MiB, and the budget is {BUDGET // MIB} MiB.")
    print("Memory is the peak resident size, with mapped files.")

    checks = {
        "all give the same tokens": all(
            run.tokens == resident.tokens for name in runs for run in runs[name]
        ),
        "the tokens vary": len(set(resident.tokens)) > 1,
        "Muster stays within the budget": all(
            peaks[name] - idle[name] <= BUDGET for name in contestants if name != "Accelerate"
        ),
        "the limit on data stops a model that is all in memory": control.returncode == 1
        and b"memory" in control.stderr,
    }
    if broken := [claim for claim, holds in checks.items() if not holds]:
        raise SystemExit(f"It is not true that {'; or that '.join(broken)}.")
    sides = runs["Accelerate"], runs["Muster"]
    theirs, ours = ([run.seconds_per_token for run in side] for side in sides)
    their_peaks, our_peaks = ([run.peak_bytes / 2**30 for run in side] for side in sides)
    return [
        Comparison("774M from disk, a token", "s", "Accelerate", theirs, ours, 1.5),
        Comparison("774M from disk, peak memory", "GiB", "Accelerate", their_peaks, our_peaks, 1),
    ]


def measure_on_gpu(rounds: int, rehearse: bool) -> list[Comparison]:
    """The GPU has the budget, and the rest is in the CPU's memory."""
    peer = [sys.executable, "-m", "benchmarks.peer_offload"]
    config, budget = (REHEARSAL, 40 * MIB) if rehearse else (LARGE, BUDGET)
    with tempfile.TemporaryDirectory() as name:
        model = draw_model(Path(name) / "large", GPT2Config(**config))
        generation = Generation(Path(name), gpu=not rehearse)
        turns = [
            [generation.run(start, model, budget) for start in (peer, [program("muster-infer")])]
            for _ in range(rounds)
        ]
    if any(first.tokens != second.tokens for first, second in turns):
        raise SystemExit("Muster and Accelerate give different tokens.")
    theirs, ours = ([run.seconds_per_token for run in side] for side in zip(*turns, strict=True))
    if rehearse:
        return [Comparison("Rehearsal on the CPU, a token", "s", "Accelerate", theirs, ours)]
    return [Comparison("774M with CPU offload, a token", "s", "Accelerate", theirs, ours, 2)]
