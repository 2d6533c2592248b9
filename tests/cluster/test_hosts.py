import os
import signal
import sys
import time

import pytest
from jobs import BIN, GLOO_SUM, SmallRun

from benchmarks.machines import wait_until

LAUNCH = [BIN / "muster", "launch", "--cpu"]


@pytest.fixture
def through_mpirun(tmp_path):
    (tmp_path / "hostfile").write_text("alpha slots=2\nbeta slots=1\n")
    return [*LAUNCH, "--mpirun-hostfile", tmp_path / "hostfile"]


def on_each(machines, *command, **variables):
    meeting = ["--num-machines", 2, "--main-process-ip", "alpha"]
    return [
        machine.start(*LAUNCH, *meeting, "--machine-rank", rank, *command, **variables)
        for rank, machine in enumerate(machines)
    ]


def expect_nothing_left(machines):
    ours = {"muster", "muster-train", "prterun", "prted", "sleep"}
    wait_until(lambda: not any(ours & set(each.processes().values()) for each in machines))


@pytest.mark.parametrize("strategy", [[], ["--use-fsdp"]])
def test_trains_across_machines_as_one_process_does(
    machines, ssh, through_mpirun, tmp_path, strategy
):
    run = SmallRun(tmp_path)
    machines[0].run(*through_mpirun, *strategy, *run.command(3), **ssh)
    run.expect_like_pytorch()


def test_ranks_get_their_places(machines, ssh, through_mpirun):
    script = "echo $(hostname) $RANK $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_ADDR $NCCL_X"
    output = machines[0].run(*through_mpirun, "sh", "-c", script, NCCL_X="y", **ssh)
    first = machines[0].address
    assert sorted(output.splitlines()) == [
        f"alpha 0 0/2 0 {first} y",
        f"alpha 1 1/2 0 {first} y",
        f"beta 2 0/1 1 {first} y",
    ]


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("kill", 137, "on beta) was killed by SIGKILL"),
        ("stall", 1, "waited 6 s for rank 2"),
        ("cut", 1, "rank 2"),
    ],
)
def test_a_fault_in_mid_step_ends_the_job_everywhere(
    machines, ssh, through_mpirun, tmp_path, fault, status, message
):
    run = SmallRun(tmp_path)
    command = [*through_mpirun, "--use-fsdp", "--timeout", 6, *run.command(3), "--steps", 10**9]
    job = machines[0].start(*command, **ssh)
    wait_until(lambda: run.metrics.exists() and run.metrics.stat().st_size > 0)
    (rank,) = [pid for pid, name in machines[1].processes().items() if name == "muster-train"]
    start = time.monotonic()
    if fault == "cut":
        machines[1].run("ip", "link", "set", "wire", "down")
    else:
        os.kill(rank, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    assert job.wait() == status, job.output()
    print(f"\n{fault}: the job ended after {time.monotonic() - start:.1f} s\n{job.output()}")
    assert message in job.output()
    wait_until(lambda: not any("muster-train" in each.processes().values() for each in machines))


def test_a_machine_that_refuses_ssh_is_reported(machines, through_mpirun):
    job = machines[0].start(*through_mpirun, "true")
    assert job.wait() == 1
    assert "mpirun ended" in job.output()


def test_launchers_on_each_machine_run_python_ranks(machines):
    jobs = on_each(machines, sys.executable, "-c", GLOO_SUM, GLOO_SOCKET_IFNAME="wire")
    for rank, job in enumerate(jobs):
        assert f"{rank} 3" in job.succeed().splitlines()


def test_shared_memory_between_machines_is_refused(machines, tmp_path):
    for job in on_each(machines, "--backend", "shm", *SmallRun(tmp_path).command(2)):
        assert job.wait() == 1
        assert job.output().count("use --backend tcp") == 1, job.output()


def test_a_cut_link_ends_both_launchers(machines):
    jobs = on_each(machines, "--timeout", 3, "sh", "-c", "echo up; exec sleep 500")
    wait_until(lambda: all("up\n" in job.output() for job in jobs))
    start = time.monotonic()
    machines[1].run("ip", "link", "set", "wire", "down")
    for rank, job in enumerate(jobs):
        assert job.wait() == 1
        assert f"lost machine {1 - rank}" in job.output()
    print(f"\ncut: both launchers ended after {time.monotonic() - start:.1f} s")
    expect_nothing_left(machines)


def test_two_machines_that_both_take_rank_0_are_named(machines):
    command = [
        *LAUNCH,
        "--num-machines",
        2,
        "--machine-rank",
        0,
        "--main-process-ip",
        "alpha",
        "true",
    ]
    first = machines[0].start(*command)
    wait_until(lambda: "waiting for machine 1" in first.output())
    for job in (machines[1].start(*command), first):
        assert job.wait() == 1
        assert "on alpha and beta both have --machine-rank 0" in job.output()


def test_a_machine_with_a_home_of_its_own_joins_once_it_has_the_secret(machines, secret, tmp_path):
    meeting = [*LAUNCH, "--num-machines", 2, "--main-process-ip", "alpha", "--machine-rank"]
    first = machines[0].start(*meeting, 0, "true")
    wait_until(lambda: "waiting for machine 1" in first.output())
    own_home = {"XDG_CONFIG_HOME": str(tmp_path / "beta")}
    own_secret = tmp_path / "beta/muster/secret"
    refused = machines[1].start(*meeting, 1, "true", **own_home)
    assert refused.wait() == 1
    assert f"has another secret than {own_secret} on beta" in refused.output()

    own_secret.write_text(secret.read_text())
    machines[1].run(*meeting, 1, "true", **own_home)
    assert f"turned away a launcher at {machines[1].address}" in first.succeed()


def test_a_host_that_lacks_the_secret_is_named(machines, ssh, through_mpirun, secret):
    secret.parent.mkdir(parents=True)
    machines[1].run("mount", "-t", "tmpfs", "none", secret.parent)
    job = machines[0].start(*through_mpirun, "true", **ssh)
    assert job.wait() == 1
    assert f"{secret} on beta: it does not exist; copy it" in job.output()
