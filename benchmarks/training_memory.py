"""Measures each rank's memory in training: by strategy for GPT-2 124M, and over a long run."""

import json
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.common import Command, muster_train, print_table
from benchmarks.memory import samples

MIB = 1 << 20
PARAMETERS = 124_439_808
#: What a rank has beside its share of the state: itself, the tied embedding's gradient, and the
#: gradients of two blocks.
IN_FLIGHT_MIB = 72 + 4 * (50_257 * 768 + 2 * 7_087_872) / MIB
STRATEGIES = ("DDP", "NO_SHARD", "SHARD_GRAD_OP", "FULL_SHARD")
HYBRIDS = ("HYBRID_SHARD_ZERO2", "HYBRID_SHARD")
LONG_RUN_STEPS = 2000
#: A leak of 1 KiB in each step would exceed this.
MOST_GROWTH_MIB = 1.5


def training(folder: Path, ranks: int, strategy: str, config: dict[str, int]) -> Command:
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", **config}))
    flags = [] if strategy == "DDP" else ["--use-fsdp", f"--fsdp-sharding-strategy={strategy}"]
    flags += ["--fsdp-shard-size=2"] if strategy in HYBRIDS else []
    return [*muster_train(ranks, *flags), "--model", str(folder), "--data", __file__]


def by_strategy(folder: Path) -> bool:
    rows, is_within_bound = [], True
    for strategy in (*STRATEGIES, *HYBRIDS):
        row = [strategy]
        for ranks in (1, 2, 4):
            if strategy in HYBRIDS and ranks < 4:
                row.append("")
                continue
            print(f"{strategy} on {ranks}", file=sys.stderr)
            flags = ["--steps=3", "--batch-size=1", "--seq-len=2", f"--profile={folder}/trace"]
            peak = (
                max(samples(training(folder, ranks, strategy, {}) + flags, folder / "out")) / ranks
            )
            pattern = r"weights (\S+) MiB, gradients (\S+) MiB, optimizer (\S+) MiB"
            state = max(
                sum(map(float, r)) for r in re.findall(pattern, (folder / "out").read_text())
            )
            row.append(f"{state:.0f} / {peak:.0f}")
            if strategy == "FULL_SHARD":
                bound = 1.1 * 16 * PARAMETERS / ranks / MIB
                is_within_bound &= state <= bound and peak <= bound + IN_FLIGHT_MIB
        rows.append(row)
    print_table(["State / peak, in MiB", "1 rank", "2 ranks", "4 ranks"], rows)
    print(f"\nFULL_SHARD's bound allows {IN_FLIGHT_MIB:.0f} MiB in flight; met: {is_within_bound}.")
    return is_within_bound


def over_a_long_run(folder: Path) -> bool:
    small = {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 256}
    metrics = folder / "metrics"
    everything = ["--mixed-precision=bf16", "--gradient-accumulation-steps=2"]
    everything += ["--activation-checkpointing=true"]
    rows = []
    is_flat = True
    for strategy, settings in (("DDP", []), ("FULL_SHARD", []), ("FULL_SHARD", everything)):
        command = training(folder, 2, strategy, small)
        command[2:2] = settings
        command += [f"--steps={LONG_RUN_STEPS}", "--batch-size=2", "--seq-len=32"]
        metrics.write_text("")
        peaks: dict[int, float] = {}
        for mib in samples([*command, f"--metrics={metrics}"], folder / "out"):
            tenth = metrics.read_bytes().count(b"\n") * 10 // LONG_RUN_STEPS
            peaks[tenth] = max(peaks.get(tenth, 0), mib / 2)
        rows.append([" ".join([strategy, *settings]), f"{peaks[1]:.1f}", f"{peaks[9]:.1f}"])
        is_flat &= peaks[9] - peaks[1] <= MOST_GROWTH_MIB
    print_table(["Peak MiB", "Steps 200 to 400", "Steps 1,800 to 2,000"], rows)
    return is_flat


def measure() -> None:
    with tempfile.TemporaryDirectory() as name:
        if not all([by_strategy(Path(name)), over_a_long_run(Path(name))]):
            raise SystemExit("memory is past its bound, or grows")
