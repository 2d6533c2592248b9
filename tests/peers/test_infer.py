"""muster-infer against Transformers, on small models with random weights."""

import pytest
import torch
from inference import (
    FLAN,
    SIZES,
    T5_ON_FOUR_RANKS,
    Inference,
    edit_json,
    expect_logits,
    prompts,
    random_model,
)
from jobs import load_strictly
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, TopPLogitsWarper

LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def end_rows_early(model, inputs, steps):
    """Makes row r end after at most steps[r] tokens, and returns what is then generated."""
    model.generation_config.eos_token_id = None
    model.generation_config.pad_token_id = 0
    new = model.generate(**inputs, max_new_tokens=20)[:, -20:]
    model.generation_config.eos_token_id = [new[r, n - 1].item() for r, n in enumerate(steps)]
    return model.generate(**inputs, max_new_tokens=20)


@pytest.mark.parametrize(
    ("kind", "settings", "old_form"),
    [
        ("gpt2", {}, {}),
        ("llama", {"head_dim": 16, "attention_bias": True, "mlp_bias": True}, {}),
        ("llama", {"rope_parameters": YARN | {"rope_theta": 50.0}, "hidden_act": "gelu"}, {}),
        ("llama", {"tie_word_embeddings": True}, {"rope_theta": 500.0, "rope_scaling": LLAMA3}),
        ("llama", {"num_key_value_heads": 4}, {"rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("t5", {}, {}),
        ("t5", FLAN, {}),
        ("t5", FLAN, {"tie_word_embeddings": False}),
    ],
)
def test_gives_the_logits_of_a_padded_batch(tmp_path, kind, settings, old_form):
    inputs = prompts()
    if kind == "t5":
        inputs |= {
            f"decoder_{name}": rows for name, rows in prompts((11, 2, 4, 9, 1), "right").items()
        }
    job = Inference(tmp_path, random_model(kind, **settings), inputs)
    if old_form:
        new_keys = ("rope_parameters", "scale_decoder_outputs", "dense_act_fn", "is_gated_act")
        edit_json(job.model / "config.json", *new_keys, **old_form)
    expect_logits(job, load_strictly(job.model), inputs)


@pytest.mark.parametrize(
    "settings",
    [
        {"downsample_in_bottleneck": True},
        {"layer_type": "basic", "downsample_in_first_stage": True, "hidden_act": "silu"},
    ],
)
def test_classifies_images(tmp_path, settings):
    model = random_model("resnet", **settings)
    inputs = {"pixel_values": torch.randn(3, 3, 33, 40)}
    expect_logits(Inference(tmp_path, model, inputs), model, inputs, "--batch_size", 2)


def test_reads_a_t5_that_torch_saved_under_all_its_names(tmp_path):
    model, inputs = random_model("t5"), prompts()
    job = Inference(tmp_path, model, inputs)
    (job.model / "model.safetensors").unlink()
    leftover = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
    torch.save(model.state_dict() | {leftover: torch.ones(8, 3)}, job.model / "pytorch_model.bin")
    start = {"decoder_input_ids": torch.zeros(5, 1, dtype=torch.long)}
    expect_logits(job, model, inputs | start)


@pytest.mark.parametrize(
    ("kind", "settings", "ranks", "launcher"),
    [
        ("gpt2", {}, None, []),
        ("llama", {}, 2, []),
        ("gpt2", {}, 2, ["--tp-size", 2]),
        ("llama", {}, 4, ["--tp-size", 2, "--use-fsdp"]),
        # With smaller weights it says one token over and over.
        ("t5", FLAN | {"initializer_factor": 2.0}, 4, ["--config-file", T5_ON_FOUR_RANKS]),
    ],
)
def test_generates_rows_of_different_lengths(tmp_path, kind, settings, ranks, launcher):
    model = random_model(kind, **settings)
    inputs = prompts((12, 3, 7), "right" if kind == "t5" else "left")
    expected = end_rows_early(model, inputs, [17, 2, 9])
    lengths = expected[:, 1 if kind == "t5" else 12 :].ne(0).sum(1).tolist()
    assert min(lengths) < max(lengths) < 20
    job = Inference(tmp_path, model, inputs)
    assert (
        job.result("--max-new-tokens", 20, ranks=ranks, launcher=launcher).tolist()
        == expected.tolist()
    )
    assert job.metrics()["new_tokens"] == sum(lengths)
    assert 0 < job.metrics()["seconds"] < 60


def test_continues_rows_padded_on_the_right_as_each_alone(tmp_path):
    model = random_model("llama", pad_token_id=1, eos_token_id=None)
    # With no mask, the padding is known by its id.
    ids = prompts(side="right", pad=1)["input_ids"]
    alone = [model.generate(row[row != 1][None], max_new_tokens=6)[0, -6:] for row in ids]
    sequences = Inference(tmp_path, model, {"input_ids": ids}).result("--max-new-tokens", 6)
    assert sequences.tolist() == torch.cat([ids, torch.stack(alone)], 1).tolist()


def test_draws_from_the_top_p_tokens_whatever_the_batches(tmp_path):
    model, rows = random_model("gpt2"), 4000
    prompt = torch.tensor([[5, 6]])
    with torch.no_grad():
        chances = TopPLogitsWarper(0.7)(prompt, model(prompt).logits[:, -1] / 0.6).softmax(1)[0]
    assert 3 < chances.count_nonzero() < 50
    job = Inference(tmp_path, model, {"input_ids": prompt.repeat(rows, 1)})
    flags = ["--max-new-tokens", 2, "--top-p", 0.7, "--temperature", 0.6]
    drawn = job.result(*flags)
    shares = drawn[:, 2].bincount(minlength=len(chances)) / rows
    assert ((shares - chances).abs() <= 4.5 * (chances * (1 - chances) / rows).sqrt()).all()
    assert job.result(*flags, "--batch-size", 1500, ranks=2).equal(drawn)
    assert not job.result(*flags, "--seed", 1).equal(drawn)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_honours_the_generation_config(tmp_path, kind):
    model = random_model(kind, **(FLAN | {"initializer_factor": 2.0} if kind == "t5" else {}))
    inputs = prompts((12, 3, 7), "right" if kind == "t5" else "left")
    start = 1 if kind == "t5" else 12
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    new = model.generate(**inputs, max_new_tokens=20)[0, start:].tolist()
    model.generation_config.eos_token_id = next(t for t in new[4:] if t not in new[:4])
    plain = model.generate(**inputs, max_new_tokens=20)
    job = Inference(tmp_path, model, inputs)
    file = job.model / "generation_config.json"
    original = file.read_text()
    for settings in [
        {"repetition_penalty": 0.4, "no_repeat_ngram_size": 2},
        {"repetition_penalty": 1.8, "min_length": start + 18},
        {"min_length": 99, "min_new_tokens": 5, "forced_eos_token_id": 9, "forced_bos_token_id": 8},
        {"encoder_repetition_penalty": 5.0, "encoder_no_repeat_ngram_size": 2},
        {"bad_words_ids": [new[1:3]], "sequence_bias": [[[new[0], 5], 3.0], [[6], 1.0]]},
        {"suppress_tokens": new[1:2], "begin_suppress_tokens": new[:1]},
        {"exponential_decay_length_penalty": [1, 3.0], "remove_invalid_values": True},
        {"do_sample": True, "top_k": 1, "repetition_penalty": 0.4},
    ]:
        file.write_text(original)
        edit_json(file, **settings)
        expected = load_strictly(job.model).generate(**inputs, max_new_tokens=20).tolist()
        assert expected != plain.tolist(), settings
        assert job.result("--max-new-tokens", 20, "--batch-size", 2).tolist() == expected, settings


def test_flags_win_over_the_generation_config(tmp_path):
    model, inputs = random_model("llama"), prompts((12, 3, 7))
    end_rows_early(model, inputs, [17, 2, 9])
    job = Inference(tmp_path, model, inputs)
    edit_json(job.model / "generation_config.json", num_beams=4, do_sample=True, min_length=30)
    settings = {"num_beams": 1, "min_length": 17, "repetition_penalty": 0.5, "max_new_tokens": 20}
    settings |= {"no_repeat_ngram_size": 3, "length_penalty": 2.0}
    expected = load_strictly(job.model).generate(**inputs, **settings, do_sample=False)
    flags = [word for key, value in settings.items() for word in (f"--{key}", value)]
    flags += ["--max-new-tokens", 20, "--no-do-sample"]
    assert job.result(*flags).tolist() == expected.tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 5.0},
        {"temperature": 1.3, "top_k": 12, "top_p": 0.8, "repetition_penalty": 0.5},
        {"min_p": 0.2},
        {"typical_p": 0.4},
        {"epsilon_cutoff": 0.02},
        {"eta_cutoff": 0.1},
    ],
)
def test_draws_as_the_generation_config_says(tmp_path, settings):
    prompt, rows = torch.tensor([[5, 6]]), 4000
    job = Inference(tmp_path, random_model("gpt2"), {"input_ids": prompt.repeat(rows, 1)})
    edit_json(job.model / "generation_config.json", do_sample=True, **settings)
    (scores,) = (
        load_strictly(job.model)
        .generate(prompt, max_new_tokens=1, output_scores=True, return_dict_in_generate=True)
        .scores
    )
    chances = scores.softmax(1)[0]
    assert 2 < chances.count_nonzero() <= 50
    shares = job.result("--max-new-tokens", 1)[:, 2].bincount(minlength=len(chances)) / rows
    assert ((shares - chances).abs() <= 4.5 * (chances * (1 - chances) / rows).sqrt()).all()


def test_unties_a_t5_whose_head_differs(tmp_path):
    model, inputs = random_model("t5"), prompts()
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.shared.weight))
    job = Inference(tmp_path, model, inputs)
    start = {"decoder_input_ids": torch.zeros(5, 1, dtype=torch.long)}
    expect_logits(job, load_strictly(job.model), inputs | start)


def test_runs_a_relative_of_llama_only_where_they_agree(tmp_path):
    inputs = prompts()
    for kind, settings, cause in [
        ("mistral", {"sliding_window": 12}, None),
        ("mistral", {"sliding_window": 11}, "sliding_window"),
        ("granite", {"attention_multiplier": 0.2}, "attention_multiplier"),
        ("gemma", {"head_dim": 12}, "GemmaForCausalLM"),
    ]:
        config = AutoConfig.for_model(kind, **SIZES["llama"], **settings)
        model = AutoModelForCausalLM.from_config(config).eval()
        job = Inference(tmp_path, model, inputs)
        edit_json(job.model / "config.json", model_type="llama")
        if cause:
            assert cause in job.refusal()
        else:
            expect_logits(job, model, inputs)


def test_refuses_by_name_what_would_change_the_result(tmp_path):
    job = Inference(tmp_path, random_model("llama"), prompts())
    edit_json(job.model / "generation_config.json", num_beams=4, num_beam_groups=2)
    assert '"num_beam_groups" is 2' in job.refusal("--max-new-tokens", 1)
    save_file(prompts() | {"position_ids": torch.zeros(5, 12)}, job.input)
    assert "position_ids, which would not be used" in job.refusal()
    edit_json(job.model / "config.json", rope_parameters={"rope_type": "longrope"})
    assert '"rope_parameters.rope_type" is "longrope"' in job.refusal()


def test_refuses_bad_input_before_it_runs(tmp_path):
    job = Inference(tmp_path, random_model("gpt2"), prompts())
    assert "room for 29 new ones, not 30" in job.refusal("--max-new-tokens", 30)
    assert "--output would overwrite" in job.refusal("--output", job.model / "model.safetensors")
    save_file(prompts((4, 0)), job.input)
    assert "row 1 is all padding" in job.refusal("--max-new-tokens", 1)
