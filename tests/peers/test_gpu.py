"""The programs on a GPU, against Transformers. scripts/gpu-check runs these.

With TEST_DEVICE=cpu they rehearse: CPU ranks stand in for the GPUs.
"""

import json
import os
from pathlib import Path

import pytest
import torch
from gpus import DEVICE, HAS_GPU, launcher, on_gpus
from inference import FLAN, Inference, prompts, random_model
from jobs import BIN, SmallRun, Training, kill_a_rank_after, load_strictly, loss_of, run
from safetensors.torch import load_file
from torch.nn.utils import parameters_to_vector
from transformers import LlamaConfig, LlamaForCausalLM

REHEARSING = os.environ.get("TEST_DEVICE") == "cpu"
#: As a device map names it.
GPU = "cpu" if REHEARSING else 0

pytestmark = pytest.mark.skipif(
    not REHEARSING and not HAS_GPU, reason="scripts/gpu-check runs these"
)

BF16 = ["--mixed-precision", "bf16"]
FSDP = ["--use-fsdp"]
FAMILIES = [("gpt2", {}), ("llama", {}), ("t5", FLAN | {"initializer_factor": 2.0})]
MAPS = {
    "resident": {"": GPU},
    "cpu": {"": "cpu", "lm_head": GPU},
    "disk": {"": "disk", "lm_head": GPU},
}


@pytest.fixture(autouse=True)
def _full_float32(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")


def train_under_autocast(job):
    """On the device, and as Accelerate does: only the forward pass is under autocast."""
    model = load_strictly(job.model).to(DEVICE)
    forward = model.forward

    @torch.autocast(DEVICE, torch.bfloat16)
    def mixed_forward(**batch):
        return forward(**{name: tensor.to(DEVICE) for name, tensor in batch.items()})

    model.forward = mixed_forward
    losses = job.train_in_pytorch(model)
    model.forward = forward
    return model.cpu(), losses


def distance(model, other):
    first, second = (parameters_to_vector(each.parameters()) for each in (model, other))
    return (first - second).norm().item()


def listed(losses):
    return " ".join(f"{loss:.4f}" for loss in losses)


@pytest.mark.parametrize("kernels", ["false", "true"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_bf16_steps_beside_pytorch(tmp_path, figure, kind, kernels):
    job = SmallRun(tmp_path, random_model(kind))
    on_gpus(1, [*BF16, "--gpu-kernels", kernels], *job.command(1))
    ours, losses = load_strictly(job.output), job.losses_of_muster()
    theirs, their_losses = train_under_autocast(job)
    exact = load_strictly(job.model)
    exact_losses = job.train_in_pytorch(exact)
    change = distance(exact, load_strictly(job.model))
    error, their_error = distance(ours, exact) / change, distance(theirs, exact) / change
    figure(f"With --gpu-kernels {kernels}:")
    figure(f"{kind}, Muster in bf16:    losses {listed(losses)}, update off by {error:.1%}")
    figure(f"{kind}, PyTorch in bf16:   losses {listed(their_losses)}, off by {their_error:.1%}")
    figure(f"{kind}, float32 on a CPU:  losses {listed(exact_losses)}")

    assert losses == pytest.approx(their_losses, rel=torch.finfo(torch.bfloat16).eps)
    # Much nearer than autocast would mean that it was not bf16.
    assert their_error / 4 < error < 2 * their_error < 1


def test_a_sharded_bf16_job_on_text_is_killed_and_resumed(tmp_path, figure):
    steps, rows, length, every = 80, 4, 64, 20
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes, **heads, tie_word_embeddings=True)
    LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    manual = b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[2].glob("docs/*.md"))))
    text = torch.tensor(list(manual[: (steps + 1) * rows * length])).view(-1, rows, length)
    *batches, held_out = [{"input_ids": ids} for ids in text]
    job = Training(tmp_path, tmp_path / "model", batches, lr=5e-4, max_norm=1)
    command = [*job.command(2), "--checkpoint-dir", tmp_path / "shelf", "--resume"]
    command += ["--checkpoint-every", every]

    kill_a_rank_after(every + 5, job, launcher(2, [*FSDP, *BF16]), command)
    killed_after = job.metrics.read_text().count("\n")
    assert killed_after < steps
    assert not (job.output / "model.safetensors").exists()
    assert "resuming after step" in on_gpus(2, [*FSDP, *BF16], *command)

    ours, losses = load_strictly(job.output), job.losses_of_muster()
    theirs, their_losses = train_under_autocast(job)
    with torch.no_grad():
        on_new_text = [loss_of(model, held_out).item() for model in (ours, theirs)]
    figure(f"Killed after step {killed_after} of {steps}. Every tenth loss, and on held-out text:")
    figure(f"Muster   {listed(losses[::10])}, {on_new_text[0]:.4f}")
    figure(f"PyTorch  {listed(their_losses[::10])}, {on_new_text[1]:.4f}")

    rounding = torch.finfo(torch.bfloat16).eps
    assert losses == pytest.approx(their_losses, rel=rounding)
    assert on_new_text[0] == pytest.approx(on_new_text[1], rel=rounding)
    assert on_new_text[0] < (1 - 10 * rounding) * losses[0]


@pytest.mark.parametrize(
    ("kind", "settings", "ranks", "flags"),
    [
        ("gpt2", {}, 1, []),
        ("gpt2", {}, 3, FSDP),
        ("llama", {}, 2, []),
        pytest.param("llama", {}, 2, [*FSDP, "--fsdp-offload-params", "true"], id="offload"),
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
@pytest.mark.parametrize("budget", [None, "cpu=16KB" if REHEARSING else "0=10KB,cpu=6KB"])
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
    gpus = [torch.cuda.get_device_name(gpu) for gpu in range(torch.cuda.device_count())]
    report = run(BIN / "muster", "env")
    assert all(name in report for name in gpus)
    file = tmp_path / "config.toml"
    run(BIN / "muster", "config", "default", "--config-file", file)
    ranks = run(BIN / "muster", "launch", "--config-file", file, "printenv", "WORLD_SIZE")
    assert set(ranks.split()) == {str(len(ranks.split()) if REHEARSING else len(gpus))}
    assert DEVICE in run(BIN / "muster", "test", "--config-file", file)
