"""Without shuffling, each rank gets the examples that Accelerate would give it."""

import json
import sys
from itertools import product

import loading
import pytest
from jobs import BIN, launch
from loading import Case, batches_of

PROBE = BIN.parent / "tests/bin/probe"
BOTH = (0, 1)


def run_cases(folder, ranks, cases, *program):
    file = folder / "cases"
    file.write_text("".join(" ".join(map(str, case)) + "\n" for case in cases))
    lines = launch(ranks, "--timeout", 60, *program, file).splitlines()
    results = [json.loads(line) for line in lines if line.startswith("[[")]
    return dict(zip(cases, results, strict=True))


def grid(ranks, **values):
    cases = map(Case._make, product(*(values[field] for field in Case._fields)))
    return [case for case in cases if not case.split or case.batch_size % ranks == 0]


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_sharded_data(tmp_path, ranks):
    shared = {"dispatch": [0], "batch_size": {1, 3, ranks}, "split": BOTH, "drop_last": BOTH}
    cases = [
        *grid(ranks, stream=[0], count=range(19), even=BOTH, skipped=[0], **shared),
        # Accelerate fills a stream's last batch whatever even_batches says.
        *grid(ranks, stream=[1], count=range(19), even=[1], skipped=[0], **shared),
        *grid(ranks, stream=BOTH, count=[17], even=[1], skipped=[1, 2], **shared),
    ]
    expected = {case: [batches_of(case, ranks, rank) for rank in range(ranks)] for case in cases}
    assert run_cases(tmp_path, ranks, cases, PROBE, "batches") == expected


@pytest.mark.parametrize("ranks", [3])
def test_dispatched_data(tmp_path, monkeypatch, ranks):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    values = {"stream": BOTH, "dispatch": [1], "split": BOTH, "even": [1], "drop_last": BOTH}
    cases = [
        case
        for case in grid(
            ranks, count=range(ranks, 14), batch_size=[2, ranks], skipped=[0], **values
        )
        # Accelerate fails on an epoch with no batch.
        if not case.drop_last or case.count >= case.batch_size * (1 if case.split else ranks)
    ]
    expected = run_cases(tmp_path, ranks, cases, sys.executable, loading.__file__)
    assert run_cases(tmp_path, ranks, cases, PROBE, "batches") == expected
