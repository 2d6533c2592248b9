"""Published models, exported by the documented script and fine-tuned on two ranks."""

import sys

import export
import pytest
import torch
from accelerate import Accelerator
from exported import without_dropout
from jobs import Training, launch, loss_of, run
from test_hub import TEXT
from transformers import AutoTokenizer

pytestmark = pytest.mark.hub
STEPS, ROWS = 6, 4


def sentences(name):
    """Long or short?"""
    texts = TEXT.split(". ")[: STEPS * ROWS]
    rows = AutoTokenizer.from_pretrained(name)(
        texts, padding=True, truncation=True, max_length=32, return_tensors="pt"
    )
    return dict(rows, labels=torch.tensor([int(len(text) > 100) for text in texts]))


def images(_):
    """Brighter at the top or at the bottom?"""
    labels = torch.randint(2, (STEPS * ROWS,))
    slope = (2 * labels - 1).view(-1, 1, 1, 1) * torch.linspace(-1, 1, 224)[:, None]
    return {"pixel_values": slope + 0.3 * torch.randn(len(labels), 3, 224, 224), "labels": labels}


def speech(name):
    """Noise, with real words for it."""
    rows = sentences(name)
    labels = rows["input_ids"].masked_fill(rows["attention_mask"] == 0, -100)
    return {"input_features": 0.3 * torch.randn(len(labels), 80, 3000), "labels": labels[:, 1:]}


@pytest.mark.parametrize(
    ("name", "kind", "make_rows"),
    [
        ("google-bert/bert-base-uncased", "SequenceClassification", sentences),
        ("google/vit-base-patch16-224", "ImageClassification", images),
        ("openai/whisper-tiny", "SpeechSeq2Seq", speech),
    ],
)
def test_follows_accelerate(tmp_path, name, kind, make_rows):
    torch.manual_seed(0)
    # So that both sides have the same new head.
    model = export.from_transformers(name, kind, 2 if kind.endswith("Classification") else None)
    model.save_pretrained(tmp_path / "start")
    model = without_dropout(export.from_transformers(tmp_path / "start", kind, None)).train()
    rows = make_rows(name)
    batches = [
        {key: all_rows.split(ROWS)[i] for key, all_rows in rows.items()} for i in range(STEPS)
    ]
    job = Training(tmp_path, tmp_path / "model.pt2", batches, lr=2e-5, max_norm=1)
    words = [tmp_path / "start", "--auto", kind, "--data", job.data, "--output", job.model]
    run(sys.executable, export.__file__, *words)
    launch(2, "--use-fsdp", *job.command(2))

    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), job.lr))
    expected = []
    for batch in batches:
        loss = loss_of(model, batch)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), job.max_norm)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    print(f"Muster     {job.losses_of_muster()}\nAccelerate {expected}")
    assert job.losses_of_muster() == pytest.approx(expected, rel=1e-3)
