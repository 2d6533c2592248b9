"""Runs Muster's programs, and the same training in plain PyTorch."""

import copy
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSeq2SeqLM,
    GPT2Config,
    GPT2LMHeadModel,
)

BIN = Path(os.environ["MUSTER_BIN_DIR"])

GLOO_SUM = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print(dist.get_rank(), total.item())
dist.destroy_process_group()
"""


def run(*command):
    job = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600)
    assert job.returncode == 0, job.stderr
    return job.stdout


def launch(ranks, *words):
    return run(BIN / "muster", "launch", "--cpu", "--num-processes", ranks, *words)


def kill_a_rank_after(step, job, launcher, command):
    pids = job.metrics.parent / "pid"
    noting_pid = ["sh", "-c", 'echo $$ >"$0-$RANK" && exec "$@"', pids]
    words = list(map(str, [*launcher, *noting_pid, *command]))
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        while not job.metrics.exists() or job.metrics.read_text().count("\n") < step:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.002)
        os.kill(int(Path(f"{pids}-1").read_text()), signal.SIGKILL)
        message = process.stderr.read()
    assert process.returncode == 128 + signal.SIGKILL, message
    assert "first failure: rank 1" in message


def loss_of(model, batch):
    if "labels" in batch:
        result = model(**batch)
        return result if torch.is_tensor(result) else result[0]
    labels = batch["input_ids"].masked_fill(batch.get("attention_mask", torch.ones(1)) == 0, -100)
    return model(**batch, labels=labels).loss


def model_class(config):
    others = {"resnet": AutoModelForImageClassification}
    return others.get(
        config.model_type,
        AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM,
    )


def load_strictly(folder):
    """The model in float32 and with no dropout. Every weight must be in the folder."""
    model, report = model_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


class Training:
    """A step on each batch, for muster-train and for PyTorch."""

    def __init__(self, folder, model, batches, *, lr, max_norm=None):
        self.model, self.batches, self.lr, self.max_norm = model, batches, lr, max_norm
        self.data, self.metrics = folder / "data.safetensors", folder / "metrics.jsonl"
        self.output = folder / "trained"
        self.optimizer = "adamw"
        save_file(
            {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}, self.data
        )

    def command(self, ranks):
        return [
            *[BIN / "muster-train", "--model", self.model, "--data", self.data, "--no-shuffle"],
            *["--batch-size", len(next(iter(self.batches[0].values()))) // ranks, "--dropout", 0],
            *[
                "--optimizer",
                self.optimizer,
                "--lr",
                self.lr,
                "--max-grad-norm",
                self.max_norm or 0,
            ],
            *["--metrics", self.metrics, "--output", self.output, "--output-dtype", "float32"],
        ]

    def losses_of_muster(self):
        return [json.loads(line)["loss"] for line in self.metrics.read_text().splitlines()]

    def optimizers_for(self, model):
        if self.optimizer == "sgd":
            return [torch.optim.SGD(model.parameters(), self.lr)]
        if self.optimizer == "adamw":
            return [torch.optim.AdamW(model.parameters(), self.lr)]
        matrices, rest = [], []
        for name, parameter in model.named_parameters():
            is_matrix = parameter.dim() == 2 and (".layers." in name or ".h." in name)
            (matrices if is_matrix else rest).append(parameter)
        return [torch.optim.Muon(matrices, self.lr), torch.optim.AdamW(rest, self.lr)]

    def train_in_pytorch(self, model):
        optimizers = self.optimizers_for(model)
        losses = []
        for batch in self.batches:
            loss = loss_of(model, batch)
            loss.backward()
            if self.max_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), self.max_norm)
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
            losses.append(loss.item())
        return losses


def small_model(**settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 101, "n_positions": 19, "n_embd": 57, "n_layer": 3, "n_head": 3}
    return disturbed(
        GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **settings))
    )


def disturbed(model):
    """New biases and norms are all 0 or 1, which would hide two that were swapped."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model


class SmallRun(Training):
    TOLERANCE = 1e-5

    def __init__(self, folder, model=None, *, padded=False, rows=6, **saving):
        model = model or small_model()
        model.save_pretrained(folder / "model", **saving)
        batches = [{"input_ids": torch.randint(101, (rows, 13))} for _ in range(4)]
        for batch in batches if padded else []:
            batch["attention_mask"] = (torch.arange(13) < torch.randint(2, 14, (rows, 1))).long()
        for batch in batches if model.config.is_encoder_decoder else []:
            is_padding = torch.arange(7) >= torch.randint(1, 8, (rows, 1))
            batch["labels"] = torch.randint(101, (rows, 7)).masked_fill(is_padding, -100)
        # Adam turns any gradient above its epsilon into a full step, even one that is only rounding
        # error, as that of the keys' bias is. PyTorch's own float32 and float64 runs then part by
        # more than the tolerance. Clipping brings such errors below the epsilon, and leaves real
        # gradients above it.
        super().__init__(folder, folder / "model", batches, lr=1e-4, max_norm=0.01)

    def expect_like_pytorch(self):
        reference = load_strictly(self.model)
        start = copy.deepcopy(reference.state_dict())
        expected = self.train_in_pytorch(reference)
        assert self.losses_of_muster() == pytest.approx(expected, abs=self.TOLERANCE, rel=0)
        trained = load_strictly(self.output).state_dict()
        torch.testing.assert_close(trained, reference.state_dict(), atol=self.TOLERANCE, rtol=0)
        assert all(
            (trained[name] - start[name]).abs().max() > 10 * self.TOLERANCE for name in start
        )
