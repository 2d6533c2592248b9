"""Published models by their names, from text to text."""

import json
import os
from pathlib import Path

import pytest
import torch
from inference import FLAN, T5_ON_FOUR_RANKS, Inference, random_model
from jobs import BIN, Training, launch, load_strictly, loss_of, run
from test_exported import refusal
from test_infer_hub import TEXTS, peak_memory, published
from test_tuning import with_adapter
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks import tuning
from benchmarks.common import python_peer

pytestmark = pytest.mark.hub


@pytest.mark.parametrize("has_lora", [False, True])
def test_smollm2_follows_trl_on_chats(tmp_path, monkeypatch, has_lora):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    flags = tuning.common_flags(tmp_path, 4) + (
        tuning.new_adapter(tmp_path / "start") if has_lora else []
    )
    output = tmp_path / "tuned"
    run(*tuning.like_trl("--use-fsdp"), *flags, "--metrics", tmp_path / "ours", "--output", output)
    run(*python_peer(2, "peer_trl"), *flags, "--metrics", tmp_path / "theirs")
    ours, theirs = (
        [x["loss"] for x in tuning.steps_in(tmp_path / name)] for name in ("ours", "theirs")
    )
    print(f"Muster {ours}\nTRL    {theirs}")
    assert ours == pytest.approx(theirs, abs=1e-4)

    base = published(tuning.MODEL)
    model = with_adapter(output, base) if has_lora else load_strictly(output)
    chosen = ["--model", tuning.MODEL, "--adapter", output] if has_lora else ["--model", output]
    tokenizer = AutoTokenizer.from_pretrained(base if has_lora else output)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hello"}], add_generation_prompt=True, return_tensors="pt"
    )
    (row,) = model.generate(**chat, max_new_tokens=256)[:, chat.input_ids.size(1) :]
    answer = launch(1, BIN / "muster-infer", *chosen, "--chat", "--prompt", "Hello")
    assert answer == tokenizer.decode(row, skip_special_tokens=True) + "\n"
    found = Inference(tmp_path, base, chat).result(
        *chosen, ranks=1, launcher=["--cpu-matmul", "libtorch"]
    )
    expected = model(**chat).logits
    print(f"logits up to {expected.abs().max():.0f} differ by {(found - expected).abs().max():.1e}")
    assert (found - expected).abs().max() <= 1e-5 * expected.abs().max()


def test_flan_t5_searches_five_beams_in_one_copy(tmp_path):
    name, answers = "google/flan-t5-base", tmp_path / "answers.jsonl"
    settings = {"num_beams": 5, "min_length": 20, "no_repeat_ngram_size": 2, "max_length": 50}
    flags = [word for key, value in settings.items() for word in (f"--{key}", value)]
    flags += [*(word for text in TEXTS for word in ("--prompt", text)), "--output", answers]
    job = ["--config-file", T5_ON_FOUR_RANKS, BIN / "muster-infer", *flags, "--model"]
    folder = published(name)
    model, tokenizer = load_strictly(folder), AutoTokenizer.from_pretrained(folder)
    random_model("t5", **FLAN, vocab_size=32128).save_pretrained(tmp_path / "tiny")
    tokenizer.save_pretrained(tmp_path / "tiny")
    bare = peak_memory(*job, tmp_path / "tiny")
    peak = peak_memory(*job, name)
    rows = (model.generate(**tokenizer(text, return_tensors="pt"), **settings)[0] for text in TEXTS)
    expected = [tokenizer.decode(row, skip_special_tokens=True) for row in rows]
    assert [json.loads(line)["text"] for line in answers.read_text().splitlines()] == expected
    copies = (peak - bare) / (folder / "model.safetensors").stat().st_size
    print(f"{peak >> 20} MiB, of which {bare >> 20} with no model: {copies:.2f} copies")
    assert copies < 1.25


def test_a_name_with_no_model_in_cpp_is_exported(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    batch = dict(
        AutoTokenizer.from_pretrained(name)(
            TEXTS[:4], padding=True, return_tensors="pt", return_token_type_ids=False
        )
    )
    job = Training(tmp_path, name, [batch | {"labels": torch.tensor([0, 1, 1, 0])}] * 2, lr=1e-5)
    launch(2, "--use-fsdp", *job.command(2))
    expected = job.train_in_pytorch(AutoModelForSequenceClassification.from_pretrained(name))
    assert job.losses_of_muster() == pytest.approx(expected, abs=1e-4)
    tuned = AutoModelForSequenceClassification.from_pretrained(job.output)
    assert loss_of(tuned, job.batches[0]) < expected[-1]
    words = [*job.command(1), "--data", Path(__file__)]
    assert "does not continue text" in refusal(*words)
