import pytest
import tokens
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


@pytest.fixture
def words(tmp_path):
    vocabulary = models.WordLevel({"<end>": 0, "one": 1, "two": 2, "café": 3, "?": 4}, "?")
    tokenizer = Tokenizer(vocabulary)
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    wrapped.chat_template = "two {{ messages[0].content }} ?"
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
