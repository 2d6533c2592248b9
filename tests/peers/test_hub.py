from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from huggingface_hub import snapshot_download
from jobs import Training, launch, load_strictly, loss_of
from transformers import AutoTokenizer, GPT2LMHeadModel

pytestmark = pytest.mark.hub


def test_fine_tunes_distilgpt2_as_transformers_does(tmp_path):
    published = Path(
        snapshot_download(
            "distilbert/distilgpt2",
            allow_patterns=["config.json", "model.safetensors", "tokenizer*.json", "vocab.json"],
        )
    )
    # Real text that every Python has: chapters of its language reference.
    text = " ".join((topics["execmodel"] + topics["types"]).split())
    tokenizer = AutoTokenizer.from_pretrained(published)
    ids = torch.tensor(tokenizer(text, truncation=True, max_length=9 * 4 * 64).input_ids)
    *batches, held_out = [{"input_ids": rows} for rows in ids.view(9, 4, 64)]

    reference = GPT2LMHeadModel.from_pretrained(published).eval()
    before = loss_of(reference, held_out).item()
    run = Training(tmp_path, published, batches, lr=5e-5)
    expected = run.train_in_pytorch(reference)
    launch(2, "--use-fsdp", *run.command(2))
    losses = run.losses_of_muster()
    after = loss_of(load_strictly(run.output), held_out).item()
    expected_after = loss_of(reference, held_out).item()
    print(f"Muster       {losses}, held out {before} -> {after}")
    print(f"Transformers {expected}, held out {before} -> {expected_after}")

    assert losses == pytest.approx(expected, abs=1e-4, rel=0)
    assert after == pytest.approx(expected_after, abs=1e-4, rel=0)
    assert after < before
    saved_tokenizer = AutoTokenizer.from_pretrained(run.output)
    assert saved_tokenizer(text[:500]).input_ids == tokenizer(text[:500]).input_ids
