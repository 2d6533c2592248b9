from contextlib import nullcontext
from pydoc_data.topics import topics

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from gpus import DEVICE, HAS_GPU, launcher, on_gpus
from jobs import Training, kill_a_rank_after, launch, load_strictly, loss_of
from muster_text.hub import fetch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoTokenizer, GPT2LMHeadModel

pytestmark = pytest.mark.hub

#: Real text that every Python has: chapters of its language reference.
TEXT = " ".join((topics["execmodel"] + topics["types"]).split())


def batches_of_text(tokenizer, count, rows, length):
    ids = tokenizer(TEXT, truncation=True, max_length=count * rows * length).input_ids
    return [{"input_ids": batch} for batch in torch.tensor(ids).view(count, rows, length)]


def loss_in_float64(logits, labels, **_):
    """Over 50,000 words, PyTorch's float32 softmax on the CPU is off by up to 1e-4."""
    pairs = logits[:, :-1].flatten(0, 1).double(), labels[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(*pairs)


def test_fine_tunes_distilgpt2_as_transformers_does(tmp_path):
    published = fetch("distilbert/distilgpt2", with_weights=True)
    tokenizer = AutoTokenizer.from_pretrained(published)
    *batches, held_out = batches_of_text(tokenizer, 9, 4, 64)

    reference = GPT2LMHeadModel.from_pretrained(published).eval()
    reference.loss_function = loss_in_float64
    before = loss_of(reference, held_out).item()
    run = Training(tmp_path, published, batches, lr=5e-5)
    expected = run.train_in_pytorch(reference)
    launch(2, "--use-fsdp", *run.command(2))
    losses = run.losses_of_muster()
    tuned = load_strictly(run.output)
    tuned.loss_function = loss_in_float64
    after = loss_of(tuned, held_out).item()
    expected_after = loss_of(reference, held_out).item()
    print(f"Muster       {losses}, held out {before} -> {after}")
    print(f"Transformers {expected}, held out {before} -> {expected_after}")

    assert losses == pytest.approx(expected, abs=1e-5, rel=0)
    assert after == pytest.approx(expected_after, abs=1e-5, rel=0)
    assert after < before
    saved_tokenizer = AutoTokenizer.from_pretrained(run.output)
    assert saved_tokenizer(TEXT[:500]).input_ids == tokenizer(TEXT[:500]).input_ids


class Bf16Instructions(TorchDispatchMode):
    """Multiplies as they do. Without them PyTorch takes minutes for a step."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.mm.default and args[0].dtype == torch.bfloat16:
            return operator(*(matrix.float() for matrix in args)).bfloat16()
        return operator(*args, **kwargs or {})


@pytest.fixture
def bf16_accelerator():
    """Accelerate keeps one state for the process, which other tests share."""
    AcceleratorState._reset_state(reset_partial_state=True)
    yield Accelerator(cpu=not HAS_GPU, mixed_precision="bf16")
    AcceleratorState._reset_state(reset_partial_state=True)


def train_in_accelerate(accelerator, job):
    model = load_strictly(job.model)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), job.lr))
    losses = []
    for batch in job.batches:
        with nullcontext() if HAS_GPU else Bf16Instructions():
            loss = loss_of(model, {name: tensor.to(DEVICE) for name, tensor in batch.items()})
            accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), job.max_norm)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return accelerator.unwrap_model(model, keep_fp32_wrapper=False).cpu(), losses


def test_fine_tunes_smollm2_sharded_in_bf16_through_a_kill(tmp_path, bf16_accelerator, figure):
    published = fetch("HuggingFaceTB/SmolLM2-135M-Instruct", with_weights=True)
    *batches, held_out = batches_of_text(AutoTokenizer.from_pretrained(published), 21, 4, 64)
    job = Training(tmp_path, published, batches, lr=5e-5, max_norm=1)
    flags = ["--use-fsdp", "--mixed-precision", "bf16"]
    command = [*job.command(2), "--checkpoint-dir", tmp_path / "checkpoints", "--resume"]
    command += ["--checkpoint-every", 10, "--keep-checkpoints", 1]

    kill_a_rank_after(12, job, launcher(2, flags), command)
    assert not (job.output / "model.safetensors").exists()
    assert "resuming after step 10" in on_gpus(2, flags, *command)
    losses = job.losses_of_muster()
    theirs, expected = train_in_accelerate(bf16_accelerator, job)
    with torch.no_grad():
        before, after, expected_after = (
            loss_of(model, held_out).item()
            for model in (load_strictly(published), load_strictly(job.output), theirs)
        )
    figure(f"On {DEVICE}: Muster {losses}, held out {before} -> {after}")
    figure(f"Accelerate {expected}, held out {before} -> {expected_after}")

    rounding = torch.finfo(torch.bfloat16).eps
    assert losses == pytest.approx(expected, rel=rounding)
    assert after == pytest.approx(expected_after, rel=rounding)
    assert after < (1 - 5 * rounding) * before
