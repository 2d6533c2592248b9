"""muster-train on text, in full and with LoRA, against Transformers and PEFT."""

import json
import re

import peft
import pytest
import torch
from inference import FLAN, Inference, edit_json, expect_logits, prompts, random_model
from jobs import BIN, disturbed, launch, load_strictly, loss_of
from safetensors.torch import load_file, save_file
from test_exported import refusal
from texts import chat_row, chats, padded_batches, sentences, text_model, write_lines


class Tuning:
    """Steps of six rows, the last of them short."""

    def __init__(self, folder, kind="llama", **settings):
        self.model, tokenizer = text_model(folder, kind, **settings)
        self.output, self.metrics = folder / "tuned", folder / "metrics"
        records = [{"messages": chat} for chat in chats(19)]
        self.rows = [chat_row(tokenizer, record["messages"]) for record in records]
        if "t5" in kind:
            pairs = list(zip(sentences(19), sentences(19, seed=1), strict=True))
            records = [{"prompt": prompt, "completion": answer} for prompt, answer in pairs]
            self.rows = [(tokenizer.encode(a), [*tokenizer.encode(b), 2]) for a, b in pairs]
        self.data = write_lines(folder / "data.jsonl", records)

    def command(self, readers, *flags):
        return [
            *[BIN / "muster-train", "--model", self.model, "--data", self.data, "--no-shuffle"],
            *["--batch-size", 6 // readers, "--optimizer", "sgd", "--lr", 0.05, "--dropout", 0],
            *["--output", self.output, "--metrics", self.metrics, *flags],
        ]

    def losses(self):
        return [json.loads(line)["loss"] for line in self.metrics.read_text().splitlines()]

    def expect_losses_of(self, model, epochs=1, decay=0.0):
        trained = [x for x in model.named_parameters() if x[1].requires_grad]
        spared = [x for name, x in trained if re.search(r"norm|ln_|\.bias", name)]
        others = [x for _, x in trained if all(x is not one for one in spared)]
        optimizer = torch.optim.SGD(
            [{"params": others, "weight_decay": decay}, {"params": spared}], 0.05
        )
        expected = []
        for batch in list(padded_batches(self.rows, 6)) * epochs:
            (loss := loss_of(model, batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            expected.append(loss.item())
        assert self.losses() == pytest.approx(expected, abs=1e-4)
        return model


def expect_same_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "settings", "ranks", "launcher"),
    [
        ("llama", {}, 3, ["--use-fsdp", "--activation-checkpointing", "true"]),
        ("gpt2", {"n_positions": 80}, 2, []),
        ("t5", FLAN, 2, ["--use-fsdp"]),
        ("mistral", {"sliding_window": 7}, 1, []),
        (
            "qwen2",
            {},
            2,
            ["--use-fsdp", "--fsdp-transformer-layer-cls-to-wrap", "Qwen2DecoderLayer"],
        ),
        ("qwen3", {"head_dim": 8}, 4, ["--use-fsdp", "--tp-size", 2]),
        # These two are exported.
        ("gpt_neox", {}, 2, ["--use-fsdp"]),
        pytest.param("umt5", {}, 2, [], marks=pytest.mark.survey),
    ],
)
def test_tunes_on_text_as_transformers_does(tmp_path, kind, settings, ranks, launcher):
    job = Tuning(tmp_path, kind, **settings)
    readers = ranks // (2 if "--tp-size" in launcher else 1)
    printed = launch(ranks, *launcher, *job.command(readers, "--epochs", 2, "--weight-decay", 0.3))
    assert re.search(r"step 8/8 .* \d+ tokens/s .* left", printed)
    expected = job.expect_losses_of(load_strictly(job.model), epochs=2, decay=0.3)
    expect_same_weights(load_strictly(job.output), expected)
    assert (job.output / "chat_template.jinja").exists()


def with_adapter(folder, base):
    model = peft.PeftModel.from_pretrained(load_strictly(base), folder, is_trainable=True).eval()
    stored = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    assert set(stored) <= set(load_file(folder / "adapter_model.safetensors"))
    return model


@pytest.mark.parametrize(
    ("kind", "settings", "targets", "ranks", "launcher"),
    [
        ("llama", {}, [], 4, ["--use-fsdp", "--tp-size", 2, "--activation-checkpointing", "true"]),
        ("gpt2", {"n_positions": 80}, ["--lora-targets", "c_attn,mlp.c_proj,lm_head"], 2, []),
        ("t5", FLAN, ["--lora-targets", "q,v"], 3, ["--use-fsdp"]),
        ("gpt_neox", {}, [], 2, ["--use-fsdp"]),
    ],
)
def test_lora_trains_as_with_peft(tmp_path, kind, settings, targets, ranks, launcher):
    job = Tuning(tmp_path, kind, **settings)
    readers = ranks // (2 if "--tp-size" in launcher else 1)
    command = job.command(readers, "--lora-rank", 4, "--lora-alpha", 8, *targets)
    launch(1, *command, "--steps", 0, "--output", tmp_path / "start")
    saving = ["--checkpoint-dir", tmp_path / "saved", "--resume"]
    launch(1, *command, *saving, "--batch-size", 6, "--steps", 2)
    launch(ranks, *launcher, *command, *saving)
    expected = job.expect_losses_of(with_adapter(tmp_path / "start", job.model))
    assert targets or not hasattr(expected.get_output_embeddings(), "lora_A")
    expect_same_weights(with_adapter(job.output, job.model), expected)
    stored = sum(file.stat().st_size for file in tmp_path.glob("saved/checkpoint-4/model*"))
    assert stored < 1.5 * (job.output / "adapter_model.safetensors").stat().st_size

    merging = [
        "--adapter",
        job.output,
        "--merge-lora",
        "--steps",
        0,
        "--output",
        tmp_path / "whole",
    ]
    launch(ranks, *launcher, BIN / "muster-train", "--model", job.model, *merging)
    batch = next(padded_batches(job.rows, 6))
    logits = load_strictly(tmp_path / "whole")(**batch).logits
    torch.testing.assert_close(logits, expected(**batch).logits, atol=1e-4, rtol=0)


def test_lora_follows_autocast(tmp_path):
    job = Tuning(tmp_path)
    command = job.command(2, "--lora-rank", 4, "--epochs", 3, "--lr", 0.5)
    launch(2, *command)
    exact = job.losses()
    launch(2, "--use-fsdp", "--mixed-precision", "bf16", *command)
    assert job.losses() != exact
    assert job.losses() == pytest.approx(exact, rel=2e-2)
    assert exact[-4] < 0.9 * exact[0]


def test_runs_pefts_adapter_wherever_the_weights_are(tmp_path):
    base, inputs = random_model("llama"), prompts()
    job = Inference(tmp_path, base, inputs)
    patterns = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"^model.layers.1.*.q_proj": 3}}
    config = peft.LoraConfig(
        use_rslora=True, lora_dropout=0.5, target_modules="all-linear", **patterns
    )
    model = peft.get_peft_model(base, config).eval()
    for name, module in model.named_modules():
        if name.endswith("lora_B"):
            disturbed(module)
    model.save_pretrained(adapter := tmp_path / "adapter")
    flags = ["--adapter", adapter]
    expect_logits(job, model, inputs, *flags, "--device-map", "disk")
    expect_logits(job, model, inputs, *flags, ranks=4, launcher=["--use-fsdp", "--tp-size", 2])
    launch(
        1,
        BIN / "muster-train",
        "--model",
        job.model,
        *flags,
        "--steps",
        0,
        "--output",
        tmp_path / "again",
    )
    expect_logits(job, with_adapter(tmp_path / "again", job.model), inputs, *flags)

    assert "give its folder to --adapter" in job.refusal("--model", adapter)
    random_model("llama", hidden_size=32).save_pretrained(tmp_path / "other")
    assert "use the model that it was trained on" in job.refusal(
        *flags, "--model", tmp_path / "other"
    )
    edit_json(adapter / "adapter_config.json", use_dora=True)
    assert '"use_dora": true' in job.refusal(*flags)


def test_the_example_tunes_merges_and_generates(tmp_path):
    job, ids = Tuning(tmp_path), torch.randint(3, 101, (12, 9))
    save_file({"input_ids": ids}, tmp_path / "ids")
    example = [BIN / "muster-example-tune", job.model, tmp_path / "ids", job.output]
    printed = launch(2, "--use-fsdp", *example)
    model = with_adapter(job.output / "adapter", job.model)
    assert (
        json.loads(printed)
        == model.generate(ids[:1], num_beams=3, max_new_tokens=8)[0, 9:].tolist()
    )
    logits = load_strictly(job.output / "merged")(ids).logits
    torch.testing.assert_close(logits, model(ids).logits, atol=1e-4, rtol=0)
    assert (logits - load_strictly(job.model)(ids).logits).abs().max() > 0.1


def held_out_losses(printed):
    return {int(a): float(b) for a, b in re.findall(r"step (\d+): held-out loss (\S+)", printed)}


def test_keeps_the_best_checkpoint_through_a_resume(tmp_path):
    job = Tuning(tmp_path)
    other = write_lines(tmp_path / "other.jsonl", [{"messages": chat} for chat in chats(25)[19:]])
    flags = ["--optimizer", "adamw", "--lr", 0.02, "--eval-data", other, "--keep-best"]
    command = job.command(2, *flags, "--checkpoint-dir", tmp_path / "saved", "--resume")
    losses = held_out_losses(launch(2, *command, "--epochs", 10))
    best = min(losses, key=losses.get)
    assert list(losses) == list(range(4, 41, 4))
    later = held_out_losses(launch(2, "--use-fsdp", *command, "--epochs", 12))
    assert 4 < best < 40 and min(later.values()) > losses[best], "it does not overfit"  # noqa: PT018
    assert [path.name for path in tmp_path.glob("saved/best/checkpoint-*")] == [
        f"checkpoint-{best}"
    ]
    tokenizer = text_model(tmp_path / "unused")[1]
    (batch,) = padded_batches([chat_row(tokenizer, chat) for chat in chats(25)[19:]], 6)
    assert loss_of(load_strictly(job.output), batch).item() == pytest.approx(losses[best], abs=1e-4)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_each_row_is_either_trained_on_once_or_held_out(tmp_path, kind):
    job = Tuning(tmp_path, kind)
    model = load_strictly(job.model)
    each = [loss_of(model, batch).item() for batch in padded_batches(job.rows, 1)]
    printed = launch(1, *job.command(6, "--lr", 0, "--shuffle", "--eval-split", 0.2))
    assert "4 rows are held out, and 15 trained on" in printed
    seen = [min(range(19), key=lambda row: abs(each[row] - loss)) for loss in job.losses()]
    assert seen != sorted(seen)
    (rest,) = padded_batches([job.rows[row] for row in range(19) if row not in seen], 4)
    assert held_out_losses(printed) == {15: pytest.approx(loss_of(model, rest).item(), abs=1e-4)}


def test_rows_that_are_batched_by_length_resume_on_other_ranks(tmp_path):
    job = Tuning(tmp_path, "t5")
    flags = ["--shuffle", "--epochs", 2]
    launch(1, *job.command(1, *flags))
    expected, saving = job.losses(), ["--checkpoint-dir", tmp_path / "saved", "--resume"]
    launch(2, *job.command(2, "--shuffle", "--steps", 5, *saving))
    launch(3, *job.command(3, *flags, *saving))
    assert job.losses() == pytest.approx(expected, abs=1e-4)


def test_what_would_go_wrong_is_refused_before_the_first_step(tmp_path):
    job = Tuning(tmp_path)
    assert "holds a whole model" in refusal(
        *job.command(1, "--lora-rank", 2, "--output", job.model)
    )
    assert "'q_porj'" in refusal(*job.command(1, "--lora-rank", 2, "--lora-targets", "q_porj"))
    job.data.write_text(job.data.read_text() + '{"messages": 3}\n')
    assert "data.jsonl: line 20" in refusal(*job.command(1))
    marker = tmp_path / "has run"
    (job.model / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(job.model / "config.json", model_type="own", auto_map=classes)
    assert "custom code" in refusal(*job.command(1))
    assert not marker.exists()
