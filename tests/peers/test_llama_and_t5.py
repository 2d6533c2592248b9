import pytest
import torch
from inference import FLAN, edit_json, random_model
from jobs import BIN, SmallRun, launch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

RECOMPUTING = ["--use-fsdp", "--fsdp-activation-checkpointing", "true"]
BY_CLASS = "--fsdp-transformer-layer-cls-to-wrap"


@pytest.mark.parametrize(
    ("kind", "settings", "flags"),
    [
        ("llama", {"pad_token_id": 7}, [*RECOMPUTING, BY_CLASS, "LlamaDecoderLayer"]),
        ("t5", {}, []),
        ("t5", FLAN, [*RECOMPUTING, BY_CLASS, "T5Block"]),
    ],
)
def test_trains_as_transformers_does(tmp_path, kind, settings, flags):
    run = SmallRun(tmp_path, random_model(kind, **settings), padded=True)
    launch(2, *flags, *run.command(2), "--load-mode", "rank0")
    run.expect_like_pytorch()


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_and_so_it_does_under_tensor_parallelism(tmp_path, kind):
    run = SmallRun(tmp_path, random_model(kind), padded=True)
    launch(4, "--tp-size", 2, *RECOMPUTING, *run.command(2), "--load-mode", "rank0")
    run.expect_like_pytorch()


@pytest.mark.parametrize(
    ("optimizer", "ranks", "flags"),
    [("muon", 1, []), ("muon", 3, ["--use-fsdp"]), ("muon", 2, ["--tp-size", 2]), ("sgd", 1, [])],
)
def test_other_optimizers_are_those_of_pytorch(tmp_path, optimizer, ranks, flags):
    run = SmallRun(tmp_path, random_model("llama"))
    run.optimizer, run.lr = optimizer, 10 if optimizer == "sgd" else 3e-4
    launch(ranks, *flags, *run.command(1 if "--tp-size" in flags else ranks))
    run.expect_like_pytorch()


def test_a_negative_padding_id_counts_from_the_end(tmp_path):
    run = SmallRun(tmp_path, random_model("llama"))
    edit_json(run.model / "config.json", pad_token_id=-1)
    for batch in run.batches:
        batch["input_ids"][:, 3] = 100
    save_file({"input_ids": torch.cat([batch["input_ids"] for batch in run.batches])}, run.data)
    launch(1, *run.command(1))
    run.expect_like_pytorch()


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_unties_a_head_that_differs_from_the_embedding(tmp_path, kind):
    run = SmallRun(tmp_path, random_model(kind, tie_word_embeddings=False))
    edit_json(run.model / "config.json", tie_word_embeddings=True)
    launch(2, "--use-fsdp", *run.command(2), "--load-mode", "rank0")
    run.expect_like_pytorch()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_writes_the_type_that_it_read(tmp_path, dtype):
    model, output = tmp_path / "model", tmp_path / "output"
    random_model("llama").to(dtype).save_pretrained(model)
    launch(1, BIN / "muster-train", "--model", model, "--steps", 0, "--output", output)
    stored = [load_file(folder / "model.safetensors") for folder in (output, model)]
    torch.testing.assert_close(*stored, atol=0, rtol=0)
    assert AutoConfig.from_pretrained(output).dtype == dtype
