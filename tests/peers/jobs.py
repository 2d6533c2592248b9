"""Runs Muster's programs, and the same training in plain PyTorch."""

import json
import os
import subprocess
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import GPT2LMHeadModel

BIN = Path(os.environ["MUSTER_BIN_DIR"])


def launch(ranks, *words):
    command = [BIN / "muster", "launch", "--cpu", "--num-processes", ranks, *words]
    job = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600)
    assert job.returncode == 0, job.stderr
    return job.stdout


def train_in_muster(folder, model, batches, ranks, *, fsdp, lr, flags=()):
    """Takes a step on each batch, saves to folder/trained, and returns the losses."""
    data, metrics = folder / "data.safetensors", folder / "metrics.jsonl"
    save_file({key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}, data)
    launch(
        ranks,
        *(["--use-fsdp"] if fsdp else []),
        *[BIN / "muster-train", "--model", model, "--data", data, "--metrics", metrics],
        *["--batch-size", len(batches[0]["input_ids"]) // ranks, "--lr", lr, "--dropout", 0],
        *["--no-shuffle", "--output", folder / "trained", *flags],
    )
    return [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]


def loss_of(model, batch):
    labels = batch["input_ids"].masked_fill(batch.get("attention_mask", torch.ones(1)) == 0, -100)
    return model(**batch, labels=labels).loss


def train_in_pytorch(model, batches, *, lr, max_norm=float("inf")):
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    losses = []
    for batch in batches:
        loss = loss_of(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def load_strictly(folder):
    """The model in float32 and with no dropout. Every weight must be in the folder."""
    model, report = GPT2LMHeadModel.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()
