"""One rank of the Python side of the load benchmark: FSDP2 fills a model made on `meta`."""

import argparse
import time
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.peer_fsdp import join, shard


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--load-mode", choices=["rank0", "sliced"], required=True)
    parser.add_argument("--metrics", type=Path, required=True, help="for the seconds that it takes")
    arguments = parser.parse_args()

    device = join()
    dist.barrier()
    start = time.perf_counter()
    with torch.device("meta"):
        model = GPT2LMHeadModel(GPT2Config.from_pretrained(arguments.model))
    shard(model, device)
    # The body has all of the weights, as the head is tied to its embedding.
    body = model.transformer.to_empty(device="cpu")
    if arguments.load_mode == "sliced":
        wanted = body.state_dict(prefix="transformer.")
        load(wanted, storage_reader=HuggingFaceStorageReader(str(arguments.model)))
    else:
        stored = load_file(arguments.model / "model.safetensors") if dist.get_rank() == 0 else {}
        set_model_state_dict(
            body,
            {name.removeprefix("transformer."): tensor for name, tensor in stored.items()},
            options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True),
        )
    dist.barrier()
    if dist.get_rank() == 0:
        arguments.metrics.write_text(str(time.perf_counter() - start))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
