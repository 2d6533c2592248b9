"""Machines made of namespaces: each has its own name, network, /etc/hosts and /run."""

import os
import signal
import subprocess
import time
from pathlib import Path

ADDRESSES = {"alpha": "10.213.0.1", "beta": "10.213.0.2"}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


class Job:
    def __init__(self, command, log, **options):
        self.log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options
            )

    def output(self):
        return self.log.read_text()

    def wait(self):
        try:
            return self.process.wait(120)
        except subprocess.TimeoutExpired:
            raise AssertionError("the job did not end:\n" + self.output()) from None

    def succeed(self):
        assert self.wait() == 0, self.output()
        return self.output()


class Machine:
    def __init__(self, name, folder):
        self.name, self.address, self.folder, self.jobs = name, ADDRESSES[name], folder, []
        hosts = folder / f"hosts-{name}"
        lines = [f"{address} {other}" for other, address in ADDRESSES.items()]
        hosts.write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))
        script = (
            'hostname "$0" && mount --bind "$1" /etc/hosts && mount -t tmpfs none /run && '
            "ip link set lo up && echo ready && exec cat"
        )
        self.holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", script, name, hosts],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self.holder.stdout.readline() == b"ready\n", "namespaces cannot be made here"

    def start(self, *command, **variables):
        enter = [
            "nsenter",
            "-t",
            self.holder.pid,
            "--net",
            "--uts",
            "--mount",
            f"--wdns={self.folder}",
        ]
        log = self.folder / f"{self.name}-{len(self.jobs)}.log"
        self.jobs.append(Job(list(map(str, [*enter, *command])), log, env=os.environ | variables))
        return self.jobs[-1]

    def run(self, *command, **variables):
        return self.start(*command, **variables).succeed()

    def processes(self):
        """The names of all that run here, by their ids. Only this test can have started them."""
        network = Path(f"/proc/{self.holder.pid}/ns/net").readlink()
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            try:
                if (entry / "ns/net").readlink() == network:
                    found[int(entry.name)] = (entry / "comm").read_text().strip()
            except OSError:
                continue  # It has just ended.
        return found

    def shut_down(self):
        for pid in self.processes():
            try:
                os.kill(pid, signal.SIGKILL)
            except ProcessLookupError:
                continue
        for process in [self.holder, *(job.process for job in self.jobs)]:
            process.wait(30)


def connect(first, second):
    far_end = ["peer", "name", "wire", "netns", second.holder.pid]
    first.run("ip", "link", "add", "wire", "type", "veth", *far_end)
    for machine in (first, second):
        machine.run("ip", "address", "add", f"{machine.address}/24", "dev", "wire")
        machine.run("ip", "link", "set", "wire", "up")
