"""The Python side of the offload benchmark. It takes muster-infer's flags, and writes its files."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM


def main() -> None:
    parser = argparse.ArgumentParser()
    for flag in ("--model", "--input", "--output", "--metrics"):
        parser.add_argument(flag, type=Path, required=True)
    parser.add_argument("--max-new-tokens", type=int, required=True)
    parser.add_argument("--device-map", required=True)
    parser.add_argument("--max-memory", required=True)
    arguments = parser.parse_args()

    pairs = (pair.split("=") for pair in arguments.max_memory.split(","))
    budgets = {int(place) if place.isdigit() else place: size for place, size in pairs}
    ids = load_file(arguments.input, device="cuda" if 0 in budgets else "cpu")["input_ids"]
    with tempfile.TemporaryDirectory() as offload_folder, torch.inference_mode():
        model = AutoModelForCausalLM.from_pretrained(
            arguments.model,
            device_map=arguments.device_map,
            max_memory=budgets,
            offload_folder=offload_folder,
        )
        start = time.perf_counter()
        sequences = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=arguments.max_new_tokens,
            do_sample=False,
        ).cpu()
        seconds = time.perf_counter() - start
    save_file({"sequences": sequences}, arguments.output)
    new_tokens = sequences.numel() - ids.numel()
    arguments.metrics.write_text(json.dumps({"seconds": seconds, "new_tokens": new_tokens}))


if __name__ == "__main__":
    main()
