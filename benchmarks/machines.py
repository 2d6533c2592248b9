"""Machines made of namespaces: each has its own name, network, /etc/hosts and /run."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

NAMES = ["alpha", "beta", "gamma", "delta"]
ADDRESSES = {name: f"10.213.0.{number}" for number, name in enumerate(NAMES, 1)}


T = TypeVar("T")


def wait_until(condition: Callable[[], T], seconds: float = 60) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("it did not happen in time")
        time.sleep(0.01)
    return result


class Job:
    def __init__(self, command: Sequence[str], log: Path, variables: Mapping[str, str]) -> None:
        self.log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=variables
            )

    def output(self) -> str:
        return self.log.read_text()

    def wait(self, seconds: float = 120) -> int:
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise TimeoutError("the job did not end:\n" + self.output()) from None

    def succeed(self, seconds: float = 120) -> str:
        if self.wait(seconds) != 0:
            raise ChildProcessError(self.output())
        return self.output()


class Machine:
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.address, self.folder = name, ADDRESSES.get(name, ""), folder
        self.jobs: list[Job] = []
        self.hosts = folder / f"hosts-{name}"
        lines = [f"{address} {other}" for other, address in ADDRESSES.items()]
        self.hosts.write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))
        script = (
            'hostname "$0" && mount --bind "$1" /etc/hosts && mount -t tmpfs none /run && '
            "ip link set lo up && echo ready && exec cat"
        )
        self.holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", script, name, self.hosts],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not self.holder.stdout or self.holder.stdout.readline() != b"ready\n":
            raise PermissionError("namespaces cannot be made here")

    def start(self, *command: object, **variables: str) -> Job:
        enter = ["nsenter", "-t", self.holder.pid, "--net", "--uts", "--mount"]
        words = [str(word) for word in [*enter, f"--wdns={self.folder}", *command]]
        log = self.folder / f"{self.name}-{len(self.jobs)}.log"
        self.jobs.append(Job(words, log, os.environ | variables))
        return self.jobs[-1]

    def run(self, *command: object, **variables: str) -> str:
        return self.start(*command, **variables).succeed()

    def processes(self) -> dict[int, str]:
        """The names of all that run here, by their ids. Only this object can have started them."""
        network = Path(f"/proc/{self.holder.pid}/ns/net").readlink()
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # It has just ended.
                if (entry / "ns/net").readlink() == network:
                    found[int(entry.name)] = (entry / "comm").read_text().strip()
        return found

    def signal_all(self, number: int) -> None:
        """With SIGKILL the machine crashes, and with SIGSTOP it hangs."""
        # A job that has just been started may not have entered the namespaces yet.
        started = {job.process.pid for job in self.jobs if job.process.poll() is None}
        for pid in [*started, *self.processes().keys() - started - {self.holder.pid}]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def shut_down(self) -> None:
        self.signal_all(signal.SIGKILL)
        self.holder.kill()
        for process in [self.holder, *(job.process for job in self.jobs)]:
            process.wait(30)


@contextlib.contextmanager
def cluster(count: int, folder: Path) -> Iterator[tuple[Machine, list[Machine]]]:
    """A switch, whose ports have the machines' names, and the machines, each with its `wire`."""
    with contextlib.ExitStack() as stack:
        made = []
        for name in ["switch", *NAMES[:count]]:
            made.append(Machine(name, folder))
            stack.callback(made[-1].shut_down)
        switch, *machines = made
        switch.run("ip", "link", "add", "hub", "up", "type", "bridge")
        for machine in machines:
            far_end = ["peer", "name", "wire", "netns", machine.holder.pid]
            switch.run("ip", "link", "add", machine.name, "type", "veth", *far_end)
            switch.run("ip", "link", "set", machine.name, "up", "master", "hub")
            machine.run("ip", "address", "add", f"{machine.address}/24", "dev", "wire")
            machine.run("ip", "link", "set", "wire", "up")
        yield switch, machines
