import json

import pytest
import torch
from jobs import BIN, SmallRun, launch, load_strictly, loss_of, run
from safetensors.torch import load_file
from transformers import get_scheduler


def read_part(checkpoint, part):
    """By docs/checkpoint-format.md, and with safetensors' own reader."""
    manifest = json.loads((checkpoint / "muster-checkpoint.json").read_text())
    files = {name: load_file(checkpoint / name) for name in manifest["files"]}
    return {
        name: torch.cat([files[piece["file"]][name].flatten() for piece in tensor["pieces"]]).view(
            tensor["shape"]
        )
        for name, tensor in manifest["parts"][part].items()
    }


def test_python_reads_a_checkpoint_and_its_merged_weights(tmp_path):
    job = SmallRun(tmp_path)
    schedule = ["--lr-schedule", "cosine", "--warmup-steps", 1]
    launch(3, "--use-fsdp", *job.command(3), *schedule, "--checkpoint-dir", tmp_path / "saved")

    model = load_strictly(job.model)
    adamw = torch.optim.AdamW(model.parameters(), job.lr)
    scheduler = get_scheduler("cosine", adamw, 1, len(job.batches))
    rates = []
    for batch in job.batches:
        loss_of(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), job.max_norm)
        rates += scheduler.get_last_lr()
        adamw.step()
        adamw.zero_grad()
        scheduler.step()
    lines = job.metrics.read_text().splitlines()
    assert [json.loads(line)["lr"] for line in lines] == pytest.approx(rates, rel=1e-12)

    moments = read_part(tmp_path / "saved/checkpoint-4", "optimizer")
    for name, parameter in model.named_parameters():
        expected = adamw.state[parameter]["exp_avg"]
        torch.testing.assert_close(moments[f"model/{name}/exp_avg"], expected, atol=1e-8, rtol=1e-4)

    merged = tmp_path / "merged"
    run(BIN / "muster", "merge-weights", tmp_path / "saved", merged, "--max-shard-size", "100KB")
    assert len(list(merged.glob("*.safetensors"))) > 2
    torch.testing.assert_close(
        load_strictly(merged).state_dict(), model.state_dict(), atol=job.TOLERANCE, rtol=0
    )
