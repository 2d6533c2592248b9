"""What a record means: a text, a prompt with its completion, or a chat."""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from muster_text.records import find_columns, is_chat, no_columns, read_records

Chat = list[dict[str, Any]]
#: Each is the columns of one kind of example, by their usual names.
TO_TRAIN_ON = (("messages",), ("prompt", "completion"), ("text",))
TO_CONTINUE = (("messages",), ("prompt",), ("text",))


def is_answer(turn: dict[str, Any]) -> bool:
    """Whether the model is to learn it."""
    return bool(turn["role"] == "assistant" and turn.get("weight", 1) != 0)


@dataclass
class Example:
    #: Such as "line 3".
    place: str
    text: str | Chat
    completion: str | Chat | None = None
    #: For a chat's template.
    tools: list[Any] | None = None

    def is_blank(self) -> bool:
        return not any(x.strip() if isinstance(x, str) else x for x in (self.text, self.completion))

    def has_empty_answer(self) -> bool:
        said = self.text if self.completion is None else self.completion
        if isinstance(said, str):
            return not said.strip()
        answers = (turn for turn in said if is_answer(turn))
        return any(not turn["content"].strip() and not turn.get("tool_calls") for turn in answers)


@dataclass
class DataFile:
    """A file, and how to read it."""

    path: str
    format: str | None = None
    encoding: str | None = None
    #: The file's name for a column, by the usual one.
    columns: dict[str, str] = field(default_factory=dict)

    def examples(self, kinds: tuple[tuple[str, ...], ...]) -> Iterator[Example]:
        named = [kind for kind in kinds if set(kind) >= set(self.columns)]
        if not named:
            raise ValueError(f"the columns {' and '.join(self.columns)} do not go together")
        wanted = [[self.columns.get(name, name) for name in kind] for kind in named]
        for place, record in read_records(Path(self.path), wanted, self.format, self.encoding):
            if isinstance(record, dict):
                yield example_in(place, record, named, wanted)
            elif self.columns:
                raise ValueError(f"{place} has no columns; if it is a table, give --data-format")
            else:
                yield Example(place, text_or_chat(place, record))


def example_in(
    place: str, record: dict[str, Any], kinds: list[tuple[str, ...]], wanted: list[list[str]]
) -> Example:
    found = [(kind, find_columns(list(record), [x])) for kind, x in zip(kinds, wanted, strict=True)]
    if not (found := [(kind, columns) for kind, columns in found if columns]):
        raise ValueError(f"{place}: {no_columns(list(record), wanted)}")
    # A table of several kinds of rows has empty cells.
    kind, columns = next((x for x in found if any(record[name] for name in x[1])), found[-1])
    cells = [record[name] for name in columns]
    if kind == ("messages",) and not is_chat(chat := parsed(cells.pop())):
        raise ValueError(f"{place}: {columns[0]} must be a list, each with a role and a content")
    text, *rest = (text_or_chat(place, cell) for cell in cells or [chat])
    tools = parsed(record.get("tools")) if is_chat(text) else None
    if tools and not isinstance(tools, list):
        raise ValueError(f"{place}: tools must be a list")
    return Example(place, text, rest[0] if rest else None, tools or None)


def parsed(cell: Any) -> Any:
    """A table's cell holds a list as JSON, or as Python prints it."""
    for parse in (json.loads, ast.literal_eval) if isinstance(cell, str) else ():
        try:
            return parse(cell)
        except (ValueError, SyntaxError, TypeError, MemoryError):
            continue
    return cell


def text_or_chat(place: str, value: Any) -> str | Chat:
    if is_chat(value):
        return [turn_of(place, turn) for turn in value]
    if not isinstance(value, str):
        raise ValueError(f"{place} has {json.dumps(value, default=str)[:40]} in place of a text")
    if re.search("[\ud800-\udfff]", value):
        raise ValueError(f"{place} has half of a surrogate pair, which is no character")
    return value


def turn_of(place: str, given: dict[str, Any]) -> dict[str, Any]:
    # Parquet gives each turn the keys of all others.
    turn = {key: value for key, value in given.items() if value is not None}
    content = turn.get("content", "" if turn.get("tool_calls") else None)
    if isinstance(content, list) and all(
        isinstance(x, dict) and isinstance(x.get("text"), str) for x in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(text_or_chat(place, content), str):
        raise ValueError(f"{place} has a chat in place of a turn's content")
    role = turn.get("role")
    if role not in ("system", "developer", "user", "assistant", "tool", "ipython", "function"):
        raise ValueError(f"{place} has the role {role!r:.40}; use system, user, assistant or tool")
    if turn.get("weight", 1) not in (0, 1):
        raise ValueError(f"{place} has a turn of the weight {turn['weight']!r:.40}; use 0 or 1")
    return turn | {"content": content}
