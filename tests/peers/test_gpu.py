"""The programs on a GPU, against Transformers on the CPU. scripts/gpu-check runs these."""

import json

import pytest
import torch
from inference import FLAN, Inference, prompts, random_model
from jobs import BIN, SmallRun, load_strictly, run
from safetensors.torch import load_file

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

FSDP = ["--use-fsdp"]
FAMILIES = [("gpt2", {}), ("llama", {}), ("t5", FLAN | {"initializer_factor": 2.0})]
MAPS = {
    "resident": {"": 0},
    "cpu": {"": "cpu", "lm_head": 0},
    "disk": {"": "disk", "lm_head": 0},
}


@pytest.fixture(autouse=True)
def _full_float32(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")


def on_gpus(ranks, flags, *command):
    """With too few GPUs, the ranks pose as machines, as in tests/ranks/rank-tests.sh."""
    pose = "NCCL_HOSTID=$RANK NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo"
    shared = ranks > torch.cuda.device_count()
    wrapper = ["sh", "-c", f'{pose} exec "$@"', "-"] if shared else []
    launcher = [BIN / "muster", "launch", "--backend", "nccl", "--num-processes", ranks]
    return run(*launcher, *flags, *wrapper, *command)


@pytest.mark.parametrize(
    ("kind", "settings", "ranks", "flags"),
    [
        ("gpt2", {}, 1, []),
        ("gpt2", {}, 3, FSDP),
        ("llama", {}, 2, []),
        ("llama", {}, 2, [*FSDP, "--fsdp-offload-params", "true"]),
        ("t5", FLAN, 2, [*FSDP, "--fsdp-activation-checkpointing", "true"]),
    ],
)
def test_trains_as_transformers_does(tmp_path, kind, settings, ranks, flags):
    job = SmallRun(tmp_path, random_model(kind, **settings), padded=True)
    on_gpus(ranks, flags, *job.command(ranks), "--load-mode", "rank0")
    job.expect_like_pytorch()


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_mixed_precision_is_as_near_as_autocast(tmp_path, precision, dtype):
    job = SmallRun(tmp_path, random_model("gpt2"))
    exact = torch.tensor(job.train_in_pytorch(load_strictly(job.model)))
    on_gpus(2, [*FSDP, "--mixed-precision", precision], *job.command(2))
    error = (torch.tensor(job.losses_of_muster()) - exact).abs().max()
    assert job.TOLERANCE < error < torch.finfo(dtype).eps * exact.max()


@pytest.mark.parametrize(("ranks", "flags"), [(1, []), (2, FSDP)])
def test_a_resumed_run_drops_out_the_same_elements(tmp_path, ranks, flags):
    job = SmallRun(tmp_path)
    command = job.command(ranks)
    command[command.index("--dropout") + 1] = 0.3
    on_gpus(ranks, flags, *command)
    losses, weights = job.losses_of_muster(), load_file(job.output / "model.safetensors")
    resuming = ["--checkpoint-dir", tmp_path / "shelf", "--resume", "--async-save", "--steps"]
    on_gpus(ranks, flags, *command, *resuming, 2)
    assert "resuming after step 2" in on_gpus(ranks, flags, *command, *resuming, 4)
    assert job.losses_of_muster() == pytest.approx(losses, abs=job.TOLERANCE, rel=0)
    resumed = load_file(job.output / "model.safetensors")
    torch.testing.assert_close(resumed, weights, atol=job.TOLERANCE, rtol=0)


def test_a_checkpoint_goes_from_gpus_to_cpus_and_back(tmp_path):
    job = SmallRun(tmp_path)
    resuming = ["--checkpoint-dir", tmp_path / "shelf", "--resume", "--steps"]
    on_gpus(2, FSDP, *job.command(2), *resuming, 1)
    run("env", "MUSTER_CPU=true", *job.command(1), *resuming, 2)
    on_gpus(1, [], *job.command(1), *resuming, 4, "--profile", tmp_path / "profile")
    job.expect_like_pytorch()


@pytest.mark.parametrize("place", MAPS)
@pytest.mark.parametrize(("kind", "settings"), FAMILIES)
def test_generates_the_same_tokens_wherever_the_weights_rest(tmp_path, kind, settings, place):
    model, inputs = (
        random_model(kind, **settings),
        prompts(side="right" if kind == "t5" else "left"),
    )
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = None, 0
    job, file = Inference(tmp_path, model, inputs), tmp_path / "map.json"
    file.write_text(json.dumps(MAPS[place]))
    run(*job.command("--max-new-tokens", 8, "--device-map", file))
    expected = model.generate(**inputs, max_new_tokens=8)
    assert job.take_output("sequences").tolist() == expected.tolist()


def test_generates_on_sharded_ranks(tmp_path):
    model, inputs = random_model("llama", eos_token_id=None), prompts()
    job = Inference(tmp_path, model, inputs)
    on_gpus(2, FSDP, *job.command("--max-new-tokens", 8))
    expected = model.generate(**inputs, max_new_tokens=8)
    assert job.take_output("sequences").tolist() == expected.tolist()


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("budget", [None, "0=10KB,cpu=6KB"])
def test_classifies_images(tmp_path, traced, budget):
    model, pixels = random_model("resnet", return_dict=False), torch.randn(3, 3, 32, 32)
    source = tmp_path / "model.pt" if traced else model
    if traced:
        torch.jit.trace(model, pixels).save(source)
    job = Inference(tmp_path, source, {"input" if traced else "pixel_values": pixels})
    run(*job.command(*(["--max-memory", budget] if budget else [])))
    with torch.no_grad():
        torch.testing.assert_close(job.take_output("output"), model(pixels)[0], atol=1e-4, rtol=0)


def test_the_launcher_finds_the_gpus(tmp_path):
    assert torch.cuda.get_device_name() in run(BIN / "muster", "env")
    file = tmp_path / "config.toml"
    run(BIN / "muster", "config", "default", "--config-file", file)
    ranks = run(BIN / "muster", "launch", "--config-file", file, "printenv", "WORLD_SIZE")
    assert set(ranks.split()) == {str(torch.cuda.device_count())}
    assert "cuda" in run(BIN / "muster", "test", "--config-file", file)
