"""Exports a Transformers or timm model with its loss, for muster-train or muster::load_exported.

python export.py google-bert/bert-base-uncased --auto SequenceClassification --data data.safetensors
python export.py timm/resnet18.a1_in1k --timm --data data.safetensors

The data has the arguments of the model's forward, labels among them. Those of a timm model are
pixel_values and labels.
"""

import argparse
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors import safe_open
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.autograd.function import BackwardCFunction
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import tree_leaves


def call(model: torch.nn.Module, example: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and what would become of the buffers. Each call draws the same numbers."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with torch.random.fork_rng():
        first: Tensor = tree_leaves(torch.func.functional_call(model, buffers, (), example))[0]
    return first.sum(), buffers


def functions_behind(loss: Tensor) -> set[str]:
    """The backward passes that are written in Python."""
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return {type(node).__name__ for node in seen if isinstance(node, BackwardCFunction)}


def require_same_training(
    model: torch.nn.Module, program: ExportedProgram, example: dict[str, Tensor]
) -> None:
    """An export has no backward of an autograd.Function, no hook, and no new buffer."""
    spy = mock.patch.object(
        Tensor, "register_hook", autospec=True, side_effect=Tensor.register_hook
    )
    with spy as register_hook:
        loss, buffers = call(model, example)
    lost = functions_behind(loss) | ({"a gradient's hook"} if register_hook.called else set())
    before = dict(model.named_buffers())
    changed = [name for name, buffer in buffers.items() if not buffer.equal(before[name])]
    if not lost and not changed:
        return
    exported_loss, exported_buffers = call(program.module(), example)
    for name in changed:
        if exported_buffers.get(name, before[name]).equal(before[name]):
            raise ValueError(f"an export loses the assignment to {name}; use copy_ instead")
    if not lost:
        return
    parameters = [x for x in model.parameters() if x.requires_grad]
    meant, found = (
        torch.autograd.grad(x + 0 * parameters[0].sum(), parameters, materialize_grads=True)
        for x in (loss, exported_loss)
    )
    noise = 1e-6 * max(gradient.norm() for gradient in meant)
    if any((a - b).norm() > 1e-3 * a.norm() + noise for a, b in zip(meant, found, strict=True)):
        raise ValueError(
            f"an export loses {' and '.join(sorted(lost))}, which is not the derivative of "
            "its forward; write it with detach instead"
        )


def export(model: torch.nn.Module, example: dict[str, Tensor], file: Path) -> None:
    """The rows of a batch stay dynamic, and so does the length of a sequence."""
    shapes = {
        name: [Dim.AUTO] * 2 if x.dim() == 2 else {0: Dim.AUTO} for name, x in example.items()
    }
    # In a model that trains already, a frozen part keeps its mode.
    if not model.training:
        model.train()
    rand = torch.rand

    def without_layerdrop(*size: Any, **rest: Any) -> Any:
        """Transformers asks `torch.rand([]) < layerdrop` before each layer, even if that is 0."""
        is_theirs = sys._getframe(1).f_globals["__name__"].startswith("transformers.")
        return 1.0 if is_theirs and size == ([],) else rand(*size, **rest)

    with mock.patch("torch.rand", without_layerdrop):
        program = torch.export.export(model, (), example, dynamic_shapes=shapes)
        if not any(is_fake(x) or x.is_meta for x in model.parameters()):
            require_same_training(model, program, example)
    torch.export.save(program, file)


def without_python_state(model: Any) -> Any:
    """Turns off what a graph cannot hold: a cache object, and what Python or NumPy draws."""
    for module in model.modules():
        for name in ("use_cache", "apply_spec_augment", "layerdrop"):
            for holder in (module, getattr(module, "config", None)):
                if hasattr(holder, name):
                    setattr(holder, name, type(getattr(holder, name))())
    return model


def without_weights(model: torch.nn.Module) -> None:
    """Fake parameters take no room in the file. Unlike `meta`, they leave the constants real."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, mode.from_tensor(parameter, static_shapes=True))


def from_transformers(name: str, auto_class: str, labels: int | None) -> Any:
    import transformers

    settings = {"num_labels": labels, "ignore_mismatched_sizes": True} if labels else {}
    kind = getattr(transformers, f"AutoModelFor{auto_class}")
    return without_python_state(kind.from_pretrained(name, dtype=torch.float32, **settings))


def from_timm(name: str, labels: int | None) -> Any:
    import timm

    model = timm.create_model(name, pretrained=True, num_classes=labels)
    logits = model.forward

    def loss(pixel_values: Tensor, labels: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(logits(pixel_values), labels)

    # A wrapper would put its own name before those of the weights.
    model.forward = loss
    return model


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a name on the hub, or a folder")
    parser.add_argument("--data", required=True, help="safetensors; two rows are the example")
    parser.add_argument("--output", type=Path, default="model.pt2")
    parser.add_argument("--auto", default="CausalLM", help="the X of Transformers' AutoModelForX")
    parser.add_argument("--timm", action="store_true")
    parser.add_argument("--labels", type=int, help="the number of classes, for a new head")
    parser.add_argument("--no-weights", action="store_true", help="to be given with --weights")
    given = parser.parse_args()
    with safe_open(given.data, "pt") as data:
        example = {name: data.get_slice(name)[:2].clone() for name in data.keys()}  # noqa: SIM118
    if given.timm:
        model = from_timm(given.model.removeprefix("timm/"), given.labels)
    else:
        model = from_transformers(given.model, given.auto, given.labels)
    if given.no_weights:
        without_weights(model)
    export(model, example, given.output)


if __name__ == "__main__":
    main()
