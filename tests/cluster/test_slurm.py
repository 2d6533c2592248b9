import pytest
from jobs import BIN, SmallRun

LAUNCH = [BIN / "muster", "launch", "--cpu"]
SHOW_PLACE = ["sh", "-c", "echo $(hostname) $RANK/$WORLD_SIZE $LOCAL_RANK $MASTER_ADDR"]


@pytest.mark.parametrize(
    "start",
    [
        pytest.param(["srun", "-N1", "-n3"], id="srun"),
        pytest.param(["srun", "-N2", "-n3", "--mpi=pmix"], id="srun-on-two-nodes"),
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
