"""PyTorch's FSDP2, set up for GPT-2 as its documentation advises."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import GPT2LMHeadModel


def join() -> torch.device:
    """Meets the other ranks, on the kind of device that the launcher was told to use."""
    if os.environ["MUSTER_CPU"] == "true":
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def shard(model: GPT2LMHeadModel, device: torch.device) -> None:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
