"""Runs Muster and its Python peers in turn. With no name, it runs all that have a speed target."""

import argparse
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    activations,
    chart,
    checkpoint,
    checks,
    collectives,
    exported,
    least_memory,
    load,
    loss,
    network,
    offload,
    pipeline,
    planning,
    products,
    quantization,
    recovery,
    scaling,
    speedups,
    step,
    tensor_parallel,
    training_memory,
    tuning,
)
from benchmarks.results import Comparison, print_comparisons

#: Each takes the number of rounds. One that returns nothing prints a table of its own.
BENCHMARKS: dict[str, Callable[[int], list[Comparison] | None]] = {
    "step": step.measure,
    "tensor-parallel": tensor_parallel.measure,
    "pipeline": pipeline.measure,
    "activations": lambda _: activations.measure(),
    "exported": exported.measure,
    "tuning": tuning.measure,
    "loss": lambda _: loss.measure(),
    "collectives": collectives.measure,
    "network": network.measure,
    "recovery": recovery.measure,
    "load": load.measure,
    "checkpoint": checkpoint.measure,
    "offload": offload.measure,
    "products": lambda _: products.measure(),
    "speedups": speedups.measure,
    "scaling": scaling.measure,
    "memory": lambda _: training_memory.measure(),
    "least-memory": least_memory.measure,
    "planning": lambda _: planning.measure(),
    "quantization": quantization.measure,
    "checks": lambda _: checks.measure(),
}
#: These also take whether to rehearse.
ON_GPU: dict[str, Callable[[int, bool], list[Comparison]]] = {
    "gpu": step.measure_on_gpu,
    "gpu-offload": offload.measure_on_gpu,
}
WITH_TARGETS = [
    "step",
    "tensor-parallel",
    "pipeline",
    "loss",
    "collectives",
    "load",
    "checkpoint",
    "offload",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    known = [*BENCHMARKS, *ON_GPU]
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the ratios in")
    parser.add_argument(
        "--rehearse", action="store_true", help="run those for a GPU on the CPU, at a tiny size"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(known)}")
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}; it must be 1 or more")

    comparisons: list[Comparison] = []
    try:
        for name in arguments.names or WITH_TARGETS:
            if name in ON_GPU:
                comparisons += ON_GPU[name](arguments.rounds, arguments.rehearse)
            else:
                comparisons += BENCHMARKS[name](arguments.rounds) or []
    finally:
        if comparisons:
            print_comparisons(comparisons)
    if arguments.chart and comparisons:
        arguments.chart.write_text(chart.draw([c for c in comparisons if (c.target or 0) > 1]))


if __name__ == "__main__":
    main()
