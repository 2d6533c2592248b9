"""The report, which is true at any moment, because a run may be killed."""

import enum
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpu_check.stages import Stage


class Status(enum.Enum):
    NOT_RUN = "not run"
    STARTED = "STARTED, NOT FINISHED"
    PASSED = "passed"
    FAILED = "FAILED"
    TIMED_OUT = "TIMED OUT"


@dataclass(frozen=True)
class Outcome:
    """Of one check."""

    name: str
    status: Status
    seconds: float
    lines: Sequence[str] = ()

    def text(self) -> str:
        block = "".join(f"\n    {line}" for line in self.lines)
        return f"{self.name}: {self.status.value}, {self.seconds:.0f} s\n{block}".rstrip()


@dataclass
class Progress:
    """Of one stage."""

    stage: Stage
    status: Status = Status.NOT_RUN
    outcomes: list[Outcome] = field(default_factory=list)

    def row(self) -> str:
        seconds = f"{sum(each.seconds for each in self.outcomes):.0f}" if self.outcomes else ""
        return f"| {self.stage.name} | {self.status.value} | {seconds} | {self.stage.purpose} |"


class Report:
    """Earlier runs that used the same folder stay in the file, below this one."""

    def __init__(
        self, folder: Path, stages: Sequence[Stage], machine: Mapping[str, str], rehearse: bool
    ) -> None:
        self.file = folder / "report.md"
        self.progress = [Progress(stage) for stage in stages]
        self._earlier = self.file.read_text(errors="replace") if self.file.exists() else ""
        self._machine = "\n".join(f"- {name}: {value}" for name, value in machine.items())
        self._title = "# Rehearsal: NO GPU RAN" if rehearse else "# GPU check"
        self._title += time.strftime(", %Y-%m-%d %H:%M:%S UTC", time.gmtime())
        if rehearse:
            self._title += (
                "\n\nCPUs and the mock device stood in for it, so no status or figure here says"
                " anything of CUDA or NCCL."
            )

    def summary(self) -> str:
        table = ["| Stage | Status | Seconds | Checks |", "| --- | --- | --- | --- |"]
        table += [each.row() for each in self.progress]
        return "\n\n".join([self._title, "\n".join(table), self._machine])

    def save(self) -> None:
        parts = [self.summary()]
        for each in self.progress:
            if each.status is not Status.NOT_RUN:
                parts.append(f"## {each.stage.name}\n\nIts log is {each.stage.name}.log.")
                parts += [outcome.text() for outcome in each.outcomes]
        draft = self.file.with_suffix(".tmp")
        draft.write_text("\n\n".join([*parts, self._earlier]).rstrip() + "\n", encoding="utf-8")
        draft.replace(self.file)
