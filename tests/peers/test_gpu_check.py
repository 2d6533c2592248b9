"""How scripts/gpu-check runs its stages, with shell commands for checks."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from gpu_check.readers import read_benchmark, read_build, read_tests
from gpu_check.report import Report
from gpu_check.runner import Runner
from gpu_check.stages import RESULTS, ROOT, Check, Stage


def shell(script, needs=(), read=read_benchmark):
    return Check(script, ["sh", "-c", script], read, needs)


def build(targets):
    names = " ".join(targets)
    script = f"echo {names} >>builds; case '{names}' in *broken*) echo 'a.cpp:1: error: no'; esac"
    return Check("Building", ["sh", "-c", f"{script}; seq 100"], read_build)


def run_here(folder, stages, seconds):
    os.chdir(folder)
    report = Report(folder, stages, {"Processor": "this one"}, rehearse=True)
    runner = Runner(report, seconds, build)
    for progress in report.progress:
        runner.run(progress)
    return [progress.status.name for progress in report.progress]


def run_stages(folder, *, seconds=60, **checks):
    """In a process of its own, since a runner ends all processes below it."""
    stages = [Stage(name, "", each) for name, each in checks.items()]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        statuses = pool.submit(run_here, folder, stages, seconds).result()
    return statuses, (folder / "report.md").read_text()


def test_it_goes_on_past_a_failure_and_reports_as_it_goes(tmp_path):
    statuses, report = run_stages(
        tmp_path,
        first=[shell("seq 1000; exit 3"), shell("echo '| speed |' $((6 * 7))")],
        second=[Check("Absent", ["/no/such/program"], read_benchmark)],
        third=[shell("cp report.md so-far")],
    )
    assert statuses == ["FAILED", "FAILED", "PASSED"]
    for part in (
        "NO GPU RAN",
        "this one",
        "status 3",
        "    1000\n",
        "| speed | 42",
        "cannot start",
    ):
        assert part in report
    assert "    500\n" not in report
    assert "\n500\n" in (tmp_path / "first.log").read_text()
    so_far = (tmp_path / "so-far").read_text()
    assert "| first | FAILED" in so_far
    assert "| third | STARTED, NOT FINISHED" in so_far


def test_a_hang_ends_with_all_that_it_started_and_leaves_time_for_the_next_check(tmp_path):
    orphan = "(setsid sh -c 'echo $$ >pid; exec sleep 300' &)"
    statuses, report = run_stages(
        tmp_path, seconds=4, hang=[shell(f"{orphan}; sleep 300"), shell("true")]
    )
    assert statuses == ["TIMED_OUT"]
    assert "true: passed" in report
    assert not Path("/proc", (tmp_path / "pid").read_text().strip()).exists()


def test_a_stage_builds_what_it_lacks_but_tries_no_broken_target_twice(tmp_path):
    statuses, report = run_stages(
        tmp_path,
        first=[shell("true", ["a"]), shell("true", ["a"])],
        second=[shell("touch ran", ["a", "broken"])],
        third=[shell("touch ran", ["a", "broken", "b"]), shell("true", ["a", "b"])],
    )
    assert statuses == ["PASSED", "FAILED", "FAILED"]
    assert (tmp_path / "builds").read_text().splitlines() == ["a", "a broken", "a b"]
    assert not (tmp_path / "ran").exists()
    assert "a.cpp:1: error: no" in report


def test_a_later_run_keeps_the_earlier_report_and_log(tmp_path):
    run_stages(tmp_path, only=[shell("echo $((6 * 7)); false")])
    _, report = run_stages(tmp_path, only=[shell("true")])
    assert report.index("| only | passed") < report.index("| only | FAILED")
    assert "\n42\n" in (tmp_path / "only.log").read_text()


@pytest.mark.parametrize(
    ("body", "status", "line"),
    [
        ("record_property('figure', 'fast')", "PASSED", "1 passed, 0 failed, 0 skipped\n    fast"),
        ("pytest.skip()", "FAILED", "Skipped, and so not checked: test_it"),
        ("assert 6 * 7 == 41", "FAILED", "Failed: test_it\n        assert (6 * 7) == 41"),
    ],
)
def test_only_a_test_that_ran_can_pass(tmp_path, body, status, line):
    (tmp_path / "test_a.py").write_text(f"import pytest\ndef test_it(record_property): {body}\n")
    command = [sys.executable, "-m", "pytest", "--junit-xml", RESULTS, "-o", "junit_family=xunit1"]
    statuses, report = run_stages(tmp_path, tests=[Check("Tests", command, read_tests)])
    assert statuses == [status]
    assert line in report


def test_no_results_are_no_pass(tmp_path):
    assert run_stages(tmp_path, tests=[shell("true", read=read_tests)])[0] == ["FAILED"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--rehearse", "nvlink"], "there is no stage nvlink; choose from build, step, nccl"),
        (["--rehearse", "--limit", "0"], "--limit is 0"),
        (["--rehearse", "--output", "/dev/null/report"], "choose another --output"),
    ],
)
def test_bad_arguments_are_refused(words, message):
    job = subprocess.run([ROOT / "scripts/gpu-check", *words], capture_output=True, text=True)
    assert job.returncode == 2
    assert message in job.stderr
