"""Watches a job's memory from outside."""

import re
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common import TIMEOUT_SECONDS, Command

SAMPLE_SECONDS = 0.005


@dataclass(frozen=True)
class Usage:
    """Bytes are the sum of each process's own peak, so they bound the peak of the sum.

    A page that several processes share counts once for each.
    """

    private_and_shared_bytes: int
    #: The kernel's own record, which no sampling can miss. It includes the libraries' code.
    with_mapped_files_bytes: int
    seconds: float


def family_of(pid: int) -> list[int]:
    try:
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except (FileNotFoundError, ProcessLookupError):
        return []
    return [pid, *(member for child in children for member in family_of(int(child)))]


def memory_of(pid: int) -> dict[str, int]:
    """Empty once the process has ended."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return {}
    fields = (line.split() for line in lines if line.endswith(" kB"))
    return {name.rstrip(":"): int(kib) * 1024 for name, kib, _ in fields}


def watch(command: Command) -> Usage:
    own: dict[int, int] = {}
    resident: dict[int, int] = {}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            for pid in family_of(job.pid):
                if memory := memory_of(pid):
                    own[pid] = max(own.get(pid, 0), memory["RssAnon"] + memory["RssShmem"])
                    resident[pid] = memory["VmHWM"]
            if time.perf_counter() - start > TIMEOUT_SECONDS:
                job.terminate()
            time.sleep(SAMPLE_SECONDS)
    if job.returncode != 0:
        raise subprocess.CalledProcessError(job.returncode, command)
    return Usage(sum(own.values()), sum(resident.values()), time.perf_counter() - start)


def own_mib(pid: int, *, with_files: bool = False) -> float:
    """A page that several processes share counts for each in part. 0 once it has ended."""
    try:
        text = Path(f"/proc/{pid}/smaps_rollup").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    kinds = "Anon|Shmem|File" if with_files else "Anon|Shmem"
    return sum(int(kib) for kib in re.findall(rf"Pss_(?:{kinds}): +(\d+)", text)) / 1024


def samples(command: Command, output: Path, *, with_files: bool = False) -> Iterator[float]:
    """The memory of all of the job's processes, again and again until it ends."""
    return (sum(each.values()) for each in samples_by_process(command, output, with_files))


def peaks_of_processes(command: Command, output: Path) -> list[float]:
    peaks: dict[int, float] = {}
    for sample in samples_by_process(command, output, with_files=False):
        peaks |= {pid: max(mib, peaks.get(pid, 0)) for pid, mib in sample.items()}
    return list(peaks.values())


def samples_by_process(
    command: Command, output: Path, with_files: bool
) -> Iterator[dict[int, float]]:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with output.open("w") as file, subprocess.Popen(command, stdout=file) as job:
        while job.poll() is None:
            yield {pid: own_mib(pid, with_files=with_files) for pid in family_of(job.pid)}
            if time.monotonic() > deadline:
                job.terminate()
            time.sleep(0.01)
    if job.returncode != 0:
        raise subprocess.CalledProcessError(job.returncode, command)
