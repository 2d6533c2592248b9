import json
import sys

import pytest
from jobs import BIN, GLOO_SUM, SmallRun, launch, run

ACCELERATE_GATHER = """
import torch
from accelerate import Accelerator
accelerator = Accelerator()
rank = accelerator.process_index
print(rank, accelerator.gather(torch.tensor([rank])).tolist())
accelerator.end_training()
"""

ACCELERATE_SETTINGS = """
import torch
from accelerate import Accelerator
accelerator = Accelerator(gradient_accumulation_steps=3)
model = torch.nn.Linear(2, 2)
model.register_forward_hook(lambda _, __, result: print("computed in", result.dtype))
inner = torch.nn.Sequential(model)
accelerator.prepare(inner)(torch.ones(2))
print("accumulates", accelerator.gradient_accumulation_steps)
accelerator.end_training()
"""

FSDP_PLUGIN = """
import json
from accelerate import FullyShardedDataParallelPlugin
plugin = FullyShardedDataParallelPlugin(sync_module_states=False)
print(json.dumps([
    plugin.sharding_strategy.name, plugin.cpu_offload.offload_params, plugin.state_dict_type.name,
    plugin.auto_wrap_policy.__name__, plugin.transformer_cls_names_to_wrap, plugin.min_num_params,
    plugin.activation_checkpointing, plugin.ignored_modules, plugin.use_orig_params,
]))
"""

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node", 3]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 3]


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMPI_MCA_pml", "ob1")
    monkeypatch.setenv("OMPI_MCA_btl", "self,vader")


def test_python_ranks_meet_on_the_port_that_the_launcher_holds():
    assert {"0 3", "1 3"} <= set(launch(2, sys.executable, "-c", GLOO_SUM).splitlines())


@pytest.mark.parametrize("no_gpu", ["MUSTER_CPU=true", "CUDA_VISIBLE_DEVICES="])
def test_a_program_on_accelerate_runs_as_one_job(no_gpu):
    start = ["env", no_gpu, BIN / "muster", "launch", "--num-processes", 2]
    lines = run(*start, sys.executable, "-c", ACCELERATE_GATHER).splitlines()
    assert {"0 [0, 1]", "1 [0, 1]"} <= set(lines)


@pytest.mark.parametrize(
    ("flags", "dtype", "steps"),
    [
        ([], "float32", 3),
        (["--mixed-precision", "bf16", "--gradient-accumulation-steps", 4], "bfloat16", 4),
    ],
)
def test_settings_reach_a_program_on_accelerate(flags, dtype, steps):
    lines = launch(2, *flags, sys.executable, "-c", ACCELERATE_SETTINGS).splitlines()
    assert lines.count(f"computed in torch.{dtype}") == 2
    assert lines.count(f"accumulates {steps}") == 2


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--fsdp-min-num-params 200",
            '["FULL_SHARD", false, "SHARDED_STATE_DICT", "size_based_auto_wrap_policy", null, 200, '
            "false, null, true]",
        ),
        (
            "--fsdp-sharding-strategy SHARD_GRAD_OP --fsdp-offload-params true "
            "--fsdp-state-dict-type FULL_STATE_DICT --fsdp-transformer-layer-cls-to-wrap A,B "
            "--activation-checkpointing true --fsdp-ignored-modules head",
            '["SHARD_GRAD_OP", true, "FULL_STATE_DICT", "transformer_auto_wrap_policy", '
            '["A", "B"], null, true, "head", true]',
        ),
    ],
)
def test_accelerate_reads_the_settings_of_fsdp(flags, expected):
    # It only reads them, so the GPU need not exist.
    start = ["env", "CUDA_VISIBLE_DEVICES=0", "MUSTER_CPU=false", BIN / "muster", "launch"]
    fsdp = ["--gpu-ids", 0, "--use-fsdp", *flags.split()]
    assert json.loads(run(*start, *fsdp, sys.executable, "-c", FSDP_PLUGIN)) == json.loads(expected)


@pytest.mark.parametrize(
    "start",
    [
        pytest.param([*TORCHRUN, "--standalone", "--local-addr", "127.0.0.1"], id="torchrun"),
        pytest.param(MPIRUN, id="mpirun"),
        pytest.param([*MPIRUN, "-x", "MUSTER_BACKEND=mpi"], id="mpirun-with-mpi"),
    ],
)
def test_a_muster_program_runs_under_other_launchers(tmp_path, start):
    job = SmallRun(tmp_path)
    output = run("env", "MUSTER_CPU=true", "MUSTER_USE_FSDP=true", *start, *job.command(3))
    assert "FSDP on 3 ranks" in output
    job.expect_like_pytorch()
