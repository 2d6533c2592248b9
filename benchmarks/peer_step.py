"""One rank of the Python side of the step benchmark. It trains as muster-train does.

It gets fused AdamW, fused attention and GELU, no key-value cache, gradients as views of DDP's
buckets, and on request torch.compile, which takes in the loss too.
"""

import argparse
import ctypes
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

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
    for flag in ("--batch-size", "--steps"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--mixed-precision", default="no", help="for ddp")
    parser.add_argument("--compile", action="store_true", help="for ddp")
    parser.add_argument("--help-from", help="a library with Muster's kernels and allocator")
    parser.add_argument("--lr", type=float, required=True)
    arguments = parser.parse_args()

    if arguments.help_from:
        ctypes.CDLL(arguments.help_from).help_the_peer()
    device = join()
    model: Any = GPT2LMHeadModel.from_pretrained(
        arguments.model, attn_implementation="sdpa", activation_function="gelu_pytorch_tanh"
    ).train()
    model.to(device)
    if arguments.strategy == "fsdp2":
        shard(model, device)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.lr, fused=True)
    backward: Callable[[torch.Tensor], None] = torch.Tensor.backward
    if arguments.strategy == "ddp":
        options = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
        accelerator = Accelerator(
            cpu=device.type == "cpu",
            mixed_precision=arguments.mixed_precision,
            kwargs_handlers=[options],
        )
        model, optimizer = accelerator.prepare(model, optimizer)
        backward = accelerator.backward
        if dist.get_world_size() == 1:
            # As in a program that no launcher has started, which has no DDP.
            model = accelerator.unwrap_model(model, keep_fp32_wrapper=True)
        if arguments.compile:
            model = torch.compile(model)

    rank, ranks = dist.get_rank(), dist.get_world_size()
    batches = load_file(arguments.data)["input_ids"].split(arguments.batch_size)[rank::ranks]
    with (arguments.metrics if rank == 0 else Path(os.devnull)).open("w") as metrics:
        for ids in batches[: arguments.steps]:
            start = time.perf_counter()
            batch = ids.to(device)
            loss = model(batch, labels=batch, use_cache=False).loss
            backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            mean = loss.detach() / ranks
            dist.all_reduce(mean)
            step = {"loss": mean.item(), "seconds": time.perf_counter() - start}
            print(json.dumps(step), file=metrics, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
