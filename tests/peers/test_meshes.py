"""Pipelines and context parallelism with the other axes, against Transformers in one process."""

import copy
import itertools
import re

import pytest
import torch
from export import without_python_state
from exported import FileRun, without_dropout
from inference import FLAN, Inference, expect_logits, prompts, random_model
from jobs import Training, launch, load_strictly, loss_of
from safetensors.torch import load_file
from test_tuning import Tuning, expect_same_weights, with_adapter

AXES = {
    "pp": ["--pp-size", 2],
    "cp": ["--cp-size", 2],
    "tp": ["--tp-size", 2],
    "ddp": [],
    "fsdp": ["--use-fsdp"],
}
PAIRS = [f"{a} {b}" for a, b in itertools.combinations(AXES, 2) if a in ("pp", "cp")]
MESHES = ["pp", "cp", *PAIRS, "pp tp fsdp"]
LAYERS = {"llama": {"num_hidden_layers": 4}, "gpt2": {"n_layer": 4}}


def launch_on(mesh, job, *launcher, also=()):
    """`mesh` names axes of two ranks each."""
    axes = mesh.split()
    flags = [flag for axis in axes for flag in AXES[axis]]
    readers = 2 if "dp" in mesh else 1
    return launch(2 ** len(axes), *flags, *launcher, *job.command(readers), *also)


class MeshRun:
    """Three steps on padded rows, in C++ or exported."""

    def __init__(self, folder, kind, form):
        self.eager = without_dropout(without_python_state(random_model(kind, **LAYERS[kind])))
        batches = []
        for _ in range(3):
            ids, mask = (
                torch.randint(101, (10, 19)),
                torch.arange(19) < torch.randint(2, 20, (10, 1)),
            )
            labels = ids.masked_fill(~mask, -100)
            batches.append({"input_ids": ids, "attention_mask": mask.long(), "labels": labels})
        if form == "exported":
            self.job = FileRun(folder, self.eager, batches)
        else:
            self.eager.save_pretrained(folder / "model")
            self.job = Training(folder, folder / "model", batches, lr=0.01)
        self.job.optimizer, self.job.max_norm = "sgd", 1
        self.trained = copy.deepcopy(self.eager)
        self.losses = self.job.train_in_pytorch(self.trained)

    def expect_like_pytorch(self):
        assert self.job.losses_of_muster() == pytest.approx(self.losses, abs=1e-4)
        found = load_file(self.job.output / "model.safetensors")
        expected, start = dict(self.trained.named_parameters()), self.eager.state_dict()
        torch.testing.assert_close(
            {name: found[name] for name in expected}, expected, atol=1e-5, rtol=0
        )
        assert max((found[name] - start[name]).abs().max() for name in expected) > 1e-4


@pytest.fixture(scope="module", params=itertools.product(LAYERS, ["c++", "exported"]), ids="-".join)
def model(request, tmp_path_factory):
    return MeshRun(tmp_path_factory.mktemp("mesh"), *request.param)


@pytest.mark.parametrize("mesh", MESHES)
def test_trains_as_one_process_does(model, mesh):
    launch_on(mesh, model.job, *(["--pp-microbatches", 3] if "pp" in mesh else []))
    model.expect_like_pytorch()


class OwnLoss(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.words = kind, torch.nn.Embedding(20, 8)
        self.body, self.head = torch.nn.Linear(8, 8), torch.nn.Linear(8, 20)

    def forward(self, ids, labels):
        x = self.body(self.words(ids)).tanh()
        logits, cross_entropy = self.head(x).flatten(0, 1), torch.nn.functional.cross_entropy
        if self.kind == "masked":
            return cross_entropy(logits, labels.flatten(), reduction="sum") / labels.ge(0).sum()
        if self.kind == "two terms":
            return cross_entropy(logits, labels.flatten()) + x.square().mean()
        if self.kind == "contrastive":
            return cross_entropy(
                self.head(x[:, 0]) @ self.head(x[:, 1]).T, torch.arange(ids.shape[0])
            )
        return logits.square().mean() + 2 * torch.nn.functional.l1_loss(x, x.cos())


@pytest.mark.parametrize("kind", ["masked", "two terms", "contrastive", "means"])
def test_a_batch_is_cut_only_if_its_loss_allows(tmp_path, kind):
    ids = torch.randint(20, (10, 9))
    labels = ids.masked_fill(torch.arange(9) >= torch.arange(10)[:, None], -100)
    eager = OwnLoss(kind)
    job = FileRun(tmp_path, eager, [{"ids": ids, "labels": labels}] * 2)
    job.optimizer, job.lr = "sgd", 0.1
    printed = launch(2, "--pp-size", 2, "sh", "-c", '"$@" 2>&1', "-", *job.command(1))
    assert job.losses_of_muster() == pytest.approx(job.train_in_pytorch(eager), abs=1e-5)
    assert ("one stage works at a time" in printed) == (kind != "means")


def test_resumes_on_other_meshes_with_accumulation_and_recomputation(model, tmp_path):
    saving = ["--checkpoint-dir", tmp_path, "--resume"]
    again = ["--activation-checkpointing", "true"]
    launch_on(
        "pp fsdp", model.job, *again, "--pp-schedule=zero-bubble", also=[*saving, "--steps", 1]
    )
    launch_on("cp tp", model.job, *again, also=[*saving, "--steps", 2])
    halves = ["--gradient-accumulation-steps", 2, "--pp-schedule=interleaved"]
    launch_on("pp cp", model.job, *halves, also=[*saving, "--batch-size", 5])
    model.expect_like_pytorch()


def test_follows_autocast_and_reports_the_held_out_loss(model):
    launch_on("pp cp fsdp", model.job, "--mixed-precision=bf16")
    losses = model.job.losses_of_muster()
    assert losses == pytest.approx(model.losses, rel=torch.finfo(torch.bfloat16).eps)
    assert losses != pytest.approx(model.losses, abs=1e-5)
    # The last batches are short, and one replica has none.
    held_out = ["--batch-size", 7, "--lr", 0, "--eval-data", model.job.data]
    printed = launch_on("pp fsdp", model.job, also=held_out)
    expected = loss_of(model.eager, load_file(model.job.data)).item()
    assert float(re.search(r"held-out loss (\S+)", printed)[1]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings", "mesh"),
    [("llama", {}, "pp cp"), ("mistral", {"sliding_window": 7}, "cp fsdp"), ("t5", FLAN, "pp cp")],
)
def test_tunes_on_packed_chats_in_full_and_with_lora(tmp_path, kind, settings, mesh):
    job = Tuning(tmp_path, kind, **settings)
    launch_on(mesh, job)
    expect_same_weights(load_strictly(job.output), job.expect_losses_of(load_strictly(job.model)))
    launch(1, *job.command(1, "--lora-rank", 4, "--steps", 0, "--output", tmp_path / "start"))
    launch_on(mesh, job, also=["--lora-rank", 4, "--output", tmp_path / "adapter"])
    expected = job.expect_losses_of(with_adapter(tmp_path / "start", job.model))
    expect_same_weights(with_adapter(tmp_path / "adapter", job.model), expected)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize(
    "launcher", [["--pp-size=2", "--use-fsdp"], ["--pp-size=2", "--cp-size=2"]]
)
def test_generates_as_transformers_does(tmp_path, kind, launcher):
    model, inputs = random_model(kind), prompts(side="right" if kind == "t5" else "left")
    job = Inference(tmp_path, model, inputs)
    expected = model.generate(**inputs, max_new_tokens=9, num_beams=2)
    found = job.result("--max-new-tokens", 9, "--num-beams", 2, ranks=4, launcher=launcher)
    assert found.equal(expected)


def test_gives_the_logits_of_one_process(tmp_path):
    model, inputs = random_model("llama"), prompts(side="right")
    job = Inference(tmp_path, model, inputs)
    expect_logits(job, model, inputs, ranks=4, launcher=["--pp-size=2", "--cp-size=2"])


def test_a_mesh_that_does_not_fit_is_refused_before_any_weight_is_read(tmp_path):
    job = Tuning(tmp_path)

    def refusal(ranks, *flags):
        with pytest.raises(AssertionError) as error:
            launch(ranks, *flags, *job.command(1))
        return str(error.value)

    assert "these fit: --pp-size 2 --cp-size 3;" in refusal(6, "--pp-size=2", "--cp-size=4")
    assert "these fit: --pp-size 2" in refusal(4, "--pp-size=4")
    assert "model.layers.1" in refusal(2, "--pp-size=2", "--pp-cuts=layers.9")
