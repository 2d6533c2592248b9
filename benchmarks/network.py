"""Times an all-reduce between two machines of two ranks, over a link of 1 Gbit/s."""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.common import TIMEOUT_SECONDS, launch, program
from benchmarks.machines import Machine, cluster
from benchmarks.results import Comparison

MIB = 32
BITS_PER_SECOND = 10**9
RANKS = 4


def on_each(machines: list[Machine], *command: str) -> str:
    meeting = ["--num-machines=2", "--main-process-ip=alpha"]
    jobs = [
        machine.start(*launch(RANKS, *meeting, f"--machine-rank={rank}", gpu=False), *command)
        for rank, machine in enumerate(machines)
    ]
    return "".join(job.succeed(TIMEOUT_SECONDS) for job in jobs)


def through_mpirun(machines: list[Machine], folder: Path, *command: str) -> str:
    """In place of ssh, mpirun's daemon is started straight in the other machine's namespaces."""
    (folder / "hostfile").write_text("alpha slots=2\nbeta slots=2\n")
    agent = folder / "enter"
    enter = f"nsenter -t {machines[1].holder.pid} --net --uts --mount"
    agent.write_text(f'#!/bin/sh\nshift\nexec {enter} sh -c "$*"\n')
    agent.chmod(0o700)
    start = launch(RANKS, f"--mpirun-hostfile={folder / 'hostfile'}", gpu=False)
    # Four ranks share the cores, so those that wait must not spin.
    start += ["env", "OMPI_MCA_mpi_yield_when_idle=1"]
    job = machines[0].start(*start, *command, PRTE_MCA_plm_ssh_agent=str(agent))
    return job.succeed(TIMEOUT_SECONDS)


def measure(rounds: int) -> list[Comparison]:
    own = program("muster-bench-collectives")
    gloo = ["env", "GLOO_SOCKET_IFNAME=wire", sys.executable, "-m", "benchmarks.peer_collectives"]
    times: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as name, cluster(2, Path(name)) as (_, machines):
        for machine in machines:
            shape = ["tbf", "rate", BITS_PER_SECOND, "burst", "256kb", "latency", "50ms"]
            machine.run("tc", "qdisc", "add", "dev", "wire", "root", *shape)
        for _ in range(rounds):
            for side, output in {
                "Gloo": on_each(machines, *gloo, "large"),
                "Open MPI": through_mpirun(machines, Path(name), own, "mpi", "large"),
                "Muster": on_each(machines, own, "muster", "large"),
            }.items():
                (line,) = (line for line in output.splitlines() if line.startswith("{"))
                times[side].append(json.loads(line)["seconds"] * 1e3)
    times["The link alone"] = [(MIB << 23) / BITS_PER_SECOND * 1e3] * rounds
    return [
        Comparison(f"All-reduce, {MIB} MiB", "ms", peer, times[peer], times["Muster"], target)
        for peer, target in {"The link alone": 0.85, "Gloo": 1, "Open MPI": 1}.items()
    ]
