import copy

import pytest
import torch
from jobs import load_strictly, train_in_muster, train_in_pytorch
from transformers import GPT2Config, GPT2LMHeadModel

LR = 1e-4
TOLERANCE = 1e-5
# Adam turns any gradient above its epsilon into a full step, even one that is only rounding error,
# as that of the keys' bias is. PyTorch's own float32 and float64 runs then part by more than the
# tolerance. Clipping brings such errors below the epsilon, and leaves real gradients above it.
MAX_NORM = 0.01


def small_model(**settings):
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=101, n_positions=19, n_embd=57, n_layer=3, n_head=3, bos_token_id=0,
        eos_token_id=0, **settings,
    )  # fmt: skip
    model = GPT2LMHeadModel(config)
    # New biases and norms are all 0 or 1, which would hide two that were swapped.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def random_batches():
    return [{"input_ids": torch.randint(101, (6, 13))} for _ in range(4)]


def expect_same_training(folder, batches, ranks, *, fsdp, flags=()):
    reference = load_strictly(folder / "model")
    start = copy.deepcopy(reference.state_dict())
    expected = train_in_pytorch(reference, batches, lr=LR, max_norm=MAX_NORM)
    flags = ["--max-grad-norm", MAX_NORM, *flags]
    losses = train_in_muster(
        folder, folder / "model", batches, ranks, fsdp=fsdp, lr=LR, flags=flags
    )
    assert losses == pytest.approx(expected, abs=TOLERANCE, rel=0)
    trained = load_strictly(folder / "trained").state_dict()
    torch.testing.assert_close(trained, reference.state_dict(), atol=TOLERANCE, rtol=0)
    assert all((trained[name] - start[name]).abs().max() > 10 * TOLERANCE for name in start)


@pytest.mark.parametrize(("ranks", "fsdp"), [(1, False), (2, False), (3, True)])
def test_trains_as_transformers_does(tmp_path, ranks, fsdp):
    small_model().save_pretrained(tmp_path / "model")
    expect_same_training(tmp_path, random_batches(), ranks, fsdp=fsdp)


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": False, "n_inner": 40, "activation_function": "gelu"},
        {"scale_attn_by_inverse_layer_idx": True, "activation_function": "silu"},
        {"scale_attn_weights": False, "layer_norm_epsilon": 1e-3, "activation_function": "relu"},
    ],
)
def test_honours_the_config(tmp_path, settings):
    small_model(**settings).save_pretrained(tmp_path / "model")
    expect_same_training(tmp_path, random_batches(), 2, fsdp=True)


@pytest.mark.parametrize(("dtype", "mode"), [(torch.bfloat16, "rank0"), (torch.float16, "sliced")])
def test_reads_shards_of_half_precision(tmp_path, dtype, mode):
    small_model().to(dtype).save_pretrained(tmp_path / "model", max_shard_size="60KB")
    assert len(list((tmp_path / "model").glob("*.safetensors"))) > 2
    expect_same_training(tmp_path, random_batches(), 3, fsdp=True, flags=["--load-mode", mode])


def test_leaves_padding_out_of_the_loss(tmp_path):
    small_model().save_pretrained(tmp_path / "model")
    batches = random_batches()
    for batch in batches:
        batch["attention_mask"] = (torch.arange(13) < torch.randint(2, 14, (6, 1))).long()
    expect_same_training(tmp_path, batches, 2, fsdp=True)
