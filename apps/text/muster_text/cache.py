"""Folders of results, each under a checksum of all that it was made from."""

import hashlib
import importlib.metadata
import json
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Summary = dict[str, Any]


def checksum_of(files: Iterable[Path]) -> str:
    checksum = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            checksum.update(hashlib.file_digest(stream, "sha256").digest())
    return checksum.hexdigest()[:32]


def cached(kind: str, sources: Any, make: Callable[[Path], Summary]) -> Summary:
    """What `make` says of the folder that it has filled, with the `path` of that."""
    code = checksum_of(sorted(Path(__file__).parent.glob("*.py")))
    versions = [importlib.metadata.version(name) for name in ("transformers", "tokenizers")]
    key = hashlib.sha256(json.dumps([sources, code, versions]).encode()).hexdigest()[:32]
    home = (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
        / "muster"
        / kind
    )
    folder = home / key
    if not is_whole(folder):
        home.mkdir(parents=True, exist_ok=True)
        # Only its owner can read that, and jobs that start together do not see each other's.
        with tempfile.TemporaryDirectory(dir=home, prefix=".unfinished-") as name:
            new = Path(name) / "new"
            new.mkdir(mode=0o700)
            summary = make(new)
            summary["bytes"] = {file.name: file.stat().st_size for file in new.iterdir()}
            (new / "summary.json").write_text(json.dumps(summary))
            for file in new.iterdir():
                with file.open("rb") as stream:
                    os.fsync(stream.fileno())
            if folder.exists() and not is_whole(folder):
                folder.rename(Path(name) / "damaged")
            try:
                new.rename(folder)
            except OSError:
                if not is_whole(folder):
                    raise
    return dict(json.loads((folder / "summary.json").read_text()), path=str(folder))


def is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "summary.json").read_text())["bytes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False
