"""One stage of Llama under torch.distributed.pipelining. It trains as muster-train does.

It gets the cut that Muster chooses, fused AdamW, fused attention and no key-value cache.
"""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import Schedule1F1B, ScheduleInterleavedZeroBubble
from transformers import LlamaForCausalLM

from benchmarks.peer_fsdp import join


class Stage(torch.nn.Module):
    def __init__(self, model: Any, cut: int, *, is_first: bool) -> None:
        super().__init__()
        body = model.model
        self.layers = body.layers[:cut] if is_first else body.layers[cut:]
        self.rotary = body.rotary_emb
        self.before = body.embed_tokens if is_first else torch.nn.Identity()
        self.after = torch.nn.Sequential(*([] if is_first else [body.norm, model.lm_head]))

    def forward(self, x: Tensor) -> Any:
        x = self.before(x)
        rotation = self.rotary(x, torch.arange(x.size(1)).unsqueeze(0))
        for layer in self.layers:
            x = layer(x, position_embeddings=rotation)
        return self.after(x)


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def main() -> None:
    parser = argparse.ArgumentParser()
    for flag in ("--model", "--data", "--metrics"):
        parser.add_argument(flag, type=Path, required=True)
    for flag in ("--batch-size", "--steps", "--microbatches", "--cut"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--zero-bubble", action="store_true")
    arguments = parser.parse_args()

    device, is_first = join(), dist.get_rank() == 0
    model = LlamaForCausalLM.from_pretrained(arguments.model, attn_implementation="sdpa")
    part = Stage(model, arguments.cut, is_first=is_first).train()
    stage = PipelineStage(part, dist.get_rank(), 2, device)
    schedule = (
        ScheduleInterleavedZeroBubble([stage], arguments.microbatches, loss_of)
        if arguments.zero_bubble
        else Schedule1F1B(stage, arguments.microbatches, loss_of)
    )
    optimizer = torch.optim.AdamW(part.parameters(), arguments.lr, fused=True)

    batches = load_file(arguments.data)["input_ids"].split(arguments.batch_size)
    with (Path(os.devnull) if is_first else arguments.metrics).open("w") as metrics:
        for ids in batches[: arguments.steps]:
            start = time.perf_counter()
            losses: list[Tensor] = []
            if is_first:
                schedule.step(ids)
            else:
                labels = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
                schedule.step(target=labels, losses=losses, return_outputs=False)
            optimizer.step()
            optimizer.zero_grad()
            loss = sum(each.item() for each in losses) / arguments.microbatches
            step = {"loss": loss, "seconds": time.perf_counter() - start}
            print(json.dumps(step), file=metrics, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
