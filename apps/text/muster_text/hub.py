"""Downloads what a model needs, and none of its repository's code."""

from pathlib import Path

SMALL_FILES = [
    *["*config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json"],
    *["vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.model", "chat_template.*"],
    *["LICENSE*", "NOTICE*"],
]
#: The first kind that a repository has is taken.
WEIGHTS = (
    ["model.safetensors*", "model-*.safetensors", "adapter_model.safetensors"],
    ["pytorch_model.bin*", "pytorch_model-*.bin", "adapter_model.bin"],
)


def fetch(name: str, *, with_weights: bool) -> Path:
    """`name` may end in @revision. Without a network, the hub's cache serves."""
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")

    def download(patterns: list[str]) -> Path:
        try:
            return Path(
                snapshot_download(
                    repository,
                    revision=revision or None,
                    allow_patterns=patterns,
                    ignore_patterns=["*/*", "*.py"],
                )
            )
        except Exception as error:  # Its errors are those of several libraries.
            cause = " ".join(str(error).split())[:400]
            raise ValueError(
                f"it is no folder or file here, and the hub did not give it: {cause}"
            ) from error

    if not with_weights:
        return download(SMALL_FILES)
    for patterns in WEIGHTS:
        folder = download(SMALL_FILES + patterns)
        if any(any(folder.glob(pattern)) for pattern in patterns):
            return folder
    raise ValueError("on the hub it has no weights in safetensors or pytorch_model.bin")
