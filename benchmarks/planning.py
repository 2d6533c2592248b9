"""Holds the peaks that muster plan predicts against those of real runs, and times the planner."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from benchmarks.common import TIMEOUT_SECONDS, Command, print_table, program
from benchmarks.memory import samples_by_process
from benchmarks.tensor_parallel import llama

MIB = 2**20
MOST_ERROR = 0.1
STEPS = 3
MODELS: dict[str, dict[str, Any]] = {
    "GPT-2 124M": {"model_type": "gpt2"},
    "GPT-2 30M": {"model_type": "gpt2", "n_layer": 6, "n_embd": 384, "n_head": 6},
    "Llama 68M": {"model_type": "llama", **llama(512, 12, 32000)},
    "Llama 5M": {"model_type": "llama", **llama(256, 4, 4096), "max_position_embeddings": 8192},
    "T5 60M": {"model_type": "t5", "decoder_start_token_id": 0},
    "Llama 70B": {"model_type": "llama", **llama(8192, 80, 128_256)}
    | {"intermediate_size": 28672, "num_key_value_heads": 8, "max_position_embeddings": 8192},
}
DISK = "--optimizer-state-dir=/var/tmp"
#: The model, the ranks, the batch, the length, and flags of the launch and then of muster-train.
MIXES = [
    ("GPT-2 124M", 1, 2, 128, ""),
    ("GPT-2 124M", 2, 2, 128, ""),
    ("GPT-2 124M", 2, 2, 128, "--use-fsdp"),
    ("GPT-2 124M", 2, 2, 128, f"--use-fsdp --fsdp-step-in-backward {DISK}"),
    ("GPT-2 124M", 2, 1, 512, "--use-fsdp --mixed-precision=bf16"),
    ("GPT-2 124M", 2, 2, 128, "--use-fsdp -- --lora-rank=8 --quantize=int4"),
    ("GPT-2 30M", 1, 2, 1024, "--activation-checkpointing=true"),
    ("GPT-2 30M", 2, 4, 256, "--tp-size=2"),
    ("GPT-2 30M", 2, 8, 128, "--pp-size=2 --pp-microbatches=4"),
    ("GPT-2 30M", 4, 1, 128, "--use-fsdp --fsdp-shared-memory=false"),
    ("Llama 68M", 1, 1, 1024, "--mixed-precision=bf16"),
    ("Llama 68M", 2, 1, 256, "--gradient-accumulation-steps=2"),
    ("Llama 68M", 2, 1, 512, "--use-fsdp --optimizer-state-dtype=bf16"),
    (
        "Llama 68M",
        4,
        1,
        256,
        "--use-fsdp --fsdp-sharding-strategy=HYBRID_SHARD --fsdp-shard-size=2",
    ),
    ("Llama 68M", 4, 2, 256, "--use-fsdp --tp-size=2"),
    ("Llama 68M", 4, 8, 128, "--pp-size=4 --pp-microbatches=8"),
    ("Llama 68M", 2, 2, 512, "-- --lora-rank=16"),
    ("Llama 68M", 2, 1, 1024, "--use-fsdp --cp-size=2"),
    ("Llama 5M", 2, 1, 4096, "--cp-size=2"),
    ("Llama 5M", 4, 2, 2048, "--cp-size=2 --tp-size=2"),
    ("Llama 5M", 2, 2, 2048, "--use-fsdp --activation-checkpointing=true"),
    ("T5 60M", 1, 2, 256, DISK),
    ("T5 60M", 2, 2, 128, "--use-fsdp"),
]
#: The model, the ranks, the rows of a step, the length, and the MiB for each rank.
BUDGETS = [
    ("GPT-2 124M", 2, 4, 128, 800),
    ("GPT-2 30M", 1, 4, 512, 900),
    ("Llama 68M", 2, 4, 512, 1000),
    ("Llama 68M", 2, 4, 512, 500),
]


def plan(model: Path, *flags: str) -> dict[str, Any]:
    command = [program("muster"), "plan", str(model), "--config-file=none", "--json", *flags]
    found: dict[str, Any] = json.loads(subprocess.check_output(command, timeout=TIMEOUT_SECONDS))
    return found


def peak_mib(model: Path, found: dict[str, Any], train: Command) -> float:
    """Of the fullest rank."""
    ids = torch.randint(256, (2 * found["global_batch_size"], found["seq_len"]))
    save_file({"input_ids": ids, "labels": ids.clone()}, model.with_name("data.safetensors"))
    command = [program("muster"), "launch", "--config-file=none", *found["flags"]]
    command += [program("muster-train"), "--model", str(model), *found["train_flags"], *train]
    command += ["--data", str(model.with_name("data.safetensors")), f"--steps={STEPS}"]
    metrics = model.with_name("metrics")
    metrics.write_text("")
    job = samples_by_process([*command, f"--metrics={metrics}"], model.with_name("output"), False)
    # As ranks end, the pages that they shared fall to those that are left.
    return max(
        max(sample.values(), default=0) for sample in job if metrics.read_text().count("\n") < STEPS
    )


def measure() -> None:
    rows, errors, fits = [], [], True
    with tempfile.TemporaryDirectory() as name:
        for title, config in MODELS.items():
            (Path(name) / title).mkdir()
            (Path(name) / title / "config.json").write_text(json.dumps(config))

        def hold(title: str, ranks: int, length: int, flags: Command, train: Command) -> float:
            model = Path(name) / title
            found = plan(
                model,
                "--cpu",
                f"--num-processes={ranks}",
                f"--seq-len={length}",
                *flags,
                "--",
                *train,
            )
            predicted, measured = found["peak_bytes"] / MIB, peak_mib(model, found, train)
            errors.append(predicted / measured - 1)
            shown = [flag for flag in found["flags"][2:] + train if flag != "--cpu"]
            cells = [f"{predicted:.0f}", f"{measured:.0f}", f"{errors[-1]:+.1%}"]
            rows.append(
                [title, str(ranks), f"{found['batch_size']} x {length}", " ".join(shown), *cells]
            )
            print(*rows[-1], file=sys.stderr)
            return measured

        for title, ranks, batch, length, flags in MIXES:
            launch, _, train = flags.partition("-- ")
            hold(
                title,
                ranks,
                length,
                ["--predict", f"--batch-size={batch}", *launch.split()],
                train.split(),
            )
        for title, ranks, step, length, mib in BUDGETS:
            fits &= (
                hold(
                    title,
                    ranks,
                    length,
                    [f"--global-batch-size={step}", f"--max-memory={mib}MiB"],
                    [],
                )
                < mib
            )

        start = time.perf_counter()
        cluster = ["--gpus", "--num-processes=64", "--max-memory=80GiB", "--allow-bf16"]
        plan(Path(name) / "Llama 70B", *cluster, "--seq-len=4096", "--global-batch-size=512")
        seconds = time.perf_counter() - start
    print_table(
        ["Model", "Ranks", "Batch", "Flags", "Predicted MiB", "Measured MiB", "Error"], rows
    )
    print(f"\nThe errors run from {min(errors):+.1%} to {max(errors):+.1%}.")
    print(f"Llama 70B is planned for 64 GPUs in {seconds:.1f} s.")
    if max(map(abs, errors)) > MOST_ERROR or not fits:
        raise SystemExit("A prediction is off by more than a tenth, or a plan does not fit.")
