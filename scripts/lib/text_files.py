"""Reads the examples in a file of plain text, JSON Lines, JSON or CSV."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

UNPACKERS: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x1f\x8b": gzip.decompress,
    b"BZh91AY": bz2.decompress,
    b"\xfd7zXZ": lzma.decompress,
}
FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv"}
#: The sets of columns that make an example, in the order in which they are looked for.
USUAL_COLUMNS = (("text",), ("prompt", "completion"), ("messages",))
NO_DELIMITER = "\x1f"
WHITESPACE = re.compile(r"\s*")

Chat = list[dict[str, Any]]
#: Where in its file a value is, and the value.
Record = tuple[str, Any]


@dataclass
class Example:
    #: Such as "data.csv, line 3".
    place: str
    text: str | Chat
    completion: str | None = None
    #: For a chat's template.
    tools: list[Any] | None = None


def unpack(file: Path) -> bytes:
    content = file.read_bytes()
    for signature, decompress in UNPACKERS.items():
        if content.startswith(signature):
            try:
                return decompress(content)
            except (EOFError, OSError, ValueError, lzma.LZMAError, zlib.error) as error:
                raise ValueError(f"{file} is damaged: {error}") from error
    return content


def decode(file: Path, content: bytes, encoding: str | None) -> str:
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not encoding and not is_wide and b"\0" in content:
        raise ValueError(
            f"{file} is not text; unpack it, or export it as JSON Lines or CSV in UTF-8"
        )
    try:
        text = content.decode(encoding or ("utf-16" if is_wide else "utf-8"))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{file}, line {line}, is not {error.encoding.upper()} text; "
            "name its encoding, as in --encoding cp1252"
        ) from error
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def format_of(file: Path, text: str) -> str:
    named = [FORMATS[end] for end in map(str.lower, file.suffixes) if end in FORMATS]
    return named[-1] if named else "json" if re.match(r'\s*(\[\s*)?\{\s*"', text) else "text"


def lines_of(text: str) -> Iterator[Record]:
    for number, line in enumerate(text.split("\n"), 1):
        yield f"line {number}", line


def json_values(text: str) -> Iterator[Record]:
    """There may be one, or one on each line."""
    decoder, line, counted = json.JSONDecoder(), 1, 0
    end = 0
    while (gap := WHITESPACE.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {error.lineno} is not JSON: {error.msg}; "
                "to take each line as it is, give --format text"
            ) from error
        yield f"line {line}", value


def json_records(text: str, wanted: Sequence[Sequence[str]]) -> list[Record]:
    records = list(json_values(text))
    if len(records) != 1:
        return records
    whole = records[0][1]
    if isinstance(whole, dict):
        found = find_columns(list(whole), wanted)
        columns = [whole[name] for name in found]
        lists = [value for value in whole.values() if isinstance(value, list)]
        if columns and all(isinstance(column, dict) for column in columns):  # As pandas writes it.
            whole = [{name: whole[name].get(row) for name in found} for row in columns[0]]
        elif columns and all(isinstance(column, list) for column in columns):
            if any(is_chat(column) for column in columns):
                return records
            whole = [dict(zip(found, row, strict=True)) for row in zip(*columns, strict=True)]
        elif not columns and len(lists) == 1:
            whole = lists[0]
    if not isinstance(whole, list) or is_chat(whole):
        return [(records[0][0], whole)]
    return [(f"entry {number}", value) for number, value in enumerate(whole, 1)]


def find_columns(names: Sequence[str], wanted: Sequence[Sequence[str]]) -> list[str]:
    """The first wanted set that is there, as `names` spells it. Empty if none is."""
    for columns in wanted:
        found = [
            [name for name in names if name.strip().casefold() == column.casefold()]
            for column in columns
        ]
        if all(found):
            if twice := [spellings for spellings in found if len(spellings) > 1]:
                raise ValueError(f"the columns {twice[0]} have the same name; rename one")
            return [spellings[0] for spellings in found]
    return []


def no_columns(names: Sequence[str]) -> str:
    return (
        "no column is named text, prompt and completion, or messages, or as --column says; "
        f"there are {[name[:40] for name in names[:20]]}"
    )


def find_header(lines: Sequence[str], wanted: Sequence[Sequence[str]]) -> tuple[int, str]:
    """Its index and its delimiter. Only a title, which has fewer cells, may stand above it."""

    def cells_of(line: str, delimiter: str) -> list[str]:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        return [cell for cell in cells if cell.strip()]

    for index, line in enumerate(lines[:20]):
        for delimiter in (NO_DELIMITER, ",", ";", "\t", "|"):
            cells = cells_of(line, delimiter)
            is_widest = all(len(cells_of(above, delimiter)) < len(cells) for above in lines[:index])
            if is_widest and find_columns(cells, wanted):
                return index, delimiter
    first = re.split(r"[,;\t|]", lines[0])
    raise ValueError(f"{no_columns(first)}. A file with no header takes --format text")


def csv_records(text: str, wanted: Sequence[Sequence[str]]) -> Iterator[Record]:
    csv.field_size_limit(len(text) + 1)
    above, delimiter = find_header(text.split("\n", 20), wanted)
    body = io.StringIO(text.split("\n", above)[-1])
    # Otherwise a space belongs to the text, as at the start of a completion.
    is_spaced = f"{delimiter} " in body.getvalue().partition("\n")[0]
    rows = csv.reader(body, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    start = above + 1
    try:
        header = next(rows)
        start = above + rows.line_num + 1
        for cells in rows:
            place, start = f"line {start}", above + rows.line_num + 1
            if any(cells[len(header) :]):
                raise ValueError(
                    f"{place} has {len(cells)} cells, and the header {len(header)}; "
                    f"put a text that has {delimiter!r} in quotes"
                )
            if delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
                raise ValueError(
                    f"{place} opens a quote that runs on over other rows; "
                    "export the table as CSV or JSON Lines"
                )
            if any(map(str.strip, cells)) and cells != header:
                yield place, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise ValueError(
            f'line {start} is not CSV: {error}; write a quote in a text as ""'
        ) from error


def is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and len(value) > 0
        and all(isinstance(turn, dict) and "role" in turn for turn in value)
    )


def fields_of(place: str, record: Any, wanted: Sequence[Sequence[str]]) -> list[Any]:
    """A text, a chat, or a prompt and its completion."""
    fields = [record]
    if isinstance(record, dict):
        columns = find_columns(list(record), wanted)
        if not columns:
            raise ValueError(f"{place}: {no_columns(list(record))}")
        fields = [record[name] for name in columns]
        if columns[0].strip().casefold() == "messages" and not is_chat(fields[0]):
            raise ValueError(f"{place}: messages must be a JSON list, each with a role")
    if len(fields) == 1 and is_chat(fields[0]):
        return fields
    for field in fields:
        if not isinstance(field, str):
            raise ValueError(f"{place} has {json.dumps(field)[:40]} in place of a text")
        if re.search("[\ud800-\udfff]", field):
            raise ValueError(f"{place} has half of a surrogate pair, which is no character")
    return fields


def tools_of(place: str, record: Any) -> list[Any] | None:
    tools = record.get("tools") if isinstance(record, dict) else None
    if not tools or isinstance(tools, list):
        return tools or None
    raise ValueError(f"{place}: tools must be a JSON list, not in quotes")


def read_examples(
    file: Path, content: bytes, *, form: str | None, encoding: str | None, columns: Sequence[str]
) -> list[Example]:
    """Without the blank ones."""
    text = decode(file, content, encoding)
    wanted: Sequence[Sequence[str]] = [columns] if columns else USUAL_COLUMNS
    form = form or format_of(file, text)
    if form == "text" and columns:
        raise ValueError(f"{file} is plain text, with no columns; if it is a table, give --format")
    examples = []
    try:
        if form == "text":
            records = list(lines_of(text))
        else:
            records = json_records(text, wanted) if form == "json" else [*csv_records(text, wanted)]
        for place, record in records:
            fields = fields_of(place, record, wanted)
            if any(is_chat(field) or field.strip() for field in fields):
                examples.append(Example(f"{file}, {place}", *fields))
            if is_chat(fields[0]):
                examples[-1].tools = tools_of(place, record)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file}: {error}") from error
    return examples
