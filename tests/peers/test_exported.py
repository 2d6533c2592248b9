"""muster-train and muster-infer with files from torch.export and TorchScript."""

import copy
import re
import subprocess

import pytest
import torch
from export import export, without_python_state, without_weights
from exported import FileRun, without_dropout
from inference import Inference
from jobs import BIN, launch, load_strictly, loss_of, run, small_model
from safetensors.torch import load_file, save_file
from test_exported_families import LAYERS, T5, TEXT, make_model, text
from torch.nn.functional import cross_entropy, kl_div, one_hot


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    model = without_dropout(without_python_state(small_model()))
    return FileRun(tmp_path_factory.mktemp("gpt2"), model, [text() for _ in range(4)])


def refusal(*command):
    words = list(map(str, ["env", "MUSTER_CPU=true", *command]))
    job = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert job.returncode == 1, job.stderr
    return job.stderr


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, []),
        (2, ["--activation-checkpointing", "true"]),
        (3, ["--use-fsdp", "--fsdp-transformer-layer-cls-to-wrap", "GPT2Block"]),
        (4, ["--use-fsdp", "--tp-size", 2, "--activation-checkpointing", "true"]),
    ],
)
def test_trains_under_each_strategy(gpt2, ranks, flags):
    gpt2.expect_like_pytorch(ranks, *flags)
    gpt2.eager.config.save_pretrained(gpt2.output)
    assert load_strictly(gpt2.output).lm_head.weight.equal(
        load_file(gpt2.output / "model.safetensors")["lm_head.weight"]
    )


def test_follows_autocast_and_reports_the_held_out_loss(gpt2):
    flags = ["--use-fsdp", "--mixed-precision", "bf16"]
    launch(2, *flags, *gpt2.command(2))
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        expected = gpt2.train_in_pytorch(copy.deepcopy(gpt2.eager))
    assert gpt2.losses_of_muster() == pytest.approx(expected, rel=torch.finfo(torch.bfloat16).eps)

    # The last batches are short, and one rank has none.
    held_out = ["--batch-size", 7, "--lr", 0, "--eval-data", gpt2.data]
    printed = launch(3, "--use-fsdp", *gpt2.command(3), *held_out)
    loss = float(re.search(r"held-out loss (\S+)", printed)[1])
    assert loss == pytest.approx(loss_of(gpt2.eager, load_file(gpt2.data)).item(), abs=1e-5)


@pytest.mark.parametrize("class_name", ["GPT2LMHeadModel", "BertForMaskedLM"])
def test_a_mask_may_hide_nothing_or_only_what_comes_later(tmp_path, class_name):
    batches = [text() | {"attention_mask": torch.ones(6, 9, dtype=torch.long)} for _ in range(2)]
    job = FileRun(tmp_path, make_model(class_name, TEXT), batches)
    job.expect_like_pytorch(2, "--activation-checkpointing", "true")


def test_resumes_on_other_ranks(gpt2, tmp_path):
    saving = ["--checkpoint-dir", tmp_path, "--resume"]
    launch(2, "--use-fsdp", *gpt2.command(2), *saving, "--steps", 2)
    gpt2.expect_like_pytorch(3, also=saving)


def test_the_example_trains(gpt2, tmp_path):
    launch(3, "--use-fsdp", BIN / "muster-example-exported", gpt2.model, gpt2.data, tmp_path)
    model = copy.deepcopy(gpt2.eager)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in gpt2.batches:
        for first in (0, 2, 4):
            own = {name: rows[first : first + 2] for name, rows in batch.items()}
            (loss_of(model, own) / 3).backward()
        optimizer.step()
        optimizer.zero_grad()
    expected = dict(model.named_parameters())
    torch.testing.assert_close(
        load_file(tmp_path / "model.safetensors"), expected, atol=1e-5, rtol=0
    )


def fake(model, example, file):
    model = copy.deepcopy(model)
    without_weights(model)
    export(model, example, file)


def on_meta(model, example, file):
    with torch.device("meta"):
        model = type(model)(model.config)
    export(model, {name: rows.to("meta") for name, rows in example.items()}, file)


@pytest.mark.parametrize(
    ("class_name", "settings", "write"),
    [("GPT2LMHeadModel", LAYERS, on_meta), ("T5ForConditionalGeneration", T5, fake)],
)
def test_a_file_without_weights_takes_a_folder_of_them(tmp_path, class_name, settings, write):
    model = make_model(class_name, settings)
    model.save_pretrained(tmp_path / "weights")
    job = FileRun(tmp_path, model, [text() for _ in range(4)], write=write)
    assert "give --weights" in refusal(*job.command(1))
    job.expect_like_pytorch(2, "--use-fsdp", also=["--weights", tmp_path / "weights"])


def test_a_buffer_that_the_meta_device_has_lost_is_named(tmp_path):
    job = FileRun(tmp_path, make_model("LlamaForCausalLM", TEXT), [text()], write=on_meta)
    assert "inv_freq are not in state_dict()" in refusal(*job.command(1))


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = [torch.nn.Linear(4, 16, bias=False), torch.nn.BatchNorm1d(16), torch.nn.Tanh()]
        self.layers = torch.nn.Sequential(*layers, torch.nn.Linear(16, 3))

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.layers(x), labels)


def classifier_run(folder, write):
    torch.manual_seed(0)
    batches = [{"x": torch.randn(6, 4), "labels": torch.randint(3, (6,))} for _ in range(4)]
    return FileRun(folder, Classifier(), batches, write=write)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("traced", [False, True])
def test_trains_torchscript(tmp_path, traced):
    def write(model, example, file):
        model = copy.deepcopy(model)
        script = (
            torch.jit.trace(model, tuple(example.values())) if traced else torch.jit.script(model)
        )
        script.load_state_dict(job_start)
        script.save(file.with_suffix(".pt"))

    job_start = classifier_run(tmp_path, lambda *_: None).eager.state_dict()
    job = classifier_run(tmp_path, write)
    job.model = job.model.with_suffix(".pt")
    job.expect_like_pytorch(3, "--use-fsdp", "--fsdp-min-num-params", 10)


def test_what_cannot_train_is_refused_before_the_first_step(tmp_path):
    job = classifier_run(tmp_path, with_fixed_rows)
    job.expect_like_pytorch(3)
    assert "exported for batches of 2 rows" in refusal(*job.command(1))
    save_file({"x": torch.ones(5, 4), "labels": torch.ones(5).long()}, job.data)
    assert "would have one of 1" in refusal(*job.command(3))
    save_file({"x": torch.ones(4, 4)}, job.data)
    assert "it has no labels" in refusal(*job.command(3))
    export(torch.nn.Linear(4, 3), {"input": torch.ones(2, 4)}, job.model)
    save_file({"input": torch.ones(4, 4)}, job.data)
    assert "so it is no loss" in refusal(*job.command(3))


def test_a_model_that_was_saved_evaluating_trains_in_either_mode(tmp_path):
    def evaluating(model, example, file):
        torch.export.save(torch.export.export(copy.deepcopy(model).eval(), (), example), file)

    job = classifier_run(tmp_path, evaluating)
    job.expect_like_pytorch(3)
    job.eager.eval()
    job.expect_like_pytorch(3, also=["--keep-mode"])


class Noisy(Classifier):
    def forward(self, x, labels):
        return super().forward(x + torch.randn_like(x), labels)


def test_a_model_that_cannot_evaluate_is_refused_before_the_first_step(tmp_path):
    job = FileRun(tmp_path, Noisy(), classifier_run(tmp_path, export).batches)
    assert "randn_like" in refusal(*job.command(1), "--eval-data", job.data)
    assert not job.metrics.exists() or not job.losses_of_muster()
    job.eager.layers[1] = torch.nn.Identity()
    export(job.eager, job.batches[0], job.model)
    assert "--keep-noise" in refusal(*job.command(1), "--eval-data", job.data)
    assert "held-out" in launch(1, *job.command(1), "--eval-data", job.data, "--keep-noise")


def function_of(forward, backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return backward(*ctx.saved_tensors) * gradient

    return Function.apply


class Applying(Classifier):
    def __init__(self, function):
        super().__init__()
        self.first, self.function = torch.nn.Linear(4, 4, bias=False), function

    def forward(self, x, labels):
        x = self.function(self.first(x))
        return super().forward(x, labels)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("forward", [torch.round, torch.clone, lambda x: (x > 0).float()])
def test_a_backward_that_the_export_has_lost_is_refused(tmp_path, forward, strict):
    def plain(model, example, file):
        torch.export.save(torch.export.export(model, (), example, strict=strict), file)

    model = Applying(function_of(forward, lambda _: -1))
    batches = classifier_run(tmp_path, lambda *_: None).batches
    with pytest.raises(ValueError, match="loses FunctionBackward"):
        export(model, batches[0], tmp_path / "unused")
    job = FileRun(tmp_path, model, batches, write=plain)
    assert "lost the backward" in refusal(*job.command(3))


def test_a_function_with_the_true_derivative_trains(tmp_path):
    batches = classifier_run(tmp_path, lambda *_: None).batches
    FileRun(tmp_path, Applying(function_of(torch.sin, torch.cos)), batches).expect_like_pytorch(2)
    with pytest.raises(ValueError, match="not the derivative"):
        export(Applying(function_of(torch.sin, torch.sin)), batches[0], tmp_path / "unused")


class Warming(Classifier):
    def __init__(self):
        super().__init__()
        self.calls = torch.nn.Buffer(torch.zeros(2), persistent=False)

    def forward(self, x, labels):
        self.calls[1] += 1
        return super().forward(x, labels) * self.calls[1].clone()


def test_a_resume_has_the_buffers_that_are_not_saved_and_the_same_code(tmp_path):
    job = FileRun(tmp_path, Warming(), classifier_run(tmp_path, lambda *_: None).batches)
    saving = ["--checkpoint-dir", tmp_path / "saved", "--resume"]
    launch(2, *job.command(2), *saving, "--steps", 2)
    export(job.eager, {name: rows[:2].clone() for name, rows in job.batches[0].items()}, job.model)
    job.expect_like_pytorch(3, "--use-fsdp", also=saving)
    job.eager.layers[2] = torch.nn.ReLU()
    export(job.eager, job.batches[0], job.model)
    assert "the model's code" in refusal(*job.command(1), *saving)


class Reducing(Classifier):
    """`reduce` takes the model, the logits and the labels."""

    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def forward(self, x, labels):
        return self.reduce(self, self.layers[3](self.layers[0](x).tanh()), labels)


def summed(_, logits, labels):
    return cross_entropy(logits, labels, reduction="sum") + 0.1 * logits.square().sum()


def test_a_summed_loss_is_summed_over_ranks_and_windows(tmp_path):
    batches = classifier_run(tmp_path, lambda *_: None).batches
    batches[-1] = {name: rows[:1] for name, rows in batches[-1].items()}
    job = FileRun(tmp_path, Reducing(summed), batches)
    job.expect_like_pytorch(3)
    job.expect_like_pytorch(2, "--gradient-accumulation-steps", 3, also=["--batch-size", 1])


def with_fixed_rows(model, example, file):
    torch.export.save(torch.export.export(model, (), example), file)


@pytest.mark.parametrize("write", [export, with_fixed_rows])
@pytest.mark.parametrize(
    "reduce",
    [
        lambda _, x, y: cross_entropy(x, y, reduction="sum") / x.shape[0],
        lambda _, x, y: kl_div(x.log_softmax(1), one_hot(y, 3).float(), reduction="batchmean"),
        lambda _, x, y: (cross_entropy(x, y, reduction="none") / x.shape[0]).sum(),
        lambda _, x, y: (x.square().sum(1) * ((y >= 0) / (y >= 0).sum().clamp(min=1))).sum(),
        lambda model, x, _: x.square().sum(1).mean() + model.layers[0].weight.square().sum(),
        lambda _, x, y: 0.3 * x.square().mean(1).sum() - x.sum(0).mean(),
    ],
    ids=["divided", "batchmean", "shares", "masked", "penalised", "summed"],
)
def test_tells_a_mean_from_a_sum(tmp_path, reduce, write):
    batches = classifier_run(tmp_path, lambda *_: None).batches
    FileRun(tmp_path, Reducing(reduce), batches, write=write).expect_like_pytorch(3)


def test_a_loss_that_is_neither_needs_a_flag_once_a_step_has_parts(tmp_path):
    def penalised(model, logits, labels):
        return summed(model, logits, labels) + model.layers[0].weight.square().sum()

    job = FileRun(tmp_path, Reducing(penalised), classifier_run(tmp_path, lambda *_: None).batches)
    job.expect_like_pytorch(1)
    assert "--loss-reduction" in refusal("MUSTER_GRADIENT_ACCUMULATION_STEPS=2", *job.command(2))
    firsts = []
    for reduction in ("sum", "mean"):
        launch(2, *job.command(2), "--loss-reduction", reduction)
        firsts.append(job.losses_of_muster()[0])
    assert firsts[0] == pytest.approx(2 * firsts[1])


def test_a_frozen_backbone_keeps_its_dropout_off(tmp_path):
    model = Classifier()
    model.layers[1] = torch.nn.Dropout(0.5)
    job = FileRun(tmp_path, model, classifier_run(tmp_path, lambda *_: None).batches)
    model.layers[:2].eval().requires_grad_(False)
    export(model, job.batches[0], job.model)
    job.expect_like_pytorch(2)


class Averaging(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = torch.nn.Buffer(torch.zeros(4))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x - self.mean


def test_export_refuses_what_its_graph_would_lose(tmp_path):
    def reversing(x):
        if x.requires_grad:
            x.register_hook(torch.neg)
        return x

    batch = classifier_run(tmp_path, lambda *_: None).batches[0]
    with pytest.raises(ValueError, match="hook"):
        export(Applying(reversing), batch, tmp_path / "unused")
    with pytest.raises(ValueError, match=r"assignment to function\.mean"):
        export(Applying(Averaging()), batch, tmp_path / "unused")


def test_held_out_rows_leave_the_buffers_alone(tmp_path):
    job = FileRun(tmp_path, Warming(), classifier_run(tmp_path, lambda *_: None).batches)
    job.expect_like_pytorch(2, also=["--eval-data", job.data, "--eval-every", 1])


def test_a_resume_has_the_same_constants(tmp_path):
    def scaling_by(factor):
        factors = torch.full([4], factor)
        return Applying(lambda x: x * factors)

    job = FileRun(tmp_path, scaling_by(2.0), classifier_run(tmp_path, lambda *_: None).batches)
    saving = ["--checkpoint-dir", tmp_path / "saved", "--resume"]
    launch(1, *job.command(1), *saving, "--steps", 2)
    export(scaling_by(3.0), job.batches[0], job.model)
    assert "the model's code" in refusal(*job.command(1), *saving)


def test_a_frozen_batch_norm_stays_frozen(tmp_path):
    def frozen(model, example, file):
        model.layers[1].eval().requires_grad_(False)
        torch.export.save(torch.export.export(model, (), example), file)

    classifier_run(tmp_path, frozen).expect_like_pytorch(3)


def test_infers_with_decomposed_norms(tmp_path):
    model = torch.nn.Sequential(torch.nn.InstanceNorm1d(3), torch.nn.BatchNorm1d(3))
    x = torch.randn(4, 3, 5)
    program = torch.export.export(copy.deepcopy(model), (x,)).run_decompositions()
    torch.export.save(program, tmp_path / "model.pt2")
    job = Inference(tmp_path, tmp_path / "model.pt2", {"input": x})
    torch.testing.assert_close(job.result(), model.eval()(x))


def test_infers_in_evaluation_mode_wherever_the_weights_are(tmp_path):
    model, inputs = without_python_state(small_model()), {"input_ids": text()["input_ids"]}
    export(model, {"input_ids": inputs["input_ids"][:2, :5].clone()}, tmp_path / "model.pt2")
    expected = model.eval()(**inputs).logits
    job = Inference(tmp_path, tmp_path / "model.pt2", inputs)
    torch.testing.assert_close(job.result("--device-map", "disk", "--batch-size", 4), expected)
    torch.testing.assert_close(job.result(ranks=3, launcher=["--use-fsdp"]), expected)
    assert "transformer.h" in run(
        "env", "MUSTER_CPU=true", *job.command("--print-plan", "--max-memory", "cpu=400kB")
    )
