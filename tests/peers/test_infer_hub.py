"""muster-infer against Transformers, on published models. With -s it prints what it measures."""

import json
import subprocess
import time

import psutil
import pytest
import torch
from inference import FLAN, T5_ON_FOUR_RANKS, Inference, prompts, random_model
from jobs import BIN, load_strictly
from muster_text.hub import fetch
from transformers import AutoTokenizer

pytestmark = pytest.mark.hub


@pytest.fixture(autouse=True)
def products_as_in_python(monkeypatch):
    """oneDNN adds in another order, and SmolLM2's logits move by 2e-3 with that. They are as far
    from those of float64 in Transformers itself."""
    monkeypatch.setenv("MUSTER_CPU_MATMUL", "libtorch")


TEXTS = [
    "translate English to German: The house is small, but its garden is wonderful.",
    "What is the capital of France?",
    "Write a story about a robot.",
    "Answer yes or no: is ice cold?",
    "Explain in one sentence why the sky is blue.",
]


def published(name):
    return fetch(name, with_weights=True)


def tokenized(folder, side):
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))


def placements(job, model):
    """Flags by name. Each is checked to put the share on disk that its name says."""
    size = sum(parameter.nbytes for parameter in model.parameters())
    # A budget has to leave room for the largest layer that is fetched.
    for percent in range(50, 100, 5):
        half = ["--max-memory", f"cpu={size * percent // 100}"]
        if job.share_on_disk(*half) <= 0.6:
            break
    everything = ["--device-map", "disk"]
    assert 0.4 <= job.share_on_disk(*half) <= 0.6
    assert job.share_on_disk(*everything) > 0.99
    return {"resident": [], "half on disk": half, "all on disk": everything}


def expect_logits_everywhere(name, job, model, inputs):
    with torch.no_grad():
        expected = model(**inputs).logits
    for place, flags in placements(job, model).items():
        difference = (job.result(*flags) - expected).abs().max().item()
        largest = expected.abs().max().item()
        print(f"{name}, {place}: logits up to {largest:.0f} differ by {difference:.1e}")
        assert difference <= 1e-5 * largest


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google/flan-t5-small",
        "google-t5/t5-small",
    ],
)
def test_language_models_give_the_logits_and_tokens_of_transformers(tmp_path, name):
    folder = published(name)
    model = load_strictly(folder)
    has_encoder = model.config.is_encoder_decoder
    inputs = tokenized(folder, "right" if has_encoder else "left")
    expected = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    job = Inference(tmp_path, folder, inputs)
    for flags in placements(job, model).values():
        assert job.result("--max-new-tokens", 24, *flags).tolist() == expected.tolist()

    inputs = tokenized(folder, "right") | ({"decoder_input_ids": expected} if has_encoder else {})
    expect_logits_everywhere(name, Inference(tmp_path, folder, inputs), model, inputs)


def test_resnet_gives_the_logits_of_transformers(tmp_path):
    name = "microsoft/resnet-50"
    folder = published(name)
    torch.manual_seed(0)
    inputs = {"pixel_values": torch.randn(2, 3, 224, 224)}
    expect_logits_everywhere(
        name, Inference(tmp_path, folder, inputs), load_strictly(folder), inputs
    )


def peak_memory(*words):
    """Of all ranks together, in bytes. Pages that they share count once, mapped files included."""
    command = list(map(str, [BIN / "muster", "launch", "--cpu", *words]))
    peak, deadline = 0, time.monotonic() + 600
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as launcher:
        while launcher.poll() is None:
            if time.monotonic() > deadline:
                launcher.terminate()
            try:
                ranks = launcher.children(recursive=True)
                peak = max(peak, sum(rank.memory_full_info().pss for rank in ranks))
            except psutil.Error:
                pass  # One has just ended.
            time.sleep(0.02)
    assert launcher.returncode == 0
    return peak


@pytest.mark.parametrize("load_mode", ["auto", "rank0"])
def test_four_ranks_generate_with_one_copy_of_flan_t5_base(tmp_path, load_mode):
    flags = ["--max-new-tokens", 24, "--load-mode", load_mode]
    sharded = ["--config-file", T5_ON_FOUR_RANKS]
    tiny = Inference(tmp_path, random_model("t5", **FLAN), prompts(side="right"))
    bare = peak_memory(*sharded, *tiny.command(*flags))

    folder = published("google/flan-t5-base")
    size = (folder / "model.safetensors").stat().st_size
    inputs = tokenized(folder, "right")
    expected = load_strictly(folder).generate(**inputs, max_new_tokens=24)
    job = Inference(tmp_path, folder, inputs)
    copies = {}
    for name, launcher in {"FSDP": sharded, "replicas": ["--num-processes", 4]}.items():
        peak = peak_memory(*launcher, *job.command(*flags))
        assert job.take_output("sequences").tolist() == expected.tolist()
        copies[name] = (peak - bare) / size
        print(
            f"{name}: {peak >> 20} MiB, of which {bare >> 20} with no model: "
            f"{copies[name]:.2f} copies of {size >> 20} MiB; {json.dumps(job.metrics())}"
        )
    assert copies["FSDP"] < 1.25
    # Or else the measure would show nothing.
    assert copies["replicas"] > 3.5
