"""What each way to save memory takes and costs, for GPT-2 124M on two ranks and 774M on one."""

import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.common import muster_train, print_table
from benchmarks.memory import samples
from benchmarks.offload import LARGE as CONFIG_774M
from benchmarks.results import Comparison
from benchmarks.step import RANKS, steps
from benchmarks.training import LARGE, muster, require_same_losses, take_turns

#: The weights, their gradients and AdamW's two moments, in float32.
STATE_MIB = 16 * 124_439_808 / 2**20
EARLY = ("--use-fsdp", "--fsdp-step-in-backward")


def largest(folder: Path, on_disk: str) -> Comparison:
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps({"model_type": "gpt2", "byte_level": True, **CONFIG_774M})
    )
    command = [*muster_train(1, *EARLY, on_disk), "--model", str(folder), "--data", __file__]
    command += [
        "--batch-size=2",
        "--seq-len=128",
        "--steps=3",
        "--lr=1e-5",
        f"--metrics={folder / 'metrics'}",
    ]
    peak = max(samples(command, folder / "output", with_files=True)) / 1024
    first, *_, last = map(json.loads, (folder / "metrics").read_text().splitlines())
    if not last["loss"] < first["loss"]:
        raise SystemExit("GPT-2 774M does not learn.")
    print(f"A step of GPT-2 774M takes {last['seconds']:.1f} s.")
    return Comparison(
        "774M, fully trained, peak memory", "GiB", "Its state", [11.5], [peak], 11.5 / 5
    )


def measure(rounds: int) -> list[Comparison]:
    # /tmp is often in memory.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        folder = Path(name)
        on_disk = f"--optimizer-state-dir={folder}"
        ddp, _, fsdp, _, lean, rounded = contestants = [
            muster("DDP", RANKS),
            muster("FSDP, gathering copies", RANKS, "--use-fsdp", "--fsdp-shared-memory=false"),
            muster("FSDP", RANKS, "--use-fsdp"),
            muster("FSDP, step in the backward pass", RANKS, *EARLY),
            muster("The same, with the state on disk", RANKS, *EARLY, on_disk),
            muster("FSDP, state in bf16", RANKS, "--use-fsdp", "--optimizer-state-dtype=bf16"),
        ]
        flags = LARGE.write(folder, RANKS)
        take_turns(contestants[:-1], flags, folder, rounds, in_bf16=[rounded])
        require_same_losses([fsdp, lean], "no")
        peaks = {
            each.name: max(samples(each.command + flags, folder / "output")) for each in contestants
        }
        print_table(
            ["", "Peak MiB", "Over the state", "Seconds a step"],
            [
                [
                    each.name,
                    f"{peaks[each.name]:,.0f}",
                    f"{peaks[each.name] / STATE_MIB:.2f}",
                    f"{statistics.median(each.step_seconds):.2f}",
                ]
                for each in contestants
            ],
        )
        return [
            steps("124M step, FSDP", ddp, fsdp, 1),
            steps("124M step, state on disk", fsdp, lean, 1 / 1.5),
            *(
                Comparison(
                    f"{each.name}, peak",
                    "MiB",
                    "The state",
                    [STATE_MIB],
                    [peaks[each.name]],
                    1 / most,
                )
                for each, most in ((fsdp, 1.5), (lean, 0.7))
            ),
            largest(folder / "774M", on_disk),
        ]
