"""Measures the activations of a pipeline's stages, and of context-parallel ranks."""

import dataclasses
import tempfile
from pathlib import Path

from benchmarks.common import muster_train
from benchmarks.memory import peaks_of_processes
from benchmarks.results import Comparison
from benchmarks.tensor_parallel import LlamaWorkload, llama

MODEL = llama(256, 4, 4096) | {"max_position_embeddings": 8192}
LONG = LlamaWorkload("Llama", MODEL, batch_size=2, steps=0, length=8192)


def activation_mib(workload: LlamaWorkload, ranks: int, *flags: str) -> list[float]:
    """The peak of the fullest rank, above what it is with rows of 16 tokens."""
    peaks = []
    for length in (workload.length, 16):
        with tempfile.TemporaryDirectory() as name:
            data = dataclasses.replace(workload, length=length).write(Path(name), 1)
            command = [*muster_train(ranks, *flags), *data]
            peaks.append(max(peaks_of_processes(command, Path(name) / "output")))
    return [peaks[0] - peaks[1]]


def staged(microbatches: int) -> list[float]:
    workload = dataclasses.replace(LONG, batch_size=microbatches, length=1024)
    return activation_mib(workload, 2, "--pp-size=2", f"--pp-microbatches={microbatches}")


def measure() -> list[Comparison]:
    alone, divided = activation_mib(LONG, 1), activation_mib(LONG, 4, "--cp-size=4")
    return [
        Comparison(
            "Activations, 32 micro-batches", "MiB", "4 of them", staged(4), staged(32), 0.95
        ),
        Comparison("Activations, 4 context ranks", "MiB", "One rank", alone, divided, 1 / 0.35),
    ]
