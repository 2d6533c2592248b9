"""One rank of the Python side of the step benchmark. It trains as muster-train does.

It gets each speed-up that needs no compiler: fused AdamW, fused attention and GELU, no key-value
cache, and gradients as views of DDP's buckets.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from safetensors.torch import load_file
from transformers import GPT2LMHeadModel

from benchmarks.peer_fsdp import join, shard


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("strategy", choices=["ddp", "fsdp2"])
    for flag in ("--model", "--data", "--metrics"):
        parser.add_argument(flag, type=Path, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    arguments = parser.parse_args()

    device = join()
    model = GPT2LMHeadModel.from_pretrained(
        arguments.model, attn_implementation="sdpa", activation_function="gelu_pytorch_tanh"
    ).train()
    model.to(device)
    if arguments.strategy == "fsdp2":
        shard(model, device)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.lr, fused=True)
    backward: Callable[[torch.Tensor], None] = torch.Tensor.backward
    if arguments.strategy == "ddp":
        options = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
        accelerator = Accelerator(cpu=device.type == "cpu", kwargs_handlers=[options])
        model, optimizer = accelerator.prepare(model, optimizer)
        backward = accelerator.backward

    rank, ranks = dist.get_rank(), dist.get_world_size()
    lines = []
    for ids in load_file(arguments.data)["input_ids"].split(arguments.batch_size)[rank::ranks]:
        start = time.perf_counter()
        batch = ids.to(device)
        loss = model(batch, labels=batch, use_cache=False).loss
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / ranks
        dist.all_reduce(mean)
        lines.append(json.dumps({"loss": mean.item(), "seconds": time.perf_counter() - start}))
    if rank == 0:
        arguments.metrics.write_text("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
