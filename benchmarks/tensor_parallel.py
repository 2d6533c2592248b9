"""Times a training step of Llama on two tensor-parallel ranks, beside parallelize_module."""

import tempfile
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.common import python_peer
from benchmarks.results import Comparison
from benchmarks.step import RANKS, steps
from benchmarks.training import KEEP_MEMORY, Contestant, Workload, muster, take_turns


class LlamaWorkload(Workload):
    def make_model(self) -> LlamaForCausalLM:
        return LlamaForCausalLM(LlamaConfig.from_dict(dict(self.config)))


def llama(width: int, layers: int, words: int) -> dict[str, int]:
    return {
        "hidden_size": width,
        "intermediate_size": 8 * width // 3 // 64 * 64,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 64,
        "num_key_value_heads": width // 128,
        "vocab_size": words,
    }


WORKLOADS = [
    LlamaWorkload("Llama 127M", llama(768, 12, 32000), batch_size=2, steps=4),
    LlamaWorkload("Small Llama", llama(256, 4, 256), batch_size=8, steps=15),
]


def measure(rounds: int) -> list[Comparison]:
    comparisons = []
    for workload in WORKLOADS:
        command = python_peer(RANKS, "peer_tensor_parallel", *KEEP_MEMORY)
        theirs = Contestant("parallelize_module", command)
        ours = muster("Muster", RANKS, f"--tp-size={RANKS}")
        with tempfile.TemporaryDirectory() as name:
            take_turns([theirs, ours], workload.write(Path(name), 1), Path(name), rounds)
        comparisons.append(steps(f"{workload.name} step, tensor-parallel", theirs, ours, 1.5))
    return comparisons
