"""Starts ranks on GPUs. Unless TEST_DEVICE is gpu, CPU ranks stand in for them."""

import os

import torch
from jobs import BIN, run

HAS_GPU = os.environ.get("TEST_DEVICE") == "gpu"
DEVICE = "cuda" if HAS_GPU else "cpu"


def launcher(ranks, flags):
    """With too few GPUs, the ranks pose as machines, as in tests/ranks/rank-tests.sh."""
    # A hang must end in a message, well within the time of a stage.
    words = [BIN / "muster", "launch", "--num-processes", ranks, "--timeout", 120, *flags]
    if not HAS_GPU:
        return [*words, "--cpu"]
    pose = "NCCL_HOSTID=$RANK NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo"
    shared = ranks > torch.cuda.device_count()
    return [
        *words,
        "--backend",
        "nccl",
        *(["sh", "-c", f'{pose} exec "$@"', "-"] if shared else []),
    ]


def on_gpus(ranks, flags, *command):
    return run(*launcher(ranks, flags), *command)
