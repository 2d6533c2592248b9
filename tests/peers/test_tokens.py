import gzip
import json
import shlex
import subprocess

import numpy as np
import pytest
import tokens
from inference import Inference, random_model
from jobs import BIN, load_strictly, loss_of, run
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


@pytest.fixture
def words(tmp_path):
    vocabulary = models.WordLevel({"<end>": 0, "one": 1, "two": 2, "café": 3, "?": 4}, "?")
    tokenizer = Tokenizer(vocabulary)
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    wrapped.chat_template = "two {{ messages[0].content }} ?{{ ' one' if tools }}"
    wrapped.save_pretrained(tmp_path)
    return ["--model", str(tmp_path)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_becomes_ids_and_text_again(tmp_path, capsys, words, encoding):
    text, ids = tmp_path / "text", str(tmp_path / "ids")
    text.write_bytes("one two café\r\n\r\ntwo\r\n".encode(encoding))
    flags = ["--file", str(text), "--targets", str(text), "--pad", "left"]
    assert tokens.main(["encode", *words, "--output", ids, *flags]) == 0
    assert {name: rows.tolist() for name, rows in load_file(ids).items()} == {
        "input_ids": [[1, 2, 3], [0, 0, 2]],
        "attention_mask": [[1, 1, 1], [0, 0, 1]],
        "labels": [[1, 2, 3], [2, -100, -100]],
    }
    assert tokens.main(["decode", *words, ids]) == 0
    assert capsys.readouterr().out == "one two café\ntwo\n"


def test_applies_the_chat_template(tmp_path, words):
    assert tokens.main(["encode", *words, "--output", str(tmp_path / "ids"), "--chat", "one"]) == 0
    assert load_file(tmp_path / "ids")["input_ids"].tolist() == [[2, 1, 4]]


def test_names_a_folder_with_no_tokenizer(tmp_path, capsys):
    assert tokens.main(["encode", "--model", str(tmp_path), "--output", "unused", "one"]) == 1
    assert "has no tokenizer" in capsys.readouterr().err


def with_config(folder, **config):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))


def encoded(folder, name, content, *flags):
    """The rows by name, or None if the file is refused."""
    file, output = folder / name, folder / "ids"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    words = ["--model", folder, "--file", file, "--output", output, *flags]
    if tokens.main(["encode", *map(str, words)]) != 0:
        return None
    return {name: rows.tolist() for name, rows in load_file(output).items()}


JSON_LINES = '{"id": 1, "text": "one\\ncaf\\u00e9"}\n\n{"text": "two"}\n'


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.txt", "one café\r\n \r\ntwo", []),
        ("a.txt", "one café\ntwo".encode("cp1252"), ["--encoding", "cp1252"]),
        ("a.jsonl", JSON_LINES, []),
        ("a.json", JSON_LINES, []),
        ("a.txt", JSON_LINES, []),
        ("a.jsonl.gz", gzip.compress(JSON_LINES.encode()), []),
        ("a.json", '[\n {"text": "one café"},\n {"text": "two"}\n]', []),
        ("a.json", '{"version": 1, "data": ["one café", "two"]}', []),
        ("a.json", '{"text": ["one café", "two"]}', []),
        ("a.json", '{"text": {"0": "one café", "1": "two"}}', []),
        ("a.csv", 'id,text\n1,"one\ncafé"\n,\n2,two\n', []),
        ("A.CSV", "\ufeffsep=;\r\nid; Text\r\n1,5; one café\r\n2; two\r\n", []),
        ("a.tsv", "body\tid\none café\t1\ntwo\t2".encode("utf-16"), ["--column", "body"]),
    ],
)
@pytest.mark.usefixtures("words")
def test_reads_the_text_alone_and_ends_it(tmp_path, name, content, flags):
    assert encoded(tmp_path, name, content, *flags) == {
        "input_ids": [[1, 3, 0], [2, 0, 0]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "one"}\n{"text": "two}\n', "line 2 is not JSON"),
        ("a.jsonl", '{"text": "one"}\n{"text": null}\n', "line 2 has null"),
        ("a.jsonl", '{"body": "one"}\n', "--column says; there are ['body']"),
        ("a.csv", "id,text\n1,one\n2,one, two\n", "line 3 has 3 cells"),
        ("a.csv", 'id,text\n1,"one\n2,two\n', "line 2 is not CSV"),
        ("a.csv", "type,content\nimage,one\ntext,two\ntext,one\n", "['type', 'content']"),
        ("a.tsv", 'text\tid\n"one\t1\ntwo"\t2\n', "line 2 opens a quote"),
        ("a.csv", "one\ntwo\n", "--format text"),
        ("a.txt", "one\ncafé".encode("cp1252"), "line 2, is not UTF-8"),
        ("a.parquet", b"PAR1\x15\0", "is not text"),
        ("a.gz", gzip.compress(b"one two")[:-6], "is damaged"),
    ],
)
@pytest.mark.usefixtures("words")
def test_names_what_it_cannot_read(tmp_path, capsys, name, content, message):
    assert encoded(tmp_path, name, content) is None
    assert message in capsys.readouterr().err


@pytest.mark.usefixtures("words")
def test_only_completions_have_labels(tmp_path, capsys):
    table = "prompt,completion\none two, café\n"
    with_config(tmp_path)
    rows = encoded(tmp_path, "a.csv", table)
    assert (rows["input_ids"], rows["labels"]) == ([[1, 2, 3, 0]], [[-100, -100, 3, 0]])
    assert encoded(tmp_path, "a.txt", "one", "--targets", tmp_path / "a.txt") is None
    assert "prompt and completion" in capsys.readouterr().err
    with_config(tmp_path, model_type="t5")
    rows = encoded(tmp_path, "a.csv", table)
    assert (rows["input_ids"], rows["labels"]) == ([[1, 2]], [[3, 0]])


@pytest.mark.usefixtures("words")
def test_reads_chats_and_cuts_long_texts(tmp_path):
    chat = json.dumps({"messages": [{"role": "user", "content": "one"}]})
    assert encoded(tmp_path, "a.jsonl", chat)["input_ids"] == [[2, 1, 4]]
    with_tools = json.dumps(json.loads(chat) | {"tools": [{"type": "function"}]})
    assert encoded(tmp_path, "a.jsonl", with_tools)["input_ids"] == [[2, 1, 4, 1]]
    rows = encoded(tmp_path, "a.txt", "one two one two café", "--seq-len", 4)
    assert rows["input_ids"] == [[1, 2, 1, 2], [3, 0, 0, 0]]


def test_needs_no_tokenizer_for_bytes_or_ids(tmp_path):
    with_config(tmp_path, vocab_size=256, max_position_embeddings=3)
    assert encoded(tmp_path, "a.jsonl", '{"text": "é"}')["input_ids"] == [[195, 169, 10]]
    np.save(tmp_path / "a.npy", np.arange(1, 6, dtype=np.uint16))
    assert encoded(tmp_path, "a.npy", (tmp_path / "a.npy").read_bytes()) == {
        "input_ids": [[1, 2, 3], [4, 5, 0]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
    }


@pytest.mark.usefixtures("words")
def test_the_command_in_a_refusal_makes_what_muster_train_takes(tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    text, ids = tmp_path / "it's data.jsonl", tmp_path / "ids"
    text.write_text(JSON_LINES)
    train = [BIN / "muster-train", "--model", tmp_path, "--metrics", tmp_path / "metrics", "--data"]
    refusal = subprocess.run([*train, text], capture_output=True, text=True, timeout=60).stderr
    command = shlex.split(refusal.partition("scripts/tokens")[2])
    assert tokens.main([*command, "--output", str(ids)]) == 0
    run("env", "MUSTER_CPU=true", *train, ids)
    expected = loss_of(load_strictly(tmp_path), load_file(ids)).item()
    assert json.loads((tmp_path / "metrics").read_text())["loss"] == pytest.approx(expected, 1e-5)
    job = Inference(tmp_path, tmp_path, {})
    assert "--no-end" in job.refusal("--input", ids, "--max-new-tokens", 1)
