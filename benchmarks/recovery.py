"""Times the way from a killed machine to the next finished step, beside torchrun's elastic mode."""

import json
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.common import Command, launch, program
from benchmarks.machines import cluster, wait_until
from benchmarks.results import Comparison

MODEL = {"model_type": "gpt2", "vocab_size": 256, "n_embd": 64, "n_layer": 2, "n_head": 2}
#: It finds a dead machine after 3 s, and does not wait for it to come back.
RENDEZVOUS = "keep_alive_interval=1,keep_alive_max_attempt=3,last_call_timeout=1"


def muster(folder: Path, machine: int) -> Command:
    (folder / "config.json").write_text(json.dumps(MODEL))
    meeting = ["--num-machines=2:3", "--main-process-ip=alpha", f"--machine-rank={machine}"]
    return [
        *launch(1, *meeting, f"--rdzv-dir={folder}", "--num-cpu-threads-per-process=1", gpu=False),
        *[program("muster-train"), f"--model={folder}", f"--data={__file__}", "--seq-len=32"],
        *["--steps=1000000", "--global-batch-size=6", "--checkpoint-every=20"],
        *[f"--checkpoint-dir={folder / 'saved'}", "--keep-checkpoints=2"],
    ]


def torchrun(_: Path, machine: int) -> Command:
    return [
        *[
            "env",
            "GLOO_SOCKET_IFNAME=wire",
            "OMP_NUM_THREADS=1",
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1",
        ],
        *[sys.executable, "-m", "torch.distributed.run", "--nnodes=2:3", "--max-restarts=5"],
        *["--rdzv-backend=c10d", "--rdzv-endpoint=alpha:29400"],
        *[f"--rdzv-conf={RENDEZVOUS},is_host={machine == 0}", "-m", "benchmarks.peer_recovery"],
    ]


def seconds_to_recover(command: Callable[[Path, int], Command]) -> float:
    with tempfile.TemporaryDirectory() as name, cluster(3, Path(name)) as (_, machines):
        jobs = [machine.start(*command(Path(name), i)) for i, machine in enumerate(machines)]

        def has_step_on(ranks: int, since: list[int]) -> bool:
            texts = (job.output()[start:] for job, start in zip(jobs, since, strict=True))
            return any(re.search(rf"DDP on {ranks} ranks.*loss", text, re.DOTALL) for text in texts)

        wait_until(lambda: has_step_on(3, [0] * 3), 180)
        time.sleep(2)
        since = [len(job.output()) for job in jobs]
        start = time.monotonic()
        machines[2].signal_all(signal.SIGKILL)
        wait_until(lambda: has_step_on(2, since), 180)
        return time.monotonic() - start


def measure(rounds: int) -> list[Comparison]:
    turns = [(seconds_to_recover(torchrun), seconds_to_recover(muster)) for _ in range(rounds)]
    peer, own = zip(*turns, strict=True)
    return [Comparison("From a killed machine to the next step", "s", "torchrun", peer, own, 3)]
