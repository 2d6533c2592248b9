import os
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HOME


@pytest.fixture(autouse=True)
def own_token_cache(tmp_path_factory, monkeypatch):
    """The helper keeps its Python, and gets a cache of its own."""
    home = tmp_path_factory.getbasetemp() / "cache"
    if not (home / "muster").exists():
        (home / "muster").mkdir(parents=True)
        real = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        (home / "muster/envs").symlink_to(real / "muster/envs")
    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))


@pytest.fixture
def figure(record_property):
    """Puts a line into the report of scripts/gpu-check, and into the output."""

    def note(text):
        print(text)
        record_property("figure", text)

    return note
