"""The export to TorchScript that docs/big-models.md shows."""

import re
from pathlib import Path

import torch
from inference import Inference
from transformers import ViTConfig, ViTForImageClassification

MANUAL = Path(__file__).parents[2] / "docs/big-models.md"


def private_bytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def test_the_manuals_export_holds_no_weights_and_runs_from_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    # It stays alive, so that the export cannot reuse its memory.
    model = ViTForImageClassification(ViTConfig(num_hidden_layers=6, image_size=32)).eval()
    model.save_pretrained("pretrained")

    before, kept = private_bytes(), {}
    exec(re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1], kept)
    assert private_bytes() - before < Path("model.pt").stat().st_size / 4

    pixels = torch.randn(1, 3, 32, 32)
    result = Inference(tmp_path, tmp_path / "model.pt", {"input": pixels}).result(
        "--device-map", "disk"
    )
    with torch.no_grad():
        torch.testing.assert_close(result, model(pixels).logits, atol=1e-5, rtol=0)
