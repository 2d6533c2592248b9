"""The batches that Accelerate gives each rank. As a program, a rank of a dispatching job."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from accelerate import PartialState, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import gather_object
from torch.utils.data import DataLoader, IterableDataset


class Case(NamedTuple):
    stream: int
    dispatch: int
    count: int
    batch_size: int
    split: int
    even: int
    drop_last: int
    skipped: int


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


def batches_of(case, ranks, rank):
    dataset = Stream(case.count) if case.stream else range(case.count)
    loader = prepare_data_loader(
        DataLoader(dataset, case.batch_size, drop_last=bool(case.drop_last)),
        device="cpu",
        num_processes=ranks,
        process_index=rank,
        split_batches=bool(case.split),
        put_on_device=True,
        dispatch_batches=bool(case.dispatch),
        even_batches=bool(case.even),
    )
    if case.skipped:
        loader = skip_first_batches(loader, case.skipped)
    # Where a rank has no batch, Accelerate yields one None.
    return [batch.tolist() for batch in loader if batch is not None]


if __name__ == "__main__":
    state = PartialState(cpu=True)
    cases = [Case(*map(int, line.split())) for line in Path(sys.argv[1]).read_text().splitlines()]
    own = [batches_of(case, state.num_processes, state.process_index) for case in cases]
    for of_each_rank in zip(*gather_object([own]), strict=True):
        state.print(json.dumps(of_each_rank))
    state.destroy_process_group()
