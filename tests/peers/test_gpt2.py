import pytest
import torch
from jobs import SmallRun, launch, small_model


@pytest.mark.parametrize(("ranks", "flags"), [(1, []), (2, []), (3, ["--use-fsdp"])])
def test_trains_as_transformers_does(tmp_path, ranks, flags):
    run = SmallRun(tmp_path)
    launch(ranks, *flags, *run.command(ranks))
    run.expect_like_pytorch()


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": False, "n_inner": 40, "activation_function": "gelu"},
        {"scale_attn_by_inverse_layer_idx": True, "activation_function": "silu"},
        {"scale_attn_weights": False, "layer_norm_epsilon": 1e-3, "activation_function": "relu"},
    ],
)
def test_honours_the_config(tmp_path, settings):
    run = SmallRun(tmp_path, small_model(**settings))
    launch(2, "--use-fsdp", *run.command(2))
    run.expect_like_pytorch()


@pytest.mark.parametrize(("dtype", "mode"), [(torch.bfloat16, "rank0"), (torch.float16, "sliced")])
def test_reads_shards_of_half_precision(tmp_path, dtype, mode):
    run = SmallRun(tmp_path, small_model().to(dtype), max_shard_size="60KB")
    assert len(list(run.model.glob("*.safetensors"))) > 2
    launch(3, "--use-fsdp", *run.command(3), "--load-mode", mode)
    run.expect_like_pytorch()


def test_leaves_padding_out_of_the_loss(tmp_path):
    run = SmallRun(tmp_path, padded=True)
    launch(2, "--use-fsdp", *run.command(2))
    run.expect_like_pytorch()
