"""Turns a data file into the three that muster-train maps.

`ids` has all rows' tokens as int32, `counts` a byte for each that says whether it is in the loss,
and `starts` the place of each row's first token as int64, and then the end.
"""

import dataclasses
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from muster_text.cache import Summary, cached, checksum_of
from muster_text.examples import TO_TRAIN_ON, DataFile
from muster_text.records import require_regular
from muster_text.tokenizer import Row, tokenizer_of

#: A long text is split into rows of so many tokens, unless a length is given.
TEXT_LENGTH = 1024
FILES = ("ids", "counts", "starts")
#: Those that can matter to a tokenizer.
SMALL_FILES = ("*.json", "*.jinja", "*.model", "vocab.txt", "merges.txt", "*/*.jinja")


@dataclass
class RowSettings:
    model: str
    vocab_size: int
    has_encoder: bool = False
    is_byte_level: bool = False
    as_chat: bool = False
    seq_len: int | None = None
    #: The longest row that the model is made for.
    context: int | None = None


class RowMaker:
    def __init__(self, settings: RowSettings) -> None:
        self.settings = settings
        self.limit = settings.seq_len or settings.context or 2**31
        #: For each thing that has happened to rows: to how many, and the first.
        self.events: dict[str, tuple[int, str]] = {}

    def note(self, event: str, place: str) -> None:
        count, first = self.events.get(event, (0, place))
        self.events[event] = count + 1, first

    def notes(self) -> list[str]:
        return [
            f"{count:,} {'row is' if count == 1 else 'rows are'} {event} (the first: {first})"
            for event, (count, first) in self.events.items()
        ]

    def rows(self, data: DataFile) -> Iterator[Row]:
        with Path(data.path).open("rb") as stream:
            holds_ids = stream.read(6) == b"\x93NUMPY"
        for place, row in numpy_rows(data.path) if holds_ids else self.tokenized(data):
            if row.ids and not 0 <= min(row.ids) <= max(row.ids) < self.settings.vocab_size:
                raise ValueError(
                    f"{place} has the token {min(row.ids) if min(row.ids) < 0 else max(row.ids)}, "
                    f"outside the model's vocabulary of {self.settings.vocab_size}; use the "
                    "model's own tokenizer"
                )
            yield from self.fitted(place, row)

    def tokenized(self, data: DataFile) -> Iterator[tuple[str, Row]]:
        settings = self.settings
        tokenizer = tokenizer_of(settings.model, settings.is_byte_level)
        for example in data.examples(TO_TRAIN_ON):
            if example.is_blank():
                self.note("blank, and left out", example.place)
                continue
            if example.has_empty_answer():
                self.note("kept with an empty answer", example.place)
            try:
                row = tokenizer.row(
                    example, as_chat=settings.as_chat, has_encoder=settings.has_encoder
                )
            except ValueError as error:
                raise ValueError(f"{example.place}: {error}") from error
            yield example.place, row

    def fitted(self, place: str, row: Row) -> Iterator[Row]:
        ids, counts, limit = row.ids, row.counts, self.limit
        cut = f"cut to {limit:,} tokens, which --seq-len sets"
        if self.settings.has_encoder:
            if all(counts):
                raise ValueError(f"{place} has no prompt for the encoder")
            given = counts.index(True)
            if max(given, len(ids) - given) > limit:
                self.note(cut, place)
            kept = [*range(min(given, limit)), *range(given, min(len(ids), given + limit))]
            yield Row([ids[i] for i in kept], [counts[i] for i in kept])
        elif not any(counts[1:limit]):
            self.note(f"left out, with nothing to learn in the first {limit:,} tokens", place)
        elif all(counts):
            limit = self.settings.seq_len or min(limit, TEXT_LENGTH)
            if len(ids) > limit:
                self.note(f"split into rows of {limit:,} tokens, which --seq-len sets", place)
            # They overlap, since a row's first token is only read.
            for start in range(0, len(ids) - 1, limit - 1):
                yield Row(ids[start : start + limit], counts[start : start + limit])
        else:
            if len(ids) > limit:
                self.note(cut, place)
            yield Row(ids[:limit], counts[:limit])


def numpy_rows(path: str) -> Iterator[tuple[str, Row]]:
    import numpy as np

    table = np.load(path, mmap_mode="r", allow_pickle=False)
    if table.dtype.kind not in "iu" or table.ndim not in (1, 2):
        raise ValueError(
            f"it is {table.dtype} {list(table.shape)}, but must hold token ids, as [rows, length] "
            "or [length]"
        )
    piece = 1024 * (TEXT_LENGTH - 1)
    for number, whole in enumerate(np.atleast_2d(table), 1):
        for start in range(0, len(whole) - 1, piece):
            ids = whole[start : start + piece + 1].tolist()
            yield f"row {number}", Row(ids, [True] * len(ids))


def write_rows(data: DataFile, settings: RowSettings, folder: Path) -> Summary:
    maker = RowMaker(settings)
    rows = tokens = counted = 0
    paths = [folder / name for name in FILES]
    with paths[0].open("wb") as ids, paths[1].open("wb") as counts, paths[2].open("wb") as starts:
        starts.write(array("q", [0]))
        for row in maker.rows(data):
            rows, tokens = rows + 1, tokens + len(row.ids)
            counted += sum(row.counts[1:])
            ids.write(array("i", row.ids))
            counts.write(bytes(row.counts))
            starts.write(array("q", [tokens]))
    if rows == 0:
        raise ValueError("; ".join(["it has no row to learn from", *maker.notes()]))
    notes = [f"{rows:,} rows of {tokens:,} tokens, {counted:,} of them in the loss", *maker.notes()]
    return {"rows": rows, "tokens": tokens, "checksum": checksum_of(paths), "notes": notes}


def token_files(data: DataFile, settings: RowSettings) -> Summary:
    model, file = Path(settings.model), Path(data.path)
    require_regular(file)
    own = sorted(path for pattern in SMALL_FILES for path in model.glob(pattern) if path.is_file())
    sources = [
        checksum_of([file, *own]),
        [path.name for path in own],
        dataclasses.asdict(data) | {"path": file.suffixes},
        dataclasses.asdict(settings) | {"model": None},
    ]
    return cached("tokens", sources, lambda folder: write_rows(data, settings, folder))
