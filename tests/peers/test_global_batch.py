"""The same steps at any rank count, and what is logged of them."""

import json
import re

import pytest
from jobs import BIN, SmallRun, kill_a_rank_after, launch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def with_global_batch(run, *flags):
    command = run.command(1)
    command[command.index("--batch-size")] = "--global-batch-size"
    return [*command, *flags]


@pytest.mark.parametrize(
    ("ranks", "launcher", "flags"),
    [
        (1, [], ["--max-batch-size", 2]),
        (3, [], []),
        (3, ["--use-fsdp", "--gradient-accumulation-steps", 2], ["--dispatch-batches"]),
        (6, ["--use-fsdp"], ["--num-workers", 2]),
        (4, ["--pp-size", 2], ["--max-batch-size", 2]),
    ],
)
def test_a_global_batch_trains_as_one_process_does(tmp_path, ranks, launcher, flags):
    run = SmallRun(tmp_path, padded=True, rows=5)
    launch(ranks, *launcher, *with_global_batch(run, *flags))
    run.expect_like_pytorch()


def test_the_short_last_step_and_the_held_out_loss_do_not_depend_on_the_ranks(tmp_path):
    run = SmallRun(tmp_path, padded=True, rows=5)
    flags = ["--epochs", 2, "--shuffle", "--eval-data", run.data]
    found = []
    for ranks, command in [
        (1, [*run.command(1), *flags, "--batch-size", 9]),
        (4, with_global_batch(run, *flags, "--global-batch-size", 9, "--max-batch-size", 2)),
    ]:
        held_out = re.findall(r"held-out loss (\S+)", launch(ranks, *command))
        found.append([*run.losses_of_muster(), *map(float, held_out)])
    assert len(found[0]) == 6 + 2
    assert found[1] == pytest.approx(found[0], abs=1e-5)


def test_trackers_hold_each_step_once_after_a_resume_and_lose_nothing(tmp_path):
    run = SmallRun(tmp_path)
    command = [*run.command(2), "--steps", 200, "--resume", "--checkpoint-dir", tmp_path / "saved"]
    command += [
        "--checkpoint-every",
        100,
        "--log-with",
        "jsonl,tensorboard",
        "--logging-dir",
        tmp_path,
    ]
    kill_a_rank_after(110, run, [BIN / "muster", "launch", "--cpu", "--num-processes", 2], command)
    launch(2, *command)
    logs = tmp_path / "muster-train"

    def steps_in(name):
        return [
            record["step"] for record in map(json.loads, (logs / name).open()) if "step" in record
        ]

    assert steps_in("metrics.jsonl") == list(range(1, 201))
    assert steps_in("abandoned.jsonl")[:9] == list(range(101, 110))
    events = EventAccumulator(str(logs), {"scalars": 0}).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 201))


def test_a_restart_takes_back_no_record_of_another_run(tmp_path):
    command = [*SmallRun(tmp_path).command(1), "--log-with", "jsonl", "--logging-dir", tmp_path]
    launch(1, *command)
    failing = '[ $TORCHELASTIC_RESTART_COUNT != 0 ] && "$@" && [ $TORCHELASTIC_RESTART_COUNT = 2 ]'
    launch(1, "--max-restarts", 2, "sh", "-c", failing, "-", *command)
    records = map(json.loads, (tmp_path / "muster-train/metrics.jsonl").open())
    assert [record["step"] for record in records if "step" in record] == [1, 2, 3, 4] * 2
