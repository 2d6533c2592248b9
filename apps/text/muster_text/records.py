"""Reads the records of a file of plain text, JSON Lines, JSON, CSV or Parquet, one at a time."""

import bz2
import codecs
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

UNPACKERS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv"}
NO_DELIMITER = "\x1f"
WHITESPACE = re.compile(r"\s*")
#: Of one line, cell or JSON value, which has to be held whole.
MAX_CHARACTERS = 2**26
PIECE = 2**16

#: Sets of columns that make an example, in the order in which they are looked for.
Wanted = Sequence[Sequence[str]]
#: Where in its file a value is, and the value.
Record = tuple[str, Any]


def require_regular(file: Path) -> None:
    if file.exists() and not file.is_file():
        raise ValueError("it is read more than once, so it must be a file; save it to one first")


def open_bytes(file: Path) -> IO[bytes]:
    with file.open("rb") as stream:
        start = stream.read(8)
    opener = next((how for mark, how in UNPACKERS.items() if start.startswith(mark)), None)
    return opener(file) if opener else file.open("rb")


def open_text(file: Path, encoding: str | None) -> IO[str]:
    with open_bytes(file) as stream:
        start = stream.read(PIECE)
    is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not encoding and not is_wide and b"\0" in start:
        raise ValueError("it is not text; unpack it, or export it as JSON Lines or CSV in UTF-8")
    if not encoding or codecs.lookup(encoding).name == "utf-8":
        encoding = "utf-16" if is_wide else "utf-8-sig"
    # A byte that does not decode is found again, with its line.
    return io.TextIOWrapper(open_bytes(file), encoding, errors="surrogateescape")


def checked(text: str, line: int) -> str:
    """`line` is the number of its first."""
    if found := re.search("[\udc80-\udcff]", text):
        line += text.count("\n", 0, found.start())
        raise ValueError(f"line {line} is not UTF-8; name its encoding, as in --encoding cp1252")
    if len(text) >= MAX_CHARACTERS:
        raise ValueError(f"line {line} has over {MAX_CHARACTERS:,} characters; split it")
    return text


def lines_of(stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_CHARACTERS), ""), 1):
        # Files that were joined have their marks in the middle.
        yield checked(line, number).removeprefix("\ufeff")


class JsonReader:
    """Takes the values of a text one by one, and knows the line of each."""

    def __init__(self, stream: IO[str]) -> None:
        self.stream, self.text, self.at, self.line = stream, "", 0, 1
        self.decoder = json.JSONDecoder()

    def read_on(self) -> bool:
        rest = self.text[self.at :]
        more = checked(self.stream.read(max(PIECE, len(rest))), self.line + rest.count("\n"))
        if more:
            self.text, self.at = rest + more, 0
        return bool(more)

    def move_to(self, end: int) -> None:
        self.line += self.text.count("\n", self.at, end)
        self.at = end

    def peek(self) -> str:
        """The next character that is no space. Empty at the end."""
        while True:
            if gap := WHITESPACE.match(self.text, self.at):
                self.move_to(gap.end())
            if self.text.startswith("\ufeff", self.at):
                self.at += 1
            elif self.at < len(self.text) or not self.read_on():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        is_there = self.peek() == character
        self.at += is_there
        return is_there

    def value(self) -> Record:
        self.peek()
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                # No token runs over a line's end, so more text cannot mend an earlier line.
                is_final = "\n" in self.text[error.pos :]
                if not is_final and len(self.text) >= MAX_CHARACTERS:
                    raise ValueError(
                        f"the value from line {self.line} has over {MAX_CHARACTERS:,} characters; "
                        "save the rows as JSON Lines"
                    ) from error
                if not is_final and self.read_on():
                    continue
                line = self.line + self.text.count("\n", self.at, error.pos)
                start = f" (in the value from line {self.line})" if line > self.line else ""
                raise ValueError(f"line {line} is not JSON: {error.msg}{start}") from error
            place = f"line {self.line}"
            self.move_to(end)
            return place, value

    def elements(self) -> Iterator[Record]:
        """Of the list whose bracket has been taken."""
        for number in itertools.count(1):
            if self.take("]"):
                return
            place, value = self.value()
            yield f"{place}, entry {number}", value
            if not self.take(",") and self.peek() != "]":
                raise ValueError(f"line {self.line} is not JSON: a list lacks a comma, or its end")

    def starts_chat(self) -> bool:
        """Whether a list follows whose first entry is a turn. Nothing is taken."""
        self.peek()
        self.read_on()
        start = re.compile(r"\[\s*(?=\{)").match(self.text, self.at)
        if not start:
            return False
        offset = start.end() - self.at
        while True:
            try:
                first = self.decoder.raw_decode(self.text, self.at + offset)[0]
            except json.JSONDecodeError as error:
                is_final = "\n" in self.text[error.pos :] or len(self.text) >= MAX_CHARACTERS
                if is_final or not self.read_on():
                    return False
            else:
                return "role" in first and ("content" in first or "tool_calls" in first)

    def starts_with(self, pattern: str) -> str:
        """The next text, if it fits. It is taken."""
        self.peek()
        self.read_on()
        found = re.compile(pattern).match(self.text, self.at)
        if found:
            self.move_to(found.end())
        return found[0] if found else ""


def is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and len(value) > 0
        and all(isinstance(turn, dict) and "role" in turn for turn in value)
    )


def rows_of_object(place: str, whole: Any, wanted: Wanted) -> Iterator[Record]:
    """A file's one value may be a table by columns, as pandas and datasets write it."""
    if isinstance(whole, dict):
        found = find_columns(list(whole), wanted)
        columns = [whole[name] for name in found]
        lists = [value for value in whole.values() if isinstance(value, list)]
        if columns and all(isinstance(column, dict) for column in columns):
            whole = [{name: whole[name].get(row) for name in found} for row in columns[0]]
        elif columns and all(isinstance(x, list) and not is_chat(x) for x in columns):
            whole = [dict(zip(found, row, strict=True)) for row in zip(*columns, strict=True)]
        elif not columns and len(lists) == 1 and not is_chat(lists[0]):
            whole = lists[0]
    if not isinstance(whole, list):
        yield place, whole
        return
    yield from ((f"entry {number}", value) for number, value in enumerate(whole, 1))


def json_records(stream: IO[str], wanted: Wanted) -> Iterator[Record]:
    """One list, alone or as an object's `data`, or a value on each line."""
    reader = JsonReader(stream)
    is_wrapped = bool(reader.starts_with(r'\{\s*"data"\s*:\s*\[(?=\s*\{\s*"(?!role"|content"))'))
    if is_wrapped or (not reader.starts_chat() and reader.take("[")):
        yield from reader.elements()
        while is_wrapped and reader.take(","):
            reader.value(), reader.take(":"), reader.value()
        if (is_wrapped and not reader.take("}")) or reader.peek():
            raise ValueError(f"line {reader.line} goes on after the list of rows; make it one list")
    elif reader.peek():
        place, first = reader.value()
        is_alone = not reader.peek() and not is_chat(first)
        yield from rows_of_object(place, first, wanted) if is_alone else [(place, first)]
        while reader.peek():
            yield reader.value()


def find_columns(names: Sequence[str], wanted: Wanted) -> list[str]:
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


def no_columns(names: Sequence[str], wanted: Wanted) -> str:
    return (
        f"no columns are named {', or '.join(' and '.join(columns) for columns in wanted)}; there "
        f"are {[name[:40] for name in names[:20]]}. Name others, as with --prompt-column"
    )


def find_header(lines: Sequence[str], wanted: Wanted) -> tuple[int, str]:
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
    first = re.split(r"[,;\t|]", lines[0].strip())
    raise ValueError(f"{no_columns(first, wanted)}. A file with no header takes --data-format text")


def csv_records(stream: IO[str], wanted: Wanted) -> Iterator[Record]:
    csv.field_size_limit(MAX_CHARACTERS)
    lines = lines_of(stream)
    if not (top := list(itertools.islice(lines, 20))):
        return
    above, delimiter = find_header(top, wanted)
    # Otherwise a space belongs to the text, as at the start of a completion.
    is_spaced = f"{delimiter} " in top[above]
    body = itertools.chain(top[above:], lines)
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


def parquet_records(file: Path, wanted: Wanted) -> Iterator[Record]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(file, buffer_size=PIECE, pre_buffer=False)
    names = table.schema_arrow.names
    if not (columns := find_columns(names, wanted)):
        raise ValueError(no_columns(names, wanted))
    columns += find_columns(names, [["tools"]])
    batches = table.iter_batches(256, columns=columns, use_threads=False)
    rows = (row for batch in batches for row in batch.to_pylist())
    yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))


def format_of(file: Path, encoding: str | None) -> str:
    with file.open("rb") as stream:
        if stream.read(5) == b"PAR1\x15" or file.suffix.lower() == ".parquet":
            return "parquet"
    if named := [FORMATS[end] for end in map(str.lower, file.suffixes) if end in FORMATS]:
        return named[-1]
    with open_text(file, encoding) as text:
        return "json" if re.match(r'\s*(\[\s*)?\{\s*"', text.read(PIECE)) else "text"


def read_records(
    file: Path, wanted: Wanted, form: str | None, encoding: str | None
) -> Iterator[Record]:
    require_regular(file)
    try:
        form = form or format_of(file, encoding)
        if form == "parquet":
            yield from parquet_records(file, wanted)
            return
        with open_text(file, encoding) as stream:
            if form == "text":
                for number, line in enumerate(lines_of(stream), 1):
                    yield f"line {number}", line.removesuffix("\n")
            else:
                yield from (json_records if form == "json" else csv_records)(stream, wanted)
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"it is damaged: {error}") from error
    except RecursionError as error:
        raise ValueError("a value in it is nested too deeply") from error
