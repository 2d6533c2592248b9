"""Trains an exported model with muster-train, and the model itself in eager PyTorch."""

import copy

import pytest
import torch
from export import export
from jobs import Training, launch
from safetensors.torch import load_file


def without_dropout(model):
    """Ranks draw other numbers than one process does."""
    for module in model.modules():
        for holder in (module, getattr(module, "config", module)):
            for name, value in vars(holder).items():
                is_rate = "drop" in name or (name == "p" and isinstance(module, torch.nn.Dropout))
                if is_rate and isinstance(value, float):
                    setattr(holder, name, 0.0)
    return model


class FileRun(Training):
    def __init__(self, folder, model, batches, *, lr=0.01, write=export):
        super().__init__(folder, folder / "model.pt2", batches, lr=lr)
        self.eager, self.optimizer = model.train(), "sgd"
        write(model, {name: rows[:2].clone() for name, rows in batches[0].items()}, self.model)

    def command(self, ranks):
        command = super().command(ranks)
        del command[command.index("--dropout") : command.index("--dropout") + 2]
        return command

    def expect_like_pytorch(self, ranks, *flags, also=()):
        launch(ranks, *flags, *self.command(ranks // (2 if "--tp-size" in flags else 1)), *also)
        model = copy.deepcopy(self.eager)
        assert self.losses_of_muster() == pytest.approx(self.train_in_pytorch(model), abs=1e-4)
        expected, start = model.state_dict(), self.eager.state_dict()
        trained = load_file(self.output / "model.safetensors")
        torch.testing.assert_close(trained, dict(expected), atol=1e-5, rtol=0)
        moved = max(
            (expected[name] - start[name]).abs().max() for name, _ in model.named_parameters()
        )
        assert moved > 1e-4, "training hardly changes the weights"
