"""Times a step of Llama on two stages, beside one rank and torch.distributed.pipelining."""

import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks.common import TIMEOUT_SECONDS, python_peer
from benchmarks.results import Comparison
from benchmarks.step import RANKS, steps
from benchmarks.tensor_parallel import LlamaWorkload, llama
from benchmarks.training import KEEP_MEMORY, Contestant, muster, take_turns

MICROBATCHES = 8
WORKLOAD = LlamaWorkload("Llama", llama(512, 12, 4096), batch_size=16, steps=4)
ONE_THREAD = "--num-cpu-threads-per-process=1"


def measure(rounds: int) -> list[Comparison]:
    staged = [f"--pp-size={RANKS}", f"--pp-microbatches={MICROBATCHES}", ONE_THREAD]
    alone = muster("Muster on one rank", 1, ONE_THREAD)
    default, *others = (
        muster(schedule, RANKS, *staged, f"--pp-schedule={schedule}")
        for schedule in ("1f1b", "interleaved", "zero-bubble")
    )
    with tempfile.TemporaryDirectory() as name:
        flags = WORKLOAD.write(Path(name), 1)
        command = [*default.command, *flags, "--steps=0"]
        printed = subprocess.check_output(command, text=True, timeout=TIMEOUT_SECONDS)
        (cut,) = re.findall(r"the stages begin at .*layers\.(\d+)", printed)
        peer = python_peer(RANKS, "peer_pipeline", *KEEP_MEMORY, "OMP_NUM_THREADS=1")
        peer += [f"--microbatches={MICROBATCHES}", f"--cut={cut}"]
        peers = [
            Contestant("pipelining, 1F1B", peer),
            Contestant("pipelining, zero bubble", [*peer, "--zero-bubble"]),
        ]
        take_turns([alone, default, *others, *peers], flags, Path(name), rounds)
    best = min(peers, key=lambda each: statistics.median(each.step_seconds))
    return [
        steps(f"Two stages, {default.name}", alone, default, 1.6),
        *(steps(f"Two stages, {each.name}", alone, each, None) for each in others),
        steps(f"Two stages, {default.name}", best, default, 1.2),
    ]
