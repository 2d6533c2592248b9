"""Beam search, stop conditions and text in muster-infer, against Transformers."""

import json

import pytest
import torch
from inference import (
    FLAN,
    T5_ON_FOUR_RANKS,
    Inference,
    edit_json,
    expect_logits,
    prompts,
    random_model,
)
from jobs import BIN, launch, load_strictly
from test_exported import refusal
from test_infer import end_rows_early
from texts import sentences, text_model, write_lines

LIVELY_T5 = FLAN | {"initializer_factor": 2.0}


def flags_for(settings):
    return [word for key, value in settings.items() for word in (f"--{key}", str(value).lower())]


def ending_early(folder, kind):
    model = random_model(kind, **(LIVELY_T5 if kind == "t5" else {}))
    inputs = prompts((12, 3, 7, 5), "right" if kind == "t5" else "left")
    end_rows_early(model, inputs, [11, 2, 6, 4])
    return model, inputs, Inference(folder, model, inputs)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_searches_beams_as_transformers_does(tmp_path, kind):
    model, inputs, job = ending_early(tmp_path, kind)
    results = set()
    for settings in [
        {"num_beams": 2},
        {"num_beams": 5, "min_length": 16, "no_repeat_ngram_size": 2},
        {"num_beams": 4, "length_penalty": 0.0},
        {"num_beams": 4, "length_penalty": 2.0},
        {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True},
        {"num_beams": 4, "length_penalty": 2.0, "early_stopping": "never"},
        {"num_beams": 3, "length_penalty": -1.0, "repetition_penalty": 1.7},
    ]:
        expected = model.generate(**inputs, **settings, max_new_tokens=20).tolist()
        assert job.result("--max-new-tokens", 20, *flags_for(settings)).tolist() == expected, (
            settings
        )
        results.add(str(expected))
    assert len(results) >= 5


@pytest.mark.parametrize(
    ("kind", "flags", "ranks", "launcher"),
    [
        ("gpt2", ["--device-map", "disk", "--batch-size", 3], None, []),
        ("t5", [], 4, ["--config-file", T5_ON_FOUR_RANKS]),
        ("t5", [], 3, ["--tp-size", 3]),
        ("llama", [], 4, ["--tp-size", 2, "--use-fsdp"]),
    ],
)
def test_searches_beams_wherever_the_weights_are(tmp_path, kind, flags, ranks, launcher):
    _, inputs, job = ending_early(tmp_path, kind)
    settings = {
        "num_beams": 5,
        "min_length": 6,
        "no_repeat_ngram_size": 3,
        "renormalize_logits": True,
    }
    edit_json(job.model / "generation_config.json", **settings)
    expected = load_strictly(job.model).generate(**inputs, max_new_tokens=20)
    found = job.result("--max-new-tokens", 20, *flags, ranks=ranks, launcher=launcher)
    assert found.tolist() == expected.tolist()


def test_beams_draw_as_in_transformers(tmp_path):
    model, ids = random_model("gpt2"), torch.tensor([[5, 6]]).repeat(3000, 1)
    settings = {"num_beams": 2, "top_k": 8, "temperature": 2.0}
    torch.manual_seed(0)
    expected = model.generate(ids, **settings, do_sample=True, max_new_tokens=2)
    job = Inference(tmp_path, model, {"input_ids": ids})
    found = job.result("--max-new-tokens", 2, *flags_for(settings))
    ours, theirs = (rows[:, 2].bincount(minlength=101) / len(ids) for rows in (found, expected))
    assert theirs.count_nonzero() > 4
    assert ((ours - theirs).abs() <= 4.5 * ((ours + theirs) / len(ids)).sqrt()).all()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mistral", {"sliding_window": 4, "head_dim": 10}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
        ("qwen3", {"attention_bias": True}),
    ],
)
def test_relatives_of_llama_give_the_logits_and_tokens_of_transformers(tmp_path, kind, settings):
    model, inputs = random_model(kind, **settings, eos_token_id=None), prompts()
    job = Inference(tmp_path, model, inputs)
    # Older configs do not have it.
    edit_json(job.model / "config.json", "layer_types")
    expect_logits(job, model, inputs)
    expected = model.generate(**inputs, max_new_tokens=9)
    assert job.result("--max-new-tokens", 9).tolist() == expected.tolist()
    assert job.result(
        "--max-new-tokens", 9, "--batch-size", 1, ranks=2, launcher=["--tp-size", 2]
    ).equal(expected)


def text_alone(folder, tokenizer, prompt, **settings):
    model, ids = load_strictly(folder), torch.tensor([tokenizer.encode(prompt)])
    (row,) = model.generate(ids, tokenizer=tokenizer, **settings)
    start = 1 if model.config.is_encoder_decoder else ids.size(1)
    return tokenizer.decode(row[start:], skip_special_tokens=True)


@pytest.mark.parametrize(("kind", "beams"), [("llama", 1), ("llama", 3), ("t5", 1)])
def test_each_prompt_gets_the_text_that_it_would_alone(tmp_path, kind, beams):
    folder, tokenizer = text_model(tmp_path, kind, **(LIVELY_T5 if kind == "t5" else {}))
    texts = ["[one, two]", *sentences(4)]
    settings = {"max_length": 24, "min_length": 12, "repetition_penalty": 1.5, "num_beams": beams}
    whole = [text_alone(folder, tokenizer, text, **settings) for text in texts]
    stop = whole[1][4:7]
    expected = [text_alone(folder, tokenizer, x, **settings, stop_strings=[stop]) for x in texts]
    assert expected != whole
    command = [BIN / "muster-infer", "--model", folder, *flags_for(settings), "--stop", stop]
    given = [word for text in texts for word in ("--prompt", text)]
    assert launch(2, *command, *given, "--batch-size", 2) == "".join(f"{x}\n" for x in expected)

    file = write_lines(tmp_path / "prompts.jsonl", [{"prompt": text} for text in texts])
    launch(1, *command, "--prompts", file, "--output", tmp_path / "answers.jsonl")
    found = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    assert found == [{"prompt": a, "text": b} for a, b in zip(texts, expected, strict=True)]


def test_a_long_prompt_takes_no_room_from_the_others(tmp_path):
    folder, tokenizer = text_model(tmp_path, "gpt2")
    edit_json(folder / "generation_config.json", "eos_token_id")
    edit_json(folder / "config.json", eos_token_id=None)
    texts = ["one", "one two three " * 9]
    rooms = [41 - len(tokenizer.encode(text)) for text in texts]
    expected = [
        text_alone(folder, tokenizer, x, max_new_tokens=n)
        for x, n in zip(texts, rooms, strict=True)
    ]
    given = [word for text in texts for word in ("--prompt", text)]
    printed = launch(1, BIN / "muster-infer", "--model", folder, *given)
    assert printed == "".join(f"{text}\n" for text in expected)


def test_answers_a_chat_as_far_as_its_config_says(tmp_path):
    folder, tokenizer = text_model(tmp_path)
    edit_json(folder / "generation_config.json", max_new_tokens=7)
    prompt = "<turn>user\none two<end>\n<turn>assistant\n"
    command = [BIN / "muster-infer", "--model", folder, "--prompt", "one two"]
    assert launch(1, *command, "--chat") == text_alone(folder, tokenizer, prompt) + "\n"
    first = text_alone(folder, tokenizer, prompt, max_new_tokens=1)
    assert launch(1, *command, "--chat", "--max-time", 1e-6) == first + "\n"
    assert "--prompt 2: it has no token" in refusal(*command, "--prompt", "")
    assert "leaves no room" in refusal(*command, "--max-length", 2)
