"""muster-infer with device maps, and with TorchScript files."""

import json

import pytest
import torch
from inference import FLAN, Inference, expect_logits, prompts, random_model
from jobs import load_strictly


def expect_the_resident_result(job, *flags):
    resident = job.result(*flags)
    size = (job.model / "model.safetensors").stat().st_size
    budget = ["--max-memory", f"cpu={size * 4 // 5}"]
    assert 0.2 < job.share_on_disk(*budget) < 0.95
    assert job.result(*flags, *budget).equal(resident)
    assert job.result(*flags, "--device-map", "disk", "--offload-buffers").equal(resident)


@pytest.mark.parametrize(("kind", "settings"), [("gpt2", {}), ("llama", {}), ("t5", FLAN)])
def test_offloading_changes_no_token(tmp_path, kind, settings):
    job = Inference(tmp_path, random_model(kind, **settings), prompts())
    expect_the_resident_result(job, "--max-new-tokens", 8)


def test_follows_a_map_that_splits_a_block(tmp_path):
    model, inputs = random_model("resnet"), {"pixel_values": torch.randn(2, 3, 32, 32)}
    job, file = Inference(tmp_path, model, inputs), tmp_path / "map.json"
    layer = "resnet.encoder.stages.1.layers.0"
    file.write_text(json.dumps({"": "cpu", f"{layer}.layer.1": "disk", "classifier": "disk"}))
    assert 0 < job.share_on_disk("--device-map", file) < 1
    expect_logits(job, model, inputs, "--device-map", file)


@pytest.mark.parametrize("flags", [[], ["--device-map", "disk"]])
def test_computes_in_bfloat16(tmp_path, flags):
    inputs = prompts(side="right")
    job = Inference(tmp_path, random_model("llama"), inputs)
    with torch.no_grad():
        exact = load_strictly(job.model)(**inputs).logits
        theirs = type(random_model("llama")).from_pretrained(job.model, dtype=torch.bfloat16)
        their_error = (theirs(**inputs).logits - exact).abs().mean()
    ours = job.result("--dtype", "bfloat16", *flags)
    assert ours.dtype == torch.bfloat16
    assert (ours - exact).abs().mean() < 1.5 * their_error


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Dropout(0.5))

    def forward(self, x: torch.Tensor, shift: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"scores": self.layers(x) + shift, "input": x}


def test_runs_torchscript_in_evaluation_mode_with_inputs_by_name(tmp_path):
    model, x, shift = Scorer(), torch.randn(5, 4), torch.randn(5, 1)
    torch.jit.script(model).save(tmp_path / "scorer.pt")
    job = Inference(tmp_path, tmp_path / "scorer.pt", {"input": x, "shift": shift})
    expected = model.eval()(x, shift)["scores"]
    torch.testing.assert_close(job.result("--device-map", "disk", "--batch-size", 2), expected)
    torch.testing.assert_close(job.result(ranks=3), expected)

    job = Inference(tmp_path, job.model, {"input": x})
    assert "it has no shift" in job.refusal()
    torch.save(model.state_dict(), job.model)
    assert "not a TorchScript file" in job.refusal()
