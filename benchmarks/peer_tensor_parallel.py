"""One rank of Llama under PyTorch's parallelize_module. It trains as muster-train does.

It gets a divided embedding, a parallel loss, fused AdamW, fused attention and no key-value cache.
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
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from transformers import LlamaForCausalLM

from benchmarks.peer_fsdp import join


def plan() -> dict[str, ParallelStyle]:
    styles: dict[str, ParallelStyle] = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(use_local_output=False),
    }
    for layer in ("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"):
        styles[f"model.layers.*.{layer}"] = ColwiseParallel()
    for layer in ("self_attn.o_proj", "mlp.down_proj"):
        styles[f"model.layers.*.{layer}"] = RowwiseParallel()
    return styles


def main() -> None:
    parser = argparse.ArgumentParser()
    for flag in ("--model", "--data", "--metrics"):
        parser.add_argument(flag, type=Path, required=True)
    for flag in ("--batch-size", "--steps"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    arguments = parser.parse_args()

    device = join()
    model: Any = LlamaForCausalLM.from_pretrained(arguments.model, attn_implementation="sdpa")
    parallelize_module(
        model.train(), init_device_mesh(device.type, (dist.get_world_size(),)), plan()
    )
    groups = [
        {"params": [each for each in model.parameters() if isinstance(each, DTensor) == is_sliced]}
        for is_sliced in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, arguments.lr, fused=True)

    batches = load_file(arguments.data)["input_ids"].split(arguments.batch_size)
    with (arguments.metrics if dist.get_rank() == 0 else Path(os.devnull)).open("w") as metrics:
        for ids in batches[: arguments.steps]:
            start = time.perf_counter()
            labels = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
            logits = model(ids, use_cache=False).logits
            with loss_parallel():
                loss: Any = torch.nn.functional.cross_entropy(
                    logits.flatten(0, 1), labels.flatten()
                )
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step = {"loss": loss.full_tensor().item(), "seconds": time.perf_counter() - start}
            print(json.dumps(step), file=metrics, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
