"""Runs muster-infer, and makes small models for it."""

import json
import subprocess
from pathlib import Path

import torch
from jobs import BIN, disturbed, launch, model_class, run
from safetensors.torch import load, save_file
from transformers import AutoConfig

T5_ON_FOUR_RANKS = Path(__file__).parents[1] / "fixtures/fsdp-t5.yaml"
VOCABULARY = 101
SIZES = {
    "gpt2": {
        **{"vocab_size": VOCABULARY, "n_positions": 40, "n_embd": 36, "n_layer": 2, "n_head": 3},
        **{"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2},
    },
    "llama": {
        **{"vocab_size": VOCABULARY, "hidden_size": 48, "intermediate_size": 40},
        **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2},
        **{"max_position_embeddings": 64, "initializer_range": 0.2},
    },
    "t5": {
        **{"vocab_size": VOCABULARY, "d_model": 24, "d_kv": 5, "d_ff": 40, "num_heads": 3},
        **{"num_layers": 3, "num_decoder_layers": 2, "decoder_start_token_id": 0},
        **{"relative_attention_num_buckets": 8, "relative_attention_max_distance": 9},
    },
    "resnet": {"embedding_size": 6, "hidden_sizes": [8, 16], "depths": [2, 2], "num_labels": 5},
}
SIZES |= dict.fromkeys(
    ["mistral", "qwen2", "qwen3", "gpt_neox"], SIZES["llama"] | {"max_position_embeddings": 80}
)
SIZES["umt5"] = SIZES["t5"]
FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


def random_model(kind, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **{**SIZES[kind], **settings})
    model = model_class(config).from_config(config)
    if kind == "t5" and settings.get("tie_word_embeddings") is False:
        # Transformers 5 ties the head of every new T5.
        model.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn_like(model.shared.weight))
    for name, buffer in model.named_buffers():
        if "running" in name:
            buffer += torch.rand_like(buffer)
    return disturbed(model).eval()


def prompts(lengths=(12, 3, 7, 1, 9), side="left", pad=0):
    columns = torch.arange(max(lengths))
    mask = (columns.flip(0) if side == "left" else columns) < torch.tensor(lengths)[:, None]
    ids = torch.randint(3, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids.masked_fill(~mask, pad), "attention_mask": mask.long()}


def edit_json(file, *absent, **changes):
    content = {
        key: value for key, value in json.loads(file.read_text()).items() if key not in absent
    }
    file.write_text(json.dumps(content | changes))


class Inference:
    """`model` is one of Transformers, or a path."""

    def __init__(self, folder, model, inputs):
        self.folder, self.model = folder, model
        if isinstance(model, torch.nn.Module):
            self.model = folder / "model"
            model.save_pretrained(self.model)
        self.input, self.output = folder / "input.safetensors", folder / "output.safetensors"
        self.metrics_file = folder / "metrics.json"
        save_file(dict(inputs), self.input)

    def command(self, *flags):
        return [
            *[BIN / "muster-infer", "--model", self.model, "--input", self.input],
            *["--output", self.output, "--metrics", self.metrics_file, *flags],
        ]

    def result(self, *flags, ranks=None, launcher=()):
        if ranks:
            launch(ranks, *launcher, *self.command(*flags))
        else:
            run("env", "MUSTER_CPU=true", *self.command(*flags))
        return self.take_output("sequences" if "--max-new-tokens" in flags else "output")

    def take_output(self, name):
        tensors = load(self.output.read_bytes())
        self.output.unlink()
        assert list(tensors) == [name]
        return tensors[name]

    def share_on_disk(self, *flags):
        words = [BIN / "muster-infer", "--model", self.model, "--print-plan", "json", *flags]
        plan = json.loads(run("env", "MUSTER_CPU=true", *words))
        on_disk = sum(row["weight_bytes"] for row in plan["places"] if row["place"] == "disk")
        return on_disk / plan["model_bytes"]

    def metrics(self):
        (line,) = self.metrics_file.read_text().splitlines()
        return json.loads(line)

    def refusal(self, *flags):
        command = list(map(str, ["env", "MUSTER_CPU=true", *self.command(*flags)]))
        job = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert (job.returncode, job.stderr.count("\n")) == (1, 1), job.stderr
        return job.stderr


def expect_logits(job, model, inputs, *flags, **how):
    with torch.no_grad():
        expected = model(**inputs).logits
    torch.testing.assert_close(job.result(*flags, **how), expected, atol=1e-4, rtol=0)
