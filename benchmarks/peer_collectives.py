"""One rank of Gloo's side of the benchmark of collectives. It does what collectives.cpp does."""

import json
import statistics
import sys
import time

import torch
import torch.distributed as dist

from benchmarks.peer_fsdp import join

CALLS = 30


def median_seconds(call: str, mib: int) -> float:
    ranks = dist.get_world_size()
    data = torch.empty(mib << 18)
    result = data if call == "All-reduce" else torch.empty(len(data) // ranks)
    seconds = []
    for _ in range(CALLS):
        data.fill_(dist.get_rank() + 1)
        dist.barrier()
        start = time.perf_counter()
        if call == "All-reduce":
            dist.all_reduce(data)
        else:
            dist.reduce_scatter_tensor(result, data)
        seconds.append(time.perf_counter() - start)
    if not result.eq(ranks * (ranks + 1) / 2).all():
        raise SystemExit(f"{call} gave a wrong sum")
    return statistics.median(seconds)


def main() -> None:
    join()
    for call in ("All-reduce", "Reduce-scatter"):
        for mib in (1, 32):
            if len(sys.argv) > 1 and (call, mib) != ("All-reduce", 32):
                continue
            seconds = median_seconds(call, mib)
            if dist.get_rank() == 0:
                print(json.dumps({"call": call, "mib": mib, "seconds": seconds}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
