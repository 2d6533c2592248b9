"""A model's tokenizer and chat template, and which of an example's tokens count in the loss."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from muster_text.examples import Chat, Example, is_answer

BYTE_VALUES = 256
TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "*.model")


@dataclass
class Row:
    ids: list[int]
    #: For each, whether the model is to learn it. An encoder reads those that it is not.
    counts: list[bool]


class ByteTokenizer:
    """For a byte-level model, with what is used here of a tokenizer of Transformers."""

    chat_template = None

    def __init__(self, config: dict[str, Any]) -> None:
        end = config.get("eos_token_id")
        is_token = isinstance(end, int) and 0 <= end < config.get("vocab_size", BYTE_VALUES)
        self.eos_token_id = end if is_token else ord("\n")

    def __len__(self) -> int:
        return BYTE_VALUES

    def encode(self, text: str, **_: Any) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int], **_: Any) -> str:
        return bytes(value for value in ids if 0 < value < BYTE_VALUES).decode(errors="replace")


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (one, other) in pairs if one != other), min(len(first), len(second)))


class Tokenizer:
    def __init__(self, folder: Path, *, is_byte_level: bool = False) -> None:
        file = folder / "config.json"
        config = json.loads(file.read_bytes()) if file.exists() else {}
        self.folder = folder
        self.inner: Any = ByteTokenizer(config)
        # Transformers would make up an empty vocabulary.
        if any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES):
            from transformers import AutoTokenizer  # It takes seconds.

            self.inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        elif not (
            is_byte_level or config.get("byte_level") or config.get("vocab_size") == BYTE_VALUES
        ):
            raise ValueError(
                f"{folder} has no tokenizer: none of {', '.join(TOKENIZER_FILES)}. If its tokens "
                'are bytes, add "byte_level": true to its config.json'
            )
        self.end: int | None = self.inner.eos_token_id
        if self.end is None and isinstance(config.get("eos_token_id"), int):
            self.end = config["eos_token_id"]

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return list(self.inner.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return str(self.inner.decode(ids, skip_special_tokens=skip_special_tokens))

    def settled_text(self, ids: Sequence[int]) -> str:
        """As much as later tokens cannot change: by ending a character, or by tidying a space."""
        text = self.decode(ids).rstrip("\ufffd")
        return re.sub(r" +(n|n'|'\w?)? ?\Z", "", text)

    def token_texts(self) -> list[str]:
        """What each token adds to a text. At the start, some would lose their space."""
        before = self.encode("a", add_special_tokens=False)
        start = len(self.decode(before))
        plain = {"skip_special_tokens": False, "clean_up_tokenization_spaces": False}
        return [self.inner.decode([*before, i], **plain)[start:] for i in range(len(self.inner))]

    def render(self, chat: Chat, tools: list[Any] | None = None, *, is_prompt: bool) -> str:
        if self.inner.chat_template is None:
            raise ValueError(
                f"{self.folder} has no chat template; use an instruction-tuned model, put a "
                "chat_template.jinja in its folder, or give plain texts"
            )
        from jinja2 import TemplateError

        try:
            return str(
                self.inner.apply_chat_template(
                    chat, tools=tools, add_generation_prompt=is_prompt, tokenize=False
                )
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"it does not fit the chat template: {error}") from error

    def prompt_ids(self, example: Example, *, as_chat: bool) -> list[int]:
        if isinstance(example.text, str) and not as_chat:
            return self.encode(example.text)
        text = self.render(turns_of(example.text, "user"), example.tools, is_prompt=True)
        return self.encode(text, add_special_tokens=False)

    def ended(self, ids: list[int]) -> list[int]:
        return ids if self.end is None or ids[-1:] == [self.end] else [*ids, self.end]

    def row(self, example: Example, *, as_chat: bool, has_encoder: bool) -> Row:
        text, completion = example.text, example.completion
        if has_encoder:
            if not isinstance(text, str) or not isinstance(completion, str):
                raise ValueError(
                    "a model with an encoder needs a prompt and a completion, as texts"
                )
            prompt, answer = self.encode(text), self.ended(self.encode(completion))
            return Row(prompt + answer, [False] * len(prompt) + [True] * len(answer))
        if isinstance(text, str) and not isinstance(completion, list) and not as_chat:
            ids = self.ended(self.encode(text + (completion or "")))
            # A token may span the two, as a space does with the word after it.
            given = 0 if completion is None else shared_length(self.encode(text), ids)
            return Row(ids, [False] * given + [True] * (len(ids) - given))
        chat = turns_of(text, "user")
        first = 0 if completion is None else len(chat)
        chat = chat + ([] if completion is None else turns_of(completion, "assistant"))
        answers = [i for i in range(first, len(chat)) if is_answer(chat[i])]
        if not answers:
            raise ValueError("it has no turn of the assistant, so there is nothing to learn")
        return self.chat_row(chat, answers, example.tools)

    def chat_row(self, chat: Chat, answers: list[int], tools: list[Any] | None) -> Row:
        whole = self.render(chat, tools, is_prompt=False)
        template = self.inner.get_chat_template(tools=tools)
        is_all = len(answers) == sum(turn["role"] == "assistant" for turn in chat)
        if is_all and re.search(r"\{%-?\s*generation\s*-?%\}", template):
            marked = self.inner.apply_chat_template(
                chat, tools=tools, return_dict=True, return_assistant_tokens_mask=True
            )
            return Row(list(marked["input_ids"]), list(map(bool, marked["assistant_masks"])))
        spans = [self.span_of(chat, turn, tools, whole) for turn in answers]
        tokens = self.inner(
            whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        counts = [any(a < end <= b for a, b in spans) for _, end in tokens["offset_mapping"]]
        return Row(list(tokens["input_ids"]), counts)

    def span_of(
        self, chat: Chat, turn: int, tools: list[Any] | None, whole: str
    ) -> tuple[int, int]:
        """What the model would generate for that turn, up to the next one's start."""
        content = chat[turn]["content"].rpartition("</think>")[2].strip()
        through = self.render(chat[: turn + 1], tools, is_prompt=False)
        end = shared_length(through, whole)
        if turn == 0:
            start = max(whole.rfind(content, 0, end), 0)
        else:
            start = shared_length(self.render(chat[:turn], tools, is_prompt=True), whole)
        if whole.startswith(through) and start < end:
            return start, end
        # Some templates write the last turn in another way than an earlier one.
        said = whole.find(content, start)
        closing = re.compile(rf"{re.escape(self.inner.eos_token or '')}\n?").search(
            whole, said + len(content)
        )
        if content and content in whole[start:end]:
            return start, end
        if said < 0 or not closing or not closing[0].strip():
            raise ValueError(
                f"the chat template does not show where turn {turn + 1} lies; mark the assistant's "
                "text in it with {% generation %}"
            )
        return start, closing.end()


def turns_of(text: str | Chat, role: str) -> Chat:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


@functools.cache
def tokenizer_of(folder: str, is_byte_level: bool = False) -> Tokenizer:
    return Tokenizer(Path(folder), is_byte_level=is_byte_level)
