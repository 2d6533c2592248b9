"""Answers the programs: a line of JSON for each request, with its `answer` or an `error`."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

from muster_text import hub
from muster_text.examples import TO_CONTINUE, DataFile, Example
from muster_text.exporting import exported
from muster_text.token_files import RowSettings, token_files
from muster_text.tokenizer import tokenizer_of


def fetch(name: str, with_weights: bool) -> dict[str, str]:
    folder = hub.fetch(name, with_weights=with_weights)
    return {"path": str(folder), "checksum": folder.name}


def prompts(model: str, texts: list[str], file: dict[str, Any] | None, as_chat: bool) -> list[Any]:
    tokenizer = tokenizer_of(model)
    examples = [Example(f"--prompt {number}", text) for number, text in enumerate(texts, 1)]
    blank: list[Example] = []
    for example in DataFile(**file).examples(TO_CONTINUE) if file else []:
        (blank if example.is_blank() else examples).append(example)
    if blank:
        note = f"blank prompts are left out: {len(blank):,} (the first: {blank[0].place})"
        print(f"muster-infer: {note}", file=sys.stderr)
    rows = []
    for example in examples:
        try:
            if not (ids := tokenizer.prompt_ids(example, as_chat=as_chat)):
                raise ValueError("it has no token to go on from")
        except ValueError as error:
            raise ValueError(f"{example.place}: {error}") from error
        rows.append({"prompt": example.text, "ids": ids})
    if not rows:
        raise ValueError("there are none")
    return rows


REQUESTS: dict[str, Callable[..., Any]] = {
    "fetch": fetch,
    "export": exported,
    "rows": lambda data, settings: token_files(DataFile(**data), RowSettings(**settings)),
    "prompts": prompts,
    "decode": lambda model, ids: tokenizer_of(model).decode(ids),
    "settled_text": lambda model, ids: tokenizer_of(model).settled_text(ids),
    "token_texts": lambda model: tokenizer_of(model).token_texts(),
}


def message_of(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{sys.executable} has no {error.name}; install it, or name another in MUSTER_PYTHON"
    is_plain = isinstance(error, ValueError | OSError)
    return str(error) if is_plain else f"{type(error).__name__}: {error}"


def serve() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", errors="replace", encoding="utf-8")
    # What a library prints is no answer.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for line in sys.stdin.buffer:
        request = json.loads(line)
        try:
            reply = {"answer": REQUESTS[request.pop("do")](**request)}
        except Exception as error:  # The tokenizers raise that very class.
            reply = {"error": message_of(error)}
        print(json.dumps(reply, ensure_ascii=False), file=answers, flush=True)
