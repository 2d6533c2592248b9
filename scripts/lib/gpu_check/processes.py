"""Runs a command within a time limit, and leaves none of its processes behind."""

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
GRACE_SECONDS = 3.0
PAUSE_SECONDS = 0.05


def adopt_orphans() -> None:
    """Ranks and compilers have sessions or groups of their own, and can outlive their parents."""
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "cannot become the parent of orphaned processes")


def running_descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            # As in `12 (a name) S 11`.
            state, parent = file.read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(file.parent.name))
    family = [os.getpid()]
    for process in family:
        family += children.pop(process, [])
    return family[1:]


def end_descendants() -> None:
    """SIGTERM comes first, so that a build can remove its half-written files."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        deadline = time.monotonic() + GRACE_SECONDS
        told: set[int] = set()
        while (left := set(running_descendants())) and time.monotonic() < deadline:
            for process in left - told:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, number)
            told |= left
            time.sleep(PAUSE_SECONDS)


def reap(job: subprocess.Popen[bytes]) -> None:
    """Adopted processes too, or they would keep their process groups alive as zombies."""
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid == job.pid and job.returncode is None:
                job.wait()
            else:
                os.waitpid(ended.si_pid, 0)


def run(
    command: Sequence[str], variables: Mapping[str, str], log: Path, seconds: float
) -> int | None:
    """Appends its output to the log. Returns its status, or None if its time ran out."""
    with log.open("ab") as output:
        try:
            job = subprocess.Popen(
                command,
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        except OSError as error:
            output.write(f"cannot start {command[0]}: {error.strerror}\n".encode())
            return 127
    deadline = time.monotonic() + seconds
    try:
        while job.returncode is None and time.monotonic() < deadline:
            time.sleep(PAUSE_SECONDS)
            reap(job)
        return job.returncode
    finally:
        end_descendants()
        reap(job)
