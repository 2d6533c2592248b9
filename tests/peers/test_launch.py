import sys

import pytest
from jobs import BIN, GLOO_SUM, SmallRun, launch, run

ACCELERATE_GATHER = """
import torch
from accelerate import Accelerator
accelerator = Accelerator()
rank = accelerator.process_index
print(rank, accelerator.gather(torch.tensor([rank])).tolist())
accelerator.end_training()
"""

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node", 3]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 3]


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMPI_MCA_pml", "ob1")
    monkeypatch.setenv("OMPI_MCA_btl", "self,vader")


def test_python_ranks_meet_on_the_port_that_the_launcher_holds():
    assert {"0 3", "1 3"} <= set(launch(2, sys.executable, "-c", GLOO_SUM).splitlines())


@pytest.mark.parametrize("no_gpu", ["MUSTER_CPU=true", "CUDA_VISIBLE_DEVICES="])
def test_a_program_on_accelerate_runs_as_one_job(no_gpu):
    start = ["env", no_gpu, BIN / "muster", "launch", "--num-processes", 2]
    lines = run(*start, sys.executable, "-c", ACCELERATE_GATHER).splitlines()
    assert {"0 [0, 1]", "1 [0, 1]"} <= set(lines)


@pytest.mark.parametrize(
    "start",
    [
        pytest.param([*TORCHRUN, "--standalone", "--local-addr", "127.0.0.1"], id="torchrun"),
        pytest.param(MPIRUN, id="mpirun"),
        pytest.param([*MPIRUN, "-x", "MUSTER_BACKEND=mpi"], id="mpirun-with-mpi"),
    ],
)
def test_a_muster_program_runs_under_other_launchers(tmp_path, start):
    job = SmallRun(tmp_path)
    output = run("env", "MUSTER_CPU=true", "MUSTER_USE_FSDP=true", *start, *job.command(3))
    assert "FSDP on 3 ranks" in output
    job.expect_like_pytorch()
