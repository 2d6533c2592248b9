"""Times GPT-2 from torch.export beside the one in C++, and how the interpreter's own cost grows."""

import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file
from transformers import GPT2LMHeadModel

from apps.examples.export import export, without_python_state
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


def measure(rounds: int) -> list[Comparison]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        written, exported = pair = both_forms(LARGE, folder, RANKS, "--use-fsdp")
        take_turns(pair, [], folder, rounds)
        theirs, ours = ([max(samples(each.command, folder / "output")) / 1024] for each in pair)
        few, many = (both_forms(narrow(layers), folder / str(layers), 1)[1] for layers in (8, 80))
        for contestant in (few, many):
            take_turns([contestant], [], folder, rounds)
    tenfold = "Ten times 8 layers"
    starts, steps = ([10 * x for x in each] for each in (few.start_seconds, few.step_seconds))
    return [
        Comparison(
            "124M step, exported", "s", "C++", written.step_seconds, exported.step_seconds, 0.95
        ),
        Comparison("124M, exported, peak memory", "GiB", "C++", theirs, ours, 1),
        Comparison(
            "80 narrow layers, to the first step", "s", tenfold, starts, many.start_seconds, 1
        ),
        Comparison("80 narrow layers, a step", "s", tenfold, steps, many.step_seconds, 1),
    ]
