"""The C interface from ctypes: two ranks, with no launcher, train a file as PyTorch does."""

import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import BIN
from safetensors.torch import load_file

EXAMPLE = Path(__file__).parents[2] / "apps/examples/train_file.py"


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        blocks = [torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8)]
        self.layers = torch.nn.Sequential(*blocks)

    @torch.jit.export
    def predict(self, x):
        return self.layers(x)

    def forward(self, x, y):
        return (self.predict(x) - y).square().mean(), x


def run_ranks(folder, ranks, settings, model="model.pt"):
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        library = BIN.parent / "lib/libmuster.so"
        jobs = [
            subprocess.Popen(
                map(str, [sys.executable, EXAMPLE, library, model, rank, ranks, port, settings]),
                cwd=folder,
                env={"XDG_CONFIG_HOME": str(folder), "OMP_NUM_THREADS": "1"},
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in range(ranks)
        ]
        try:
            return [job.communicate(timeout=120)[1] for job in jobs], [j.returncode for j in jobs]
        finally:
            for job in jobs:
                job.kill()


def expect_trained(folder, model, x, y):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    for batch in zip(x, y, strict=True):
        model(*batch)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    trained = load_file(folder / "trained/model.safetensors")
    torch.testing.assert_close(trained, dict(model.state_dict()), atol=1e-5, rtol=0)


@pytest.mark.parametrize("settings", ["", "use_fsdp = true\nfsdp_min_num_params = 10", "tp_size=2"])
def test_two_ranks_train_a_torchscript_file(tmp_path, settings):
    torch.manual_seed(0)
    model, x, y = Regression(), torch.randn(5, 6, 8), torch.randn(5, 6, 8)
    torch.jit.script(model).save(tmp_path / "model.pt")
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
    errors, statuses = run_ranks(tmp_path, 2, "cpu = true\n" + settings)
    assert statuses == [0, 0], errors

    expect_trained(tmp_path, model, x, y)
    predicted = torch.from_numpy(np.load(tmp_path / "predicted.npy"))
    torch.testing.assert_close(predicted, model.predict(x[0]), atol=1e-5, rtol=0)


def test_two_ranks_train_an_exported_file(tmp_path):
    torch.manual_seed(0)
    model, x, y = Regression(), torch.randn(5, 6, 8), torch.randn(5, 6, 8)
    torch.export.save(torch.export.export(model, (x[0, :3], y[0, :3])), tmp_path / "model.pt2")
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
    errors, _ = run_ranks(tmp_path, 2, "cpu = true\nuse_fsdp = true", model="model.pt2")
    assert "only 'forward', and no 'predict'" in errors[0]
    expect_trained(tmp_path, model, x, y)


def test_errors_come_as_a_status_and_a_message(tmp_path):
    errors, _ = run_ranks(tmp_path, 1, "use_fspd = true")
    assert "muster_create_at: there is no setting 'use_fspd'" in errors[0]
    errors, _ = run_ranks(tmp_path, 1, "cpu = true", model="absent.pt")
    assert "muster_prepare_file: cannot open absent.pt" in errors[0]
