"""Runs stages: each within its time, and whatever became of the others."""

import shlex
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from gpu_check import processes
from gpu_check.readers import tail
from gpu_check.report import Outcome, Progress, Report, Status
from gpu_check.stages import RESULTS, Check

#: Of a stage's remaining time, what a check may take when others come after it. So one that hangs
#: does not cost the rest their turn.
SHARE_OF_TIME = 0.75


def run_check(check: Check, log: Path, seconds: float) -> Outcome:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.xml"
        command = [str(results) if word == RESULTS else word for word in check.command]
        settings = [f"{name}={value}" for name, value in check.variables.items()]
        with log.open("a") as file:
            print(time.strftime("\n=== %F %T UTC", time.gmtime()), file=file)
            print("$", shlex.join(["env", *settings, *command]), file=file)
        offset = log.stat().st_size
        code = processes.run(command, check.variables, log, seconds)
        output = log.read_bytes()[offset:].decode(errors="replace")
        findings = check.read(output, results)

    status, trouble = Status.PASSED, findings.faults
    if code is None:
        status, trouble = Status.TIMED_OUT, [*trouble, "Its last output:", *tail(output)]
    elif code != 0 or trouble:
        status = Status.FAILED
        if code != 0 and len(trouble) <= 1:
            trouble = [*trouble, f"It ended with status {code}. Its last output:", *tail(output)]
    return Outcome(check.name, status, time.monotonic() - start, [*findings.figures, *trouble])


class Runner:
    """`build` gives the check that builds some targets. Without it, all are taken to be built."""

    def __init__(
        self, report: Report, seconds: float, build: Callable[[Sequence[str]], Check] | None
    ) -> None:
        self._report, self._seconds, self._build = report, seconds, build
        self._built: set[str] = set()
        #: Sets of targets of which one does not build. To try again would only cost time.
        self._broken: list[set[str]] = []
        processes.adopt_orphans()

    def run(self, progress: Progress) -> None:
        deadline = time.monotonic() + self._seconds
        progress.status = Status.STARTED
        self._report.save()
        print(f"\n== {progress.stage.name}: {progress.stage.purpose}", flush=True)
        for check in progress.stage.checks:
            if not self._provide(check.needs, progress, deadline):
                self._record(progress, Outcome(check.name, Status.NOT_RUN, 0, ["It is not built."]))
                continue
            share = 1 if check is progress.stage.checks[-1] else SHARE_OF_TIME
            self._run_check(check, progress, share * (deadline - time.monotonic()))

        statuses = {outcome.status for outcome in progress.outcomes}
        if statuses == {Status.PASSED}:
            progress.status = Status.PASSED
        elif Status.TIMED_OUT in statuses and Status.FAILED not in statuses:
            progress.status = Status.TIMED_OUT
        else:
            progress.status = Status.FAILED
        self._report.save()

    def _provide(self, targets: Sequence[str], progress: Progress, deadline: float) -> bool:
        """Builds them if need be, and tells whether they are there."""
        if self._build is None or self._built.issuperset(targets):
            return True
        if any(broken.issubset(targets) for broken in self._broken):
            return False
        status = self._run_check(self._build(targets), progress, deadline - time.monotonic())
        if status is Status.PASSED:
            self._built.update(targets)
        elif status is Status.FAILED:
            self._broken.append(set(targets))
        return status is Status.PASSED

    def _run_check(self, check: Check, progress: Progress, seconds: float) -> Status:
        if seconds > 0:
            log = self._report.file.with_name(f"{progress.stage.name}.log")
            outcome = run_check(check, log, seconds)
        else:
            outcome = Outcome(check.name, Status.TIMED_OUT, 0, ["The stage had no time left."])
        self._record(progress, outcome)
        return outcome.status

    def _record(self, progress: Progress, outcome: Outcome) -> None:
        progress.outcomes.append(outcome)
        self._report.save()
        print(outcome.text(), flush=True)
