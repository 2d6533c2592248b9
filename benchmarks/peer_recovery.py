"""One rank of torchrun in the benchmark of recovery. Transformers would start more slowly."""

import itertools
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

CHECKPOINT = Path("checkpoint.pt")


def main() -> None:
    dist.init_process_group("gloo")
    blocks = (nn.TransformerEncoderLayer(64, 2, 256, batch_first=True) for _ in range(2))
    model = nn.Sequential(nn.Embedding(256, 64), *blocks, nn.Linear(64, 256))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    if CHECKPOINT.exists():
        weights, state = torch.load(CHECKPOINT)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    replica = nn.parallel.DistributedDataParallel(model)
    ranks = dist.get_world_size()
    for step in itertools.count():
        ids = torch.randint(256, (6 // ranks, 32))
        loss = nn.functional.cross_entropy(replica(ids).mT, ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 0:
            print(f"DDP on {ranks} ranks: loss {loss.item()}", flush=True)
        if step % 20 == 0 and dist.get_rank() == 0:
            torch.save((model.state_dict(), optimizer.state_dict()), "next.pt")
            Path("next.pt").replace(CHECKPOINT)


if __name__ == "__main__":
    main()
