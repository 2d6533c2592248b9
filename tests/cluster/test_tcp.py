"""CPU ranks of several machines, without MPI."""

import re
import sys

from jobs import BIN, SmallRun, load_strictly
from test_tuning import Tuning

from benchmarks.machines import wait_until

LAUNCH = [BIN / "muster", "launch", "--cpu", "--num-machines", 2, "--num-processes", 4]

STRANGERS = """
import os, socket, sys
greeting = b"\\xff" + bytes(8) + b"\\x7f\\x03\\x01"
held = []
for port in sys.argv[2:]:
    for data in [b"", b"GET / HTTP/1.1\\r\\n\\r\\n", os.urandom(9999)] + [
        greeting + mechanism.ljust(52, b"\\0") + b"\\x04\\xc8\\x05HELLO\\x01" + os.urandom(193)
        for mechanism in (b"NULL", b"CURVE")
    ]:
        held.append(socket.create_connection((sys.argv[1], int(port))))
        held[-1].sendall(data)
print("sent", flush=True)
held[0].recv(1)
"""


def start_on_each(machines, host, *command):
    return [
        machine.start(*LAUNCH, "--main-process-ip", host, "--machine-rank", rank, *command)
        for rank, machine in enumerate(machines)
    ]


def train_on_each(machines, folder, host, *flags):
    run = SmallRun(folder, rows=8)
    for job in start_on_each(machines, host, *flags, *run.command(4)):
        job.succeed()
    run.expect_like_pytorch()


def bytes_sent(machine, link):
    return int(re.search(r"TX:.*\n\s*(\d+)", machine.run("ip", "-s", "link", "show", link))[1])


def test_a_gradient_crosses_the_network_once(machines, tmp_path):
    train_on_each(machines, tmp_path, "alpha")
    size = (tmp_path / "trained/model.safetensors").stat().st_size
    assert 4 * size < bytes_sent(machines[1], "wire") < 1.3 * 4 * size


def test_takes_the_network_that_leads_to_machine_0_even_over_ipv6(machines, tmp_path):
    far_end = ["peer", "name", "fast", "netns", machines[1].holder.pid]
    machines[0].run("ip", "link", "add", "fast", "type", "veth", *far_end)
    for number, machine in enumerate(machines, 1):
        machine.run("ip", "address", "add", f"fd00:213::{number}/64", "dev", "fast", "nodad")
        machine.run("ip", "link", "set", "fast", "up")
    train_on_each(machines, tmp_path, "[fd00:213::1]", "--use-fsdp")
    assert bytes_sent(machines[1], "wire") < 10_000 < bytes_sent(machines[1], "fast")


def test_machine_0_may_take_its_own_name_for_loopback(machines, tmp_path):
    machines[0].hosts.write_text("127.0.0.1 localhost\n127.0.1.1 alpha\n")
    train_on_each(machines, tmp_path, "alpha")


def test_trains_under_torchrun(machines, tmp_path):
    run = SmallRun(tmp_path, rows=8)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=alpha", "--no-python"]
    jobs = [
        machine.start(*torchrun, f"--node-rank={rank}", *run.command(4), MUSTER_CPU="true")
        for rank, machine in enumerate(machines)
    ]
    for job in jobs:
        job.succeed()
    run.expect_like_pytorch()


def test_strangers_on_every_port_do_not_disturb_it(machines, tmp_path):
    run = SmallRun(tmp_path, rows=8)
    jobs = start_on_each(machines, "alpha", *run.command(4), "--steps", 10**9)

    def steps():
        return run.metrics.read_text().count("\n") if run.metrics.exists() else 0

    wait_until(steps)
    ports = re.findall(rf"{machines[0].address}:(\d+)", machines[0].run("ss", "-tlnH"))
    assert len(ports) == 3  # The launcher's, and one of each rank.
    strangers = machines[1].start(sys.executable, "-c", STRANGERS, "alpha", *ports)
    wait_until(lambda: "sent" in strangers.output())
    before = steps()
    wait_until(lambda: steps() > before + 20)
    assert all(job.process.poll() is None for job in jobs)


def tune_on_each(machines, tuning):
    """Each machine has a cache that the other cannot see, and its own copy of the data."""
    command = [*tuning.command(2), "--data", "/run/data.jsonl"]
    return [
        machine.start(
            *[*LAUNCH, "--num-processes", 2, "--main-process-ip", "alpha", "--machine-rank", rank],
            *command,
            XDG_CACHE_HOME=f"/run/cache-{machine.name}",
            MUSTER_PYTHON=sys.executable,
        )
        for rank, machine in enumerate(machines)
    ]


def test_each_machine_tokenizes_for_itself_and_all_must_have_the_same_text(machines, tmp_path):
    tuning = Tuning(tmp_path)
    for machine in machines:
        machine.run("cp", tuning.data, "/run/data.jsonl")
    for job in tune_on_each(machines, tuning):
        job.succeed()
    tuning.expect_losses_of(load_strictly(tuning.model))

    machines[1].run("sed", "-i", "1d", "/run/data.jsonl")
    jobs = tune_on_each(machines, tuning)
    assert all(job.wait() != 0 for job in jobs)
    assert "the machines have different versions of it" in jobs[0].output()
