"""One rank of the Python side of the checkpoint benchmark. It prints the seconds of each operation.

It syncs its files, as Muster does. Only with a GPU can it reuse its asynchronous copy's buffers.
"""

import json
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.peer_fsdp import join, shard


def seconds(body: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    body()
    dist.barrier()
    return time.perf_counter() - start


def main() -> None:
    folder, rounds = Path(sys.argv[1]), int(sys.argv[2])
    device = join()
    # The asynchronous save communicates from a thread of its own.
    background: Any = dist.new_group(backend="gloo")
    model = GPT2LMHeadModel(GPT2Config())
    shard(model, device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.zeros(1, 8, dtype=torch.long, device=device)).logits.mean().backward()
    optimizer.step()
    optimizer.zero_grad()

    def state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    blocking = partial(FileSystemWriter, folder / "0", sync_files=True)
    staging = FileSystemWriter(
        folder / "1", sync_files=True, cache_staged_state_dict=device.type == "cuda"
    )
    pending: list[Any] = []

    def start_saving() -> None:
        pending.append(
            state_dict_saver.async_save(state(), storage_writer=staging, process_group=background)
        )

    def load() -> None:
        loaded = state()
        state_dict_loader.load(loaded, checkpoint_id=folder / "1")
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )

    for _ in range(rounds):
        times = {"save": seconds(lambda: state_dict_saver.save(state(), storage_writer=blocking()))}
        times["stall"] = seconds(start_saving)
        pending.pop().result()
        times["load"] = seconds(load)
        if dist.get_rank() == 0:
            shutil.rmtree(folder)
            print(json.dumps(times), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
