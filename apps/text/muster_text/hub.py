"""Downloads what a model needs, and none of its repository's code."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SMALL_FILES = [
    *["config.json", "generation_config.json", "adapter_config.json", "preprocessor_config.json"],
    *["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"],
    *["vocab.json", "vocab.txt", "merges.txt", "tekken.json", "chat_template.jinja"],
    *["tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model"],
    *["chat_template.json", "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt"],
]
#: The first that a repository has is taken.
WEIGHTS = [
    *["model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"],
    *["pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin"],
]


def shards_in(index: Path) -> list[str]:
    names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    for name in names:
        if Path(name).name != name or not name.endswith((".safetensors", ".bin")):
            raise ValueError(f"its {index.name} names {name!r:.100}, which is no file of weights")
    return names


def fetch(name: str, *, with_weights: bool) -> Path:
    """`name` may end in @revision. Without a network, the hub's cache serves.

    Files are asked for by name, as Transformers does, since not every mirror lists them.
    """
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import (
        HfHubHTTPError,
        LocalEntryNotFoundError,
        RemoteEntryNotFoundError,
    )

    repository, _, wanted = name.partition("@")
    revision = wanted or None

    def download(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(repository, file, revision=revision))
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:  # Its errors are those of several libraries.
            remedy = ""
            if isinstance(error, LocalEntryNotFoundError):
                # A mirror's 404 does not say what is missing, and so arrives as a failed request.
                answer = error.__cause__
                if isinstance(answer, HfHubHTTPError) and answer.response.status_code == 404:
                    return None
                # A file that could not be asked for must not pass for one that does not exist.
                is_known = try_to_load_from_cache(repository, file, revision=revision) is not None
                if is_known or constants.HF_HUB_OFFLINE:
                    return None
                remedy = " To use only what is downloaded, set HF_HUB_OFFLINE=1."
            cause = " ".join(str(error).split())[:400]
            raise ValueError(
                f"it is no folder or file here, and the hub did not give {file}: {cause}{remedy}"
            ) from error

    where = "in the hub's cache" if constants.HF_HUB_OFFLINE else "on the hub"
    if not (first := download("config.json") or download("adapter_config.json")):
        raise ValueError(f"it is no folder or file here, and {where} it has no config.json")
    # All other files are of the same commit.
    folder, revision = first.parent, first.parent.name
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(download, SMALL_FILES))
        if not with_weights:
            return folder
        if not (weights := next(filter(None, map(download, WEIGHTS)), None)):
            raise ValueError(f"{where} it has no weights in safetensors or pytorch_model.bin")
        if weights.suffix == ".json" and not all(threads.map(download, shards_in(weights))):
            raise ValueError(f"{where} it lacks a file that its {weights.name} names")
    return folder
