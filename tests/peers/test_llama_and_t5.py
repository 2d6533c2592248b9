import pytest
from inference import FLAN, random_model
from jobs import SmallRun, launch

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
