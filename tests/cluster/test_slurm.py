import os
from pathlib import Path

import pytest
from jobs import BIN, SmallRun

from benchmarks.machines import wait_until

LAUNCH = [BIN / "muster", "launch", "--cpu"]
SHOW_PLACE = ["sh", "-c", "echo $(hostname) $RANK/$WORLD_SIZE $LOCAL_RANK $MASTER_ADDR"]


@pytest.mark.parametrize(
    "start",
    [
        pytest.param(["srun", "-N1", "-n3"], id="srun"),
        pytest.param(["srun", "-N2", "-n3", "--mpi=pmix"], id="srun-on-two-nodes"),
        pytest.param(["srun", "-N2", "-n3"], id="srun-over-tcp"),
        pytest.param(["salloc", "-N1", "-n3", "-w", "alpha", *LAUNCH], id="launch"),
        pytest.param(
            ["salloc", "-N2", "-n3", *LAUNCH, "--backend", "mpi"], id="launch-on-two-nodes"
        ),
    ],
)
def test_trains_as_one_process_does(machines, slurm, tmp_path, start):
    run = SmallRun(tmp_path)
    output = machines[0].run(
        *start, *run.command(3), MUSTER_CPU="true", MUSTER_USE_FSDP="true", **slurm
    )
    assert "FSDP on 3 ranks" in output
    run.expect_like_pytorch()


def test_a_launcher_on_each_node_needs_no_flags_to_find_the_others(machines, slurm):
    output = machines[0].run("srun", "-N2", *LAUNCH, "--num-processes", 4, *SHOW_PLACE, **slurm)
    assert sorted(line for line in output.splitlines() if "waiting" not in line) == [
        "alpha 0/4 0 alpha",
        "alpha 1/4 1 alpha",
        "beta 2/4 0 alpha",
        "beta 3/4 1 alpha",
    ]


def test_a_batch_job_is_not_taken_for_the_step_that_submitted_it(machines, slurm, tmp_path):
    launch = " ".join(map(str, LAUNCH))
    script = f"{launch} printenv WORLD_SIZE && srun -n2 {launch} printenv GROUP_RANK"
    submit = ["sbatch", "--wait", "-w", "alpha", "-n3", "-o", tmp_path / "out", "--wrap", script]
    machines[0].run("srun", "-w", "beta", "-n1", *submit, **slurm)
    assert sorted((tmp_path / "out").read_text().split()) == ["0", "1", "3", "3", "3"]


def test_nodes_that_would_stay_idle_are_pointed_out(machines, slurm):
    assert "has 2 nodes" in machines[0].run("salloc", "-N2", *LAUNCH, "true", **slurm)


def test_the_batch_script_saves_before_its_time_is_up_and_is_requeued(machines, slurm, tmp_path):
    run = SmallRun(tmp_path)
    script = Path(__file__).parents[2] / "configs/slurm/elastic.sbatch"
    saving = ["--checkpoint-dir", tmp_path / "saved", "--steps", 10**9]
    variables = slurm | {"PATH": f"{BIN}:{os.environ['PATH']}", "MUSTER_CPU": "true"}
    submit = ["sbatch", "--parsable", "--nodes=2", "-o", tmp_path / "out", script]
    job = machines[0].run(*submit, *run.command(2), *saving, **variables).strip()
    wait_until(lambda: run.metrics.exists() and run.metrics.stat().st_size > 0)
    machines[0].run("scancel", "--batch", "--signal=USR1", job, **slurm)
    wait_until(lambda: "Restarts=1" in machines[0].run("scontrol", "show", "job", job, **slurm))
    steps = len(run.losses_of_muster())
    assert (tmp_path / f"saved/checkpoint-{steps}").is_dir()
    assert "2 ranks on 2 machines" in (tmp_path / "out").read_text()
