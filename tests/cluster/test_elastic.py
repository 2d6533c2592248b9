"""Jobs whose machines come and go."""

import json
import os
import random
import re
import signal
import time

import pytest
import torch
from jobs import BIN, Training, load_strictly, small_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.machines import cluster, wait_until

ROWS = 7


class ElasticRun(Training):
    """Steps of seven rows, which no number of ranks here divides."""

    def __init__(self, folder, machines, steps, *launcher):
        small_model().save_pretrained(folder / "model")
        batches = [{"input_ids": torch.randint(101, (ROWS, 13))} for _ in range(steps)]
        super().__init__(folder, folder / "model", batches, lr=1e-4)
        self.machines, self.launcher, self.steps = machines, launcher, steps
        self.saved, self.logs = folder / "saved", folder / "logs"
        self.flags = ["--checkpoint-every", 5]
        self.batch_flag, self.jobs = "--global-batch-size", {}

    def start(self, machine):
        command = self.command(1)
        command[command.index("--batch-size")] = self.batch_flag
        command += ["--checkpoint-dir", self.saved, "--keep-checkpoints", 2, *self.flags]
        command += ["--log-with", "jsonl,tensorboard", "--logging-dir", self.logs]
        launch = [BIN / "muster", "launch", "--cpu", "--main-process-ip", "alpha", *self.launcher]
        launch += ["--heartbeat-timeout", 2, "--num-cpu-threads-per-process", 1]
        first = ["--machine-rank", 0] if machine is self.machines[0] else []
        self.jobs[machine] = machine.start(*launch, *first, *command)

    def done(self):
        return self.metrics.read_text().count("\n") if self.metrics.exists() else 0

    def advance(self, steps):
        goal = self.done() + steps
        try:
            wait_until(lambda: self.done() >= goal)
        except TimeoutError:
            pytest.fail(self.output_of_all())

    def await_ranks(self, machine, ranks):
        wait_until(
            lambda: (
                re.findall(r"starting (\d+) rank", self.jobs[machine].output())[-1:] == [str(ranks)]
            )
        )

    def output_of_all(self):
        return "".join(f"--- {m.name}\n{job.output()[-2500:]}" for m, job in self.jobs.items())

    def expect_like_one_process(self, tolerance):
        for machine in self.machines:
            wait_until(lambda machine=machine: len(machine.processes()) == 1)
        expected = self.train_in_pytorch(load_strictly(self.model))
        every_step = list(range(1, self.steps + 1))
        assert [json.loads(line)["step"] for line in self.metrics.open()] == every_step
        difference = max(abs(a - b) for a, b in zip(self.losses_of_muster(), expected, strict=True))
        print(f"\nthe losses differ by {difference:.1e}")
        assert difference < tolerance
        records = map(json.loads, (self.logs / "muster-train/metrics.jsonl").open())
        assert [record["step"] for record in records if "step" in record] == every_step
        events = EventAccumulator(str(self.logs / "muster-train"), {"scalars": 0}).Reload()
        assert [event.step for event in events.Scalars("loss")] == every_step
        assert not (self.saved / "abandoned-checkpoints.txt").exists()
        load_strictly(self.output)


def test_machines_that_come_and_leave_with_notice_cost_no_step(tmp_path):
    with cluster(3, tmp_path) as (_, machines):
        launcher = ["--num-machines", "1:3", "--num-processes", 2, "--tp-size", 2, "--use-fsdp"]
        run = ElasticRun(tmp_path, machines, 200, *launcher)
        run.flags = ["--max-batch-size", 2]
        for count, machine in enumerate(machines, 1):
            run.start(machine)
            run.await_ranks(machine, 2 * count)
            run.advance(3)
        run.jobs[machines[0]].process.terminate()
        assert run.jobs[machines[0]].wait() == 128 + signal.SIGTERM
        run.await_ranks(machines[1], 4)
        for machine in machines[1:]:
            run.jobs[machine].succeed()
        run.expect_like_one_process(1e-4)
        assert not (run.logs / "muster-train/abandoned.jsonl").exists()


def test_only_one_half_of_a_split_network_goes_on(tmp_path):
    with cluster(4, tmp_path) as (switch, machines):
        run = ElasticRun(tmp_path, machines, 300, "--num-machines", "2:4")
        for machine in machines:
            run.start(machine)
        run.await_ranks(machines[3], 4)
        run.advance(8)
        switch.run("ip", "link", "add", "other", "up", "type", "bridge")
        for machine in machines[2:]:
            switch.run("ip", "link", "set", machine.name, "master", "other")
        for machine in machines:
            run.jobs[machine].succeed()
        starts = ["starting 2 ranks" in run.jobs[machine].output() for machine in machines]
        assert starts in ([True, True, False, False], [False, False, True, True])
        run.expect_like_one_process(1e-4)


def test_ranks_that_wake_up_in_a_save_cannot_touch_the_checkpoints(tmp_path):
    with cluster(2, tmp_path) as (_, machines):
        run = ElasticRun(tmp_path, machines, 400, "--num-machines", "1:2")
        first, second = machines
        run.start(first)
        run.advance(6)
        (rank,) = [pid for pid, name in first.processes().items() if name == "muster-train"]
        while True:
            first.signal_all(signal.SIGSTOP)
            if any(run.saved.glob(".muster-*.partial")):
                break
            first.signal_all(signal.SIGCONT)
        run.start(second)
        run.jobs[second].succeed()
        before = sorted(run.saved.glob("checkpoint-*"))
        os.kill(rank, signal.SIGCONT)
        wait_until(lambda: rank not in first.processes())
        assert sorted(run.saved.glob("checkpoint-*")) == before
        first.signal_all(signal.SIGCONT)
        assert "ended without this machine" in run.jobs[first].succeed()
        run.expect_like_one_process(1e-4)


class Faults:
    """Harms the machines at random, but leaves two in order."""

    KINDS = ("kill", "stop", "cut", "kill a rank", "terminate", "join")

    def __init__(self, run, switch):
        self.run, self.switch, self.random = run, switch, random.Random(0)
        self.harmed = {}

    def pick_a_moment(self):
        moment = self.random.choice(["step", "save", "recovery", "recovery"])
        if moment == "recovery":
            time.sleep(self.random.uniform(0, 0.8))
            return
        self.run.advance(1)
        if moment == "save":
            goal = self.run.done() + 10
            wait_until(
                lambda: any(self.run.saved.glob(".muster-*.partial")) or self.run.done() > goal
            )

    def strike(self):
        kind = self.random.choice(self.KINDS)
        if self.harmed and (kind == "join" or len(self.harmed) == 2):
            self.repair(self.random.choice(list(self.harmed)))
            if kind == "join":
                return
        machine = self.random.choice(
            [each for each in self.run.machines if each not in self.harmed]
        )
        ranks = [pid for pid, name in machine.processes().items() if name == "muster-train"]
        if kind == "kill a rank" and ranks:
            os.kill(ranks[0], signal.SIGKILL)
            return
        self.harmed[machine] = kind
        if kind == "cut":
            self.switch.run("ip", "link", "set", machine.name, "nomaster")
        elif kind == "terminate":
            self.run.jobs[machine].process.terminate()
        else:
            machine.signal_all(signal.SIGSTOP if kind == "stop" else signal.SIGKILL)

    def repair(self, machine):
        kind = self.harmed.pop(machine)
        if kind == "cut":
            self.switch.run("ip", "link", "set", machine.name, "master", "hub")
        elif kind == "stop":
            machine.signal_all(signal.SIGCONT)
        else:
            self.run.jobs[machine].wait()
            self.run.start(machine)


def test_a_hundred_faults_in_one_job(tmp_path):
    with cluster(4, tmp_path) as (switch, machines):
        launcher = ["--num-machines", "2:4", "--max-restarts", 100, "--use-fsdp"]
        run = ElasticRun(tmp_path, machines, 1200, *launcher)
        for machine in machines:
            run.start(machine)
        run.advance(1)
        faults = Faults(run, switch)
        for number in range(100):
            # The faults must keep up with the job, however fast the machine is.
            if run.done() < 100 + 7 * number:
                faults.pick_a_moment()
            faults.strike()
        print(f"\nthe last fault came at step {run.done()}")
        assert run.done() < run.steps
        for machine in list(faults.harmed):
            faults.repair(machine)
        for job in run.jobs.values():
            job.succeed()
        run.expect_like_one_process(2e-3)


def test_sixty_four_launchers_meet(machines):
    launch = [BIN / "muster", "launch", "--num-machines", "64:64", "--main-process-ip", "alpha"]
    start = time.monotonic()
    jobs = [
        machines[rank % 2].start(*launch, "--machine-rank", rank, "printenv", "RANK")
        for rank in range(64)
    ]
    assert sorted(int(job.succeed().split()[-1]) for job in jobs) == list(range(64))
    print(f"\nthey met and ended in {time.monotonic() - start:.1f} s")


def test_a_faulty_newcomer_is_sent_away_and_a_signalled_or_suspended_rank_is_replaced(tmp_path):
    with cluster(2, tmp_path) as (_, (first, second)):
        run = ElasticRun(tmp_path, [first, second], 1000, "--num-machines", "1:2")
        run.start(first)
        run.advance(1)
        second.run("mount", "-t", "tmpfs", "none", run.saved)
        run.start(second)
        assert run.jobs[second].wait() == 1
        assert "is not the same folder on all machines" in run.jobs[second].output()
        for number in (signal.SIGTERM, signal.SIGSTOP):
            run.advance(1)
            (rank,) = [pid for pid, name in first.processes().items() if name == "muster-train"]
            os.kill(rank, number)
            wait_until(lambda rank=rank: rank not in first.processes())
        assert "going on without beta" in run.jobs[first].succeed()
        run.expect_like_one_process(1e-4)


def test_steps_keep_their_first_size_and_only_the_same_run_is_resumed(tmp_path):
    with cluster(2, tmp_path) as (_, machines):
        run = ElasticRun(tmp_path, machines, 600, "--num-machines", "1:2")
        run.batch_flag = "--batch-size"
        for machine in machines:
            run.start(machine)
            run.advance(3)
        assert "DDP on 2 ranks" in run.jobs[machines[0]].succeed()
        run.expect_like_one_process(1e-4)
        run.lr = 0.5
        run.start(machines[0])
        assert run.jobs[machines[0]].wait() == 1
        assert "--lr was 0.0001, and is 0.5" in run.jobs[machines[0]].output()
