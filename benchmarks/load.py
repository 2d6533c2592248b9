"""Measures the time and memory in which FSDP ranks load GPT-2 774M, under Muster and PyTorch."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformers import GPT2Config

from benchmarks.common import TIMEOUT_SECONDS, Command, muster_train, print_table, python_peer
from benchmarks.memory import watch
from benchmarks.results import Comparison

RANKS = 4
MOST_MEMORY = 1.15
MODES = ("sliced", "rank0")


def seconds_to_run(command: Command, uncached: Path | None) -> float:
    if uncached:
        with uncached.open() as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=TIMEOUT_SECONDS)
    return time.perf_counter() - start


def show_memory(commands: dict[str, Command], size: int) -> None:
    rows = []
    for name, command in commands.items():
        for mode in MODES:
            usage = watch([*command, "--load-mode", mode])
            own, mapped = (
                usage.private_and_shared_bytes / size,
                usage.with_mapped_files_bytes / size,
            )
            rows.append([name, mode, f"{own:.2f}", f"{mapped:.2f}"])
            # Less than the model would mean that the weights were not loaded, or not seen.
            if name == "Muster" and not 1 <= own <= MOST_MEMORY:
                raise SystemExit(f"{mode} took {own:.2f} times the model; allowed: {MOST_MEMORY}")
    print_table(["", "Mode", "Private and shared", "With mapped files"], rows)
    print(f"\nMemory is in multiples of the model's {size / 2**30:.2f} GiB.")


def measure(rounds: int) -> list[Comparison]:
    comparisons = []
    with tempfile.TemporaryDirectory() as folder:
        weights, metrics = Path(folder) / "model.safetensors", Path(folder) / "seconds"
        job = [*muster_train(RANKS, "--use-fsdp"), "--steps", "0", "--model"]
        muster, idle = [*job, folder], [*job, f"{folder}/tiny"]
        GPT2Config(n_layer=1, n_embd=8, n_head=1).save_pretrained(f"{folder}/tiny")
        pytorch = [*python_peer(RANKS, "peer_load"), "--model", folder, "--metrics", str(metrics)]
        GPT2Config(n_layer=36, n_embd=1280, n_head=20).save_pretrained(folder)
        seconds_to_run([*muster, "--output", folder], None)
        show_memory({"Muster": muster, "PyTorch": pytorch}, weights.stat().st_size)

        for state, uncached, target in (("warm", None, 2), ("cold", weights, None)):
            for mode in MODES:
                theirs, ours = [], []
                for turn in range(1, rounds + 1):
                    print(f"round {turn}: {mode}, {state}", file=sys.stderr)
                    # Neither side's time includes starting its processes.
                    start = seconds_to_run(idle, None)
                    ours.append(seconds_to_run([*muster, "--load-mode", mode], uncached) - start)
                    seconds_to_run([*pytorch, "--load-mode", mode], uncached)
                    theirs.append(float(metrics.read_text()))
                name = f"Loading 774M, {mode}, {state}"
                comparisons.append(Comparison(name, "s", "PyTorch", theirs, ours, target))
    return comparisons
