"""Times GPT-2 from torch.export beside the one in C++, and how the interpreter's own cost grows."""

import json
import subprocess
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import GPT2LMHeadModel

from apps.examples.export import export, without_python_state
from benchmarks.common import TIMEOUT_SECONDS, Command, launch, program
from benchmarks.memory import samples
from benchmarks.results import Comparison
from benchmarks.scaling import narrow
from benchmarks.training import LARGE, Contestant, Workload, muster, take_turns

RANKS = 2


def both_forms(workload: Workload, folder: Path, ranks: int, *flags: str) -> list[Contestant]:
    own = workload.write(folder, ranks)
    ids = load_file(folder / "data.safetensors")["input_ids"]
    file, data = folder / "model.pt2", folder / "labelled.safetensors"
    save_file({"input_ids": ids, "labels": ids.clone()}, data)
    model = without_python_state(GPT2LMHeadModel.from_pretrained(folder / "model"))
    export(model, {"input_ids": ids[:2].clone(), "labels": ids[:2].clone()}, file)
    written, exported = muster("C++", ranks, *flags), muster("Exported", ranks, *flags)
    written.command += own
    exported.command += [*own, "--model", str(file), "--data", str(data)]
    return [written, exported]


def forward_passes(layers: int, folder: Path) -> Command:
    """Over so little data that the time is the interpreter's and the dispatcher's."""
    file, data = folder / f"{layers}.pt2", folder / "short.safetensors"
    ids = torch.zeros(600, 4, dtype=torch.long)
    save_file({"input_ids": ids}, data)
    export(without_python_state(narrow(layers).make_model()), {"input_ids": ids[:2].clone()}, file)
    flags = ["--model", str(file), "--input", str(data), "--batch-size", "2"]
    return [*launch(1, gpu=False), program("muster-infer"), *flags]


def seconds_of(command: Command, folder: Path) -> float:
    metrics = folder / "metrics.json"
    subprocess.run(
        [*command, "--metrics", metrics], check=True, capture_output=True, timeout=TIMEOUT_SECONDS
    )
    return float(json.loads(metrics.read_text())["seconds"])


def measure(rounds: int) -> list[Comparison]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        written, exported = pair = both_forms(LARGE, folder, RANKS, "--use-fsdp")
        take_turns(pair, [], folder, rounds)
        theirs, ours = ([max(samples(each.command, folder / "output")) / 1024] for each in pair)
        few, many = (both_forms(narrow(layers), folder / str(layers), 1)[1] for layers in (8, 80))
        for contestant in (few, many):
            take_turns([contestant], [], folder, rounds)
        commands = [forward_passes(layers, folder) for layers in (8, 80)]
        passes = [[seconds_of(command, folder) for command in commands] for _ in range(rounds)]
    tenfold = "Ten times 8 layers"
    starts = [10 * seconds for seconds in few.start_seconds]
    short, long = [10 * pair[0] for pair in passes], [pair[1] for pair in passes]
    return [
        Comparison(
            "124M step, exported", "s", "C++", written.step_seconds, exported.step_seconds, 0.95
        ),
        Comparison("124M, exported, peak memory", "GiB", "C++", theirs, ours, 1),
        Comparison(
            "80 narrow layers, to the first step", "s", tenfold, starts, many.start_seconds, 1
        ),
        Comparison("80 narrow layers, forward passes", "s", tenfold, short, long, 1),
    ]
