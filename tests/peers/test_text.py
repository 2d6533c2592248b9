"""The text helper: files as people save them, the tokens that count, and its cache."""

import bz2
import gzip
import io
import json
import os
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from jobs import BIN
from muster_text import records
from muster_text.examples import TO_TRAIN_ON, DataFile
from muster_text.token_files import RowSettings, token_files
from muster_text.tokenizer import Tokenizer
from texts import TEMPLATE, chat_row, chats, small_tokenizer, write_lines

TOKENIZER = small_tokenizer()
END = TOKENIZER.eos_token_id
JSON_LINES = '{"id": 1, "text": "one caf\\u00e9"}\n\n{"text": "two"}\n'
TABLE = pd.DataFrame({"id": [1, 2], "text": ["one café", "two"]})


@pytest.fixture
def model(tmp_path):
    TOKENIZER.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def written(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder / name)


def rows_of(model, file, how=None, **settings):
    """The ids and labels of each row, and the notes."""
    made = token_files(DataFile(str(file), **how or {}), RowSettings(str(model), 256, **settings))
    kinds = {"ids": np.int32, "counts": bool, "starts": np.int64}
    ids, counts, starts = (
        np.fromfile(Path(made["path"]) / name, kind) for name, kind in kinds.items()
    )
    both = (np.split(whole, starts[1:-1]) for whole in (ids, np.where(counts, ids, -100)))
    return [(a.tolist(), b.tolist()) for a, b in zip(*both, strict=True)], made["notes"]


@pytest.mark.parametrize(
    ("name", "content", "how"),
    [
        ("a.txt", "one café\r\n \r\ntwo", {}),
        ("b.txt", "one café\ntwo".encode("cp1252"), {"encoding": "cp1252"}),
        ("c.txt", JSON_LINES, {}),
        ("a.jsonl", JSON_LINES, {}),
        ("b.jsonl", JSON_LINES.encode("utf-16"), {}),
        ("c.jsonl", '\ufeff{"text": "one café"}\r\n\ufeff{"text": "two"}', {}),
        ("a.jsonl.gz", gzip.compress(JSON_LINES.encode()), {}),
        ("a.jsonl.bz2", bz2.compress(JSON_LINES.encode(), 1), {}),
        ("f.json", '[{"role": "cook", "text": "one café"}, {"role": "", "text": "two"}]', {}),
        (
            "g.json",
            '[{"content": "one café"}, {"content": "two"}]',
            {"columns": {"text": "content"}},
        ),
        ("a.json", TABLE.to_json(orient="records", indent=2), {}),
        ("b.json", '{"version": 1, "data": ["one café", "two"]}', {}),
        ("c.json", '{"data": [{"text": "one café"}, {"text": "two"}], "version": {"a": 1}}', {}),
        ("d.json", '{"text": ["one café", "two"]}', {}),
        ("e.json", TABLE.to_json(), {}),
        ("a.csv", 'id,text\n1,"one café"\n,\n2,two\n', {}),
        ("B.CSV", "\ufeffsep=;\r\nid; Text\r\n1,5; one café\r\n2; two\r\n", {}),
        ("a.tsv", "body\tid\none café\t1\ntwo\t2".encode("utf-16"), {"columns": {"text": "body"}}),
        ("a.parquet", TABLE.to_parquet(), {}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_reads_the_text_alone_and_ends_it(tmp_path, monkeypatch, model, name, content, how):
    monkeypatch.setattr(records, "PIECE", 24)
    expected = [[*TOKENIZER.encode(text), END] for text in TABLE.text]
    assert rows_of(model, written(tmp_path, name, content), how)[0] == [
        (ids, ids) for ids in expected
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "one"}\n{"text": "two}\n{"text": "a"}\n', "line 2 is not JSON"),
        ("b.jsonl", '{"text": "one"}\n{"text": null}\n', "line 2 has null"),
        ("c.jsonl", '{"body": "one"}\n', "line 1: no columns .* there are \\['body'\\]"),
        ("d.jsonl", '\n{"messages": [{"role": "user", "content": "a"}]}', "line 2: .* no turn of"),
        ("e.jsonl", '{"messages": [{"role": "gpt", "content": "a"}]}', "line 1 has the role 'gpt'"),
        ("f.jsonl", '{"messages": [{"from": "human"}]}', "each with a role"),
        ("g.jsonl", '{"text": "\\ud83d"}', "surrogate"),
        ("h.jsonl", "\n", "no row"),
        ("a.json", '[\n{"text": "one"},\n{"text": 2}\n]', "line 3, entry 2 has 2"),
        ("b.json", '[\n{"text": "one"},\n{"text": "two"}', "line 3 is not JSON"),
        ("a.csv", "id,text\n1,one\n2,one, two\n", "line 3 has 3 cells"),
        ("b.csv", 'id,text\n1,"one\n2,two\n', "line 2 is not CSV"),
        ("c.csv", "type,content\nimage,one\ntext,two\ntext,one\n", "'type', 'content'"),
        ("d.csv", "one\ntwo\n", "--data-format text"),
        ("a.tsv", 'text\tid\n"one\t1\ntwo"\t2\n', "line 2 opens a quote"),
        ("a.txt", "one\ncafé".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.parquet", pd.DataFrame({"text": ["a", None]}).to_parquet(), "row 2 has null"),
        ("a.gz", gzip.compress(b"one two")[:-6], "is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 10 and "." in value else "",
)
def test_names_what_it_cannot_read(tmp_path, model, name, content, message):
    with pytest.raises(ValueError, match=message):
        rows_of(model, written(tmp_path, name, content))


def test_only_the_assistants_tokens_count_however_the_chats_are_saved(tmp_path, model):
    table = pd.DataFrame({"messages": chats(4)})
    expected = [chat_row(TOKENIZER, chat) for chat in table.messages]
    for name, content in {
        "a.jsonl": table.to_json(orient="records", lines=True),
        "b.jsonl": "\n".join(map(json.dumps, table.messages)),
        "a.json": json.dumps(chats(4)),
        "a.csv": table.to_csv(),
        "b.csv": table.map(json.dumps).to_csv(index=False),
        "a.parquet": table.to_parquet(),
    }.items():
        assert rows_of(model, written(tmp_path, name, content))[0] == expected, name


def test_finds_the_turns_of_a_template_that_writes_the_last_in_another_way(tmp_path):
    thinking = "{{ 'Hm' if loop.last and turn.role == 'assistant' }}{{ turn.content }}"
    TOKENIZER.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE.replace("{{ turn.content }}", thinking))
    chat = chats(2)[1]
    ((_, labels),), _ = rows_of(tmp_path, write_lines(tmp_path / "a.jsonl", [{"messages": chat}]))
    said = TOKENIZER.decode([label for label in labels if label >= 0])
    assert said == f"{chat[1]['content']}<end>\nHm{chat[3]['content']}<end>\n"


def test_a_turn_of_no_weight_is_only_read_and_an_empty_one_is_told_of(tmp_path, model):
    chat = chats(2)[1]
    chat[1]["weight"] = 0
    silent = [chat[0], {"role": "assistant", "content": " "}]
    file = write_lines(tmp_path / "a.jsonl", [{"messages": chat}, {"messages": silent}])
    ((_, labels), _), notes = rows_of(model, file)
    assert TOKENIZER.decode([x for x in labels if x >= 0]) == chat[3]["content"] + "<end>\n"
    assert notes[1] == "1 row is kept with an empty answer (the first: line 2)"


def test_a_pipe_is_refused(tmp_path, model):
    os.mkfifo(tmp_path / "a.jsonl")
    with pytest.raises(ValueError, match="must be a file"):
        rows_of(model, tmp_path / "a.jsonl")
    with pytest.raises(ValueError, match="must be a file"):
        next(DataFile(str(tmp_path / "a.jsonl")).examples(TO_TRAIN_ON))


def test_only_completions_count(tmp_path, model):
    file = written(tmp_path, "a.csv", "q,a\none two, café\n")
    how = {"columns": {"prompt": "q", "completion": "a"}}
    prompt, answer = TOKENIZER.encode("one two"), [*TOKENIZER.encode(" café"), END]
    expected = [(prompt + answer, [-100] * len(prompt) + answer)]
    assert (
        rows_of(model, file, how)[0] == rows_of(model, file, how, has_encoder=True)[0] == expected
    )
    chat = [{"role": "user", "content": "one two"}, {"role": "assistant", "content": " café"}]
    assert rows_of(model, file, how, as_chat=True)[0] == [chat_row(TOKENIZER, chat)]
    chat = chats(2)[1]
    file = write_lines(tmp_path / "a.jsonl", [{"prompt": chat[:3], "completion": chat[3:]}])
    ((_, labels),), _ = rows_of(model, file)
    assert TOKENIZER.decode([x for x in labels if x >= 0]) == chat[3]["content"] + "<end>\n"


def test_says_what_it_splits_cuts_and_leaves_out(tmp_path, model):
    long = "one two three the cat sat"
    lines = [{"text": long}, {"text": " "}, {"prompt": "one", "completion": " " + long}]
    lines.append({"prompt": long, "completion": " a"})
    rows, notes = rows_of(model, write_lines(tmp_path / "a.jsonl", lines), seq_len=4)
    assert max(len(ids) for ids, _ in rows) == 4
    assert [x for ids, _ in rows[:-1] for x in ids[1:]] == [*TOKENIZER.encode(long), END][1:]
    for number, word in enumerate(["split", "blank", "cut", "left out"], 1):
        assert f"1 row is {word}" in notes[number]
        assert notes[number].endswith(f"line {number})")


def test_needs_no_tokenizer_for_bytes_or_ids(tmp_path):
    file = written(tmp_path, "a.jsonl", '{"text": "é"}')
    with pytest.raises(ValueError, match="has no tokenizer"):
        rows_of(tmp_path, file)
    assert rows_of(tmp_path, file, is_byte_level=True)[0][0][0] == [195, 169, 10]
    np.save(content := io.BytesIO(), np.arange(1, 6, dtype=np.uint16))
    rows, _ = rows_of(tmp_path, written(tmp_path, "a.npy", content.getvalue()), context=3)
    assert [ids for ids, _ in rows] == [[1, 2, 3], [3, 4, 5]]


def test_the_cache_follows_the_data_the_template_and_damage(tmp_path, model):
    def made():
        return Path(token_files(DataFile(str(file)), RowSettings(str(model), 256))["path"])

    file = write_lines(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats(3)])
    first = made()
    stamp, ids = (first / "ids").stat().st_mtime_ns, (first / "ids").read_bytes()
    assert (made() / "ids").stat().st_mtime_ns == stamp
    assert first.stat().st_mode & 0o077 == 0
    (first / "ids").write_bytes(b"")
    assert (made() / "ids").read_bytes() == ids
    (model / "chat_template.jinja").write_text("a" + TEMPLATE)
    second = made()
    file.write_text(file.read_text().replace("cat", "mat"))
    assert len({first, second, made()}) == 3


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_ten_times_the_rows_take_no_more_memory(tmp_path, name):
    def peak(rows):
        table = pd.DataFrame({"text": ["the cat sat on a mat " * 10] * rows})
        content = (
            table.to_csv() if "csv" in name else table.to_json(orient="records", lines="l" in name)
        )
        examples = DataFile(written(tmp_path, name, content)).examples(TO_TRAIN_ON)
        tracemalloc.start()
        count = sum(1 for _ in examples)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert count == rows
        return most

    assert peak(20_000) < 1.1 * peak(2000)


def test_streamed_text_never_has_to_be_taken_back(model):
    tokenizer, text = Tokenizer(model), "one café . the cat"
    ids = tokenizer.encode(text)
    parts = [tokenizer.settled_text(ids[:end]) for end in range(len(ids) + 1)]
    assert all(text.startswith(part) for part in parts)
    assert len(set(parts)) > 4


def test_tokenize_converts_each_line(model):
    def tokenize(values, *flags):
        lines = "".join(json.dumps(value) + "\n" for value in values)
        command = [BIN / "muster", "tokenize", "--model", model, *flags]
        job = subprocess.run(command, input=lines, capture_output=True, text=True, timeout=60)
        return [json.loads(line) for line in job.stdout.splitlines()], job.stderr, job.returncode

    ids = [TOKENIZER("one café").input_ids, TOKENIZER.apply_chat_template(chats(1)[0]).input_ids]
    assert tokenize(["one café", chats(1)[0]]) == (ids, "", 0)
    texts, error, status = tokenize([*ids, [999]], "--decode")
    assert texts == [TOKENIZER.decode(row) for row in ids]
    assert ("line 3" in error, status) == (True, 2)
