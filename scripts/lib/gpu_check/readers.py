"""Finds the figures and the telling lines in what a check has left."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

TAIL_LINES = 25
LONGEST_LINE = 300
#: Later failures are only named. They often have the same cause, and the log has them in full.
FAILURES_IN_DETAIL = 3


@dataclass
class Findings:
    figures: list[str] = field(default_factory=list)
    #: Any of these fails the check, whatever its status was.
    faults: list[str] = field(default_factory=list)


#: Takes the check's output, and the place where it was told to write JUnit's XML.
Reader = Callable[[str, Path], Findings]


def tail(text: str, count: int = TAIL_LINES) -> list[str]:
    return [line[:LONGEST_LINE] for line in text.splitlines() if line.strip()][-count:]


def read_build(output: str, _: Path) -> Findings:
    """A build that goes on past an error ends with lines that say nothing of it."""
    pattern = r"^FAILED: .*|^.*(?:\berror: |undefined reference to).*|^CMake Error.*(?:\n  .*)*"
    errors = "\n".join(dict.fromkeys(re.findall(pattern, output, re.MULTILINE)))
    return Findings(faults=[line[:LONGEST_LINE] for line in errors.splitlines()[:TAIL_LINES]])


def read_benchmark(output: str, _: Path) -> Findings:
    return Findings(figures=re.findall(r"^(?:\| |The losses differ).*", output, re.MULTILINE))


def cause_of_failure(test: ElementTree.Element) -> list[str]:
    """pytest gives the cause in a message. CTest gives the whole output, where it may be early."""
    output = test.findtext("system-out")
    if not output:
        return tail("\n".join(element.get("message", "") for element in test), 12)
    first = re.search(r"^.*(: Failure$|first failure|NCCL WARN)", output, re.MULTILINE)
    if first is None:
        return tail(output, 12)
    return tail("\n".join(output[first.start() :].splitlines()[:12]))


def read_tests(_: str, results: Path) -> Findings:
    """A test skips itself when it sees no GPU, and both pytest and CTest call that a success."""
    try:
        tests = list(ElementTree.parse(results).iter("testcase"))
    except (OSError, ElementTree.ParseError):
        return Findings(faults=["It left no results."])
    skipped = [t for t in tests if t.find("skipped") is not None or t.get("status") == "disabled"]
    failed = [t for t in tests if t.find("failure") is not None or t.find("error") is not None]
    passed = [test for test in tests if test not in skipped + failed]

    findings = Findings([f"{len(passed)} passed, {len(failed)} failed, {len(skipped)} skipped"])
    for test in tests:
        for figure in test.iterfind("properties/property[@name='figure']"):
            findings.figures.append(figure.get("value", ""))
    for number, test in enumerate(failed):
        findings.faults.append(f"Failed: {test.get('name')}")
        if number < FAILURES_IN_DETAIL:
            findings.faults += [f"    {line}" for line in cause_of_failure(test)]
    findings.faults += [f"Skipped, and so not checked: {test.get('name')}" for test in skipped]
    if not tests:
        findings.faults.append("No test ran.")
    return findings
