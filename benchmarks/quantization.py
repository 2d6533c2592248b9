"""SmolLM2-360M in float32, int8 and int4: perplexity, speed and memory, beside llama.cpp."""

import json
import os
import re
import statistics
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from benchmarks.common import TIMEOUT_SECONDS, Command, print_table, program
from benchmarks.memory import samples
from benchmarks.results import Comparison

MODEL = "HuggingFaceTB/SmolLM2-360M"
#: As llama.cpp does, perplexity is taken over the second half of each chunk.
CHUNK = 512
CHUNKS = 6
NEW_TOKENS = 64
#: Muster's type, llama.cpp's nearest, and the most that the perplexity may rise.
TYPES = [("float32", "F32", 0.0), ("int8", "Q8_0", 0.01), ("int4", "Q4_0", 0.1)]


def output_of(command: Command) -> str:
    job = subprocess.run(command, check=True, capture_output=True, timeout=TIMEOUT_SECONDS)
    return (job.stdout + job.stderr).decode(errors="replace")


class Muster:
    def __init__(self, model: Path, kind: str, folder: Path) -> None:
        self.folder = folder
        self.command = [
            "env",
            "CUDA_VISIBLE_DEVICES=",
            program("muster-infer"),
            "--model",
            str(model),
        ]
        self.command += ["--output", str(folder / "output.safetensors")]
        self.command += [] if kind == "float32" else ["--quantize", kind]

    def on(self, ids: torch.Tensor) -> Command:
        save_file({"input_ids": ids.contiguous()}, self.folder / "input.safetensors")
        return [*self.command, "--input", str(self.folder / "input.safetensors")]

    def perplexity(self, ids: torch.Tensor) -> float:
        output_of([*self.on(ids), "--batch-size=1"])
        logits = load_file(self.folder / "output.safetensors")["output"][:, CHUNK // 2 : -1]
        labels = ids[:, CHUNK // 2 + 1 :]
        return (
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).exp().item()
        )

    def generation(self, ids: torch.Tensor) -> Command:
        metrics = f"--metrics={self.folder / 'metrics'}"
        return [*self.on(ids[:1, :8]), metrics, f"--max-new-tokens={NEW_TOKENS}"]

    def seconds_per_token(self, ids: torch.Tensor) -> float:
        output_of(self.generation(ids))
        metrics = json.loads((self.folder / "metrics").read_text())
        return float(metrics["seconds"] / metrics["new_tokens"])


class LlamaCpp:
    def __init__(self, model: Path, kind: str, folder: Path) -> None:
        self.file = folder / f"{kind}.gguf"
        if kind != "F32":
            output_of([self.tool("llama-quantize"), str(folder / "F32.gguf"), str(self.file), kind])
            return
        weights = load_file(model / "model.safetensors")
        arrays = {name: values.float().numpy() for name, values in weights.items()}
        np.savez(folder / "weights.npz", allow_pickle=False, **arrays)
        script = Path(__file__).with_name("peer_gguf.py")
        files = map(str, (script, model, folder / "weights.npz", self.file))
        output_of([self.tool("python"), "-P", *files])

    @staticmethod
    def tool(name: str) -> str:
        return str(Path(os.environ["LLAMA_CPP_PREFIX"]) / "bin" / name)

    def start(self, name: str) -> Command:
        return [self.tool(name), "-m", str(self.file), "-t", str(len(os.sched_getaffinity(0)))]

    def perplexity(self, text: Path) -> float:
        flags = ["-f", str(text), "-c", str(CHUNK), "--chunks", str(CHUNKS)]
        return float(
            re.findall(r"PPL = ([\d.]+)", output_of(self.start("llama-perplexity") + flags))[0]
        )

    def generation(self) -> Command:
        return [
            *self.start("llama-bench"),
            "-p",
            "0",
            "-n",
            str(NEW_TOKENS),
            "-r",
            "1",
            "-o",
            "jsonl",
        ]

    def seconds_per_token(self) -> float:
        return 1 / float(re.findall(r'"avg_ts": ([\d.]+)', output_of(self.generation()))[0])


def measure(rounds: int) -> list[Comparison]:
    model = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    text = " ".join(" ".join(topics[name] for name in ("types", "execmodel")).split())
    tokens = AutoTokenizer.from_pretrained(model)(text).input_ids
    ids = torch.tensor(tokens[: CHUNKS * CHUNK]).view(CHUNKS, CHUNK)
    rows: list[list[str]] = []
    seconds: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "text").write_text(text)
        sides = [
            (Muster(model, own, folder), LlamaCpp(model, theirs, folder))
            for own, theirs, _ in TYPES
        ]
        for _ in range(rounds):
            for (own, theirs, _), (muster, peer) in zip(TYPES, sides, strict=True):
                seconds.setdefault(own, []).append(muster.seconds_per_token(ids))
                seconds.setdefault(theirs, []).append(peer.seconds_per_token())
        perplexities = {}
        for (own, theirs, _), (muster, peer) in zip(TYPES, sides, strict=True):
            perplexities[own] = muster.perplexity(ids)
            perplexities[theirs] = peer.perplexity(folder / "text")
            for title, kind, plain, command in (
                ("Muster", own, "float32", muster.generation(ids)),
                ("llama.cpp", theirs, "F32", peer.generation()),
            ):
                rise = perplexities[kind] / perplexities[plain] - 1
                rate = 1 / statistics.median(seconds[kind])
                peak = max(samples(command, folder / "printed", with_files=True))
                cells = [f"{perplexities[kind]:.2f} ({rise:+.1%})", f"{rate:.1f}", f"{peak:.0f}"]
                rows.append([f"{title}, {kind}", *cells])
    print_table(["", "Perplexity", "Tokens a second", "Peak MiB"], rows)
    if any(perplexities[own] > perplexities["float32"] * (1 + most) for own, _, most in TYPES):
        raise SystemExit("The perplexity rises by more than 1% in int8, or 10% in int4.")
    return [
        Comparison(f"360M, a token in {own}", "s", "float32", seconds["float32"], seconds[own], 2)
        for own, _, _ in TYPES[1:]
    ]
