"""`serve` is for the programs, and `tokenize MODEL [--decode]` is `muster tokenize`."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

from muster_text import hub
from muster_text.examples import text_or_chat
from muster_text.server import message_of, serve
from muster_text.tokenizer import Tokenizer


def convert(tokenizer: Tokenizer, value: Any, *, decodes: bool) -> Any:
    if decodes:
        size = len(tokenizer.inner)
        if not isinstance(value, list) or not all(type(x) is int and 0 <= x < size for x in value):
            raise ValueError(f"--decode takes a list of ids from 0 to {size - 1}")
        return tokenizer.decode(value, skip_special_tokens=False)
    text = text_or_chat("it", value)
    if isinstance(text, str):
        return tokenizer.encode(text)
    return tokenizer.encode(tokenizer.render(text, is_prompt=False), add_special_tokens=False)


def tokenize(model: str, *, decodes: bool) -> None:
    is_here = Path(model).exists() or model.startswith((".", "/"))
    tokenizer = Tokenizer(Path(model) if is_here else hub.fetch(model, with_weights=False))
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                print(json.dumps(convert(tokenizer, json.loads(text), decodes=decodes)), flush=True)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {number} is not JSON: {error.msg}; put a text in quotes"
            ) from error
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from error


def main(words: list[str]) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):
        # So that unfinished files are removed.
        signal.signal(number, lambda got, _: sys.exit(128 + got))
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if "--with-torch" not in words:
        # Transformers would take seconds more, and three times the memory.
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        tokenize(words[1], decodes="--decode" in words) if words[0] == "tokenize" else serve()
    except Exception as error:  # As in `serve`.
        print(f"muster: {message_of(error)}", file=sys.stderr)
        return 2
    return 0


sys.exit(main(sys.argv[1:]))
