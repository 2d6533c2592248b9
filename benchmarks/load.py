"""Measures the memory that FSDP ranks need to load GPT-2 774M, under Muster and PyTorch."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import GPT2Config

from benchmarks.common import TIMEOUT_SECONDS, muster_train, print_table, python_peer
from benchmarks.memory import watch

TARGET = 1.15


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench load", description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    ranks = parser.parse_args().ranks
    muster = [*muster_train(ranks, "--use-fsdp"), "--steps", "0"]
    pytorch = python_peer(ranks, "peer_load")

    with tempfile.TemporaryDirectory() as folder:
        GPT2Config(n_layer=36, n_embd=1280, n_head=20).save_pretrained(folder)
        draw_weights = [*muster, "--model", folder, "--output", folder]
        subprocess.run(draw_weights, check=True, stdout=sys.stderr, timeout=TIMEOUT_SECONDS)
        size = (Path(folder) / "model.safetensors").stat().st_size
        usages = {
            (name, mode): watch([*command, "--model", folder, "--load-mode", mode])
            for name, command in (("Muster", muster), ("PyTorch", pytorch))
            for mode in ("rank0", "sliced")
        }

    print_table(
        ["", "Mode", "Private and shared", "With mapped files", "Seconds, start to end"],
        [
            [
                *contestant,
                f"{usage.private_and_shared_bytes / size:.2f}",
                f"{usage.with_mapped_files_bytes / size:.2f}",
                f"{usage.seconds:.1f}",
            ]
            for contestant, usage in usages.items()
        ],
    )
    print(f"\nMemory is in multiples of the model's {size / 2**30:.2f} GiB (target: {TARGET}).")
    ratios = [
        usages["Muster", mode].private_and_shared_bytes / size for mode in ("rank0", "sliced")
    ]
    # Less than the model would mean that the weights were not loaded, or not seen.
    return 0 if all(1 <= ratio <= TARGET for ratio in ratios) else 1


if __name__ == "__main__":
    sys.exit(main())
