"""Describes the machine and its software."""

import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path

PACKAGES = re.compile(
    r"torch|triton|accelerate|transformers|pytest.xdist|nvidia.(nccl|cudnn).cu\d+"
)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def lines_from(*command: str) -> list[str]:
    """Empty if it fails."""
    try:
        job = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return job.stdout.splitlines()


def gpus() -> list[str]:
    fields = "--query-gpu=name,memory.total,driver_version"
    return lines_from("nvidia-smi", fields, "--format=csv,noheader")


def labelled_value(file: str, label: str) -> str:
    found = re.search(rf"^{label}\s*:\s*(.*)", Path(file).read_text(), re.MULTILINE)
    return found[1] if found else "unknown"


def describe(checkout: Path) -> dict[str, str]:
    packages = {
        f"{package.name} {package.version}"
        for package in metadata.distributions()
        if PACKAGES.fullmatch(package.name or "")
    }
    tools = (os.environ.get("CXX", "g++"), "cmake")
    commit = lines_from("git", "-C", str(checkout), "describe", "--always", "--dirty")
    return {
        "GPUs (name, memory, driver)": "; ".join(gpus()) or "none",
        "Processor": f"{usable_cores()} cores of {labelled_value('/proc/cpuinfo', 'model name')}",
        "Memory": labelled_value("/proc/meminfo", "MemTotal"),
        "System": platform.platform(),
        "Tools": "; ".join((lines_from(x, "--version") or [f"no {x}"])[0] for x in tools),
        "Python": ", ".join([platform.python_version(), *sorted(packages)]),
        "Commit": "".join(commit) or "unknown",
    }
