"""Turns text into token ids and back, with the tokenizer in a Hugging Face model folder."""

import argparse
import codecs
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

IGNORED_LABEL = -100
TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model", "spiece.model")


def load_tokenizer(folder: Path) -> Any:
    # Transformers would look for a mistyped folder on the hub, and make up an empty vocabulary.
    if not any((folder / name).is_file() for name in TOKENIZER_FILES):
        raise ValueError(f"{folder} has no tokenizer: none of {', '.join(TOKENIZER_FILES)}")
    from transformers import AutoTokenizer  # It takes seconds, which --help should not.

    return AutoTokenizer.from_pretrained(folder)


def read_lines(file: Path) -> list[str]:
    """Without the blank ones."""
    content = file.read_bytes()
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text (at byte {error.start})") from error
    return [line for line in text.replace("\r", "\n").split("\n") if line.strip()]


def encode(arguments: argparse.Namespace) -> None:
    texts = [*arguments.texts, *(read_lines(arguments.file) if arguments.file else [])]
    if not texts:
        raise ValueError("there is no text; give some as arguments, or with --file")
    tokenizer = load_tokenizer(arguments.model)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if arguments.chat:
        if tokenizer.chat_template is None:
            raise ValueError(f"{arguments.model} has no chat template; leave out --chat")
        chats = [[{"role": "user", "content": text}] for text in texts]
        texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    common = {"padding": True, "return_tensors": "np"}
    rows = tokenizer(
        texts, padding_side=arguments.pad, add_special_tokens=not arguments.chat, **common
    )
    tensors = {name: rows[name].astype("int64") for name in ("input_ids", "attention_mask")}
    if arguments.targets:
        targets = read_lines(arguments.targets)
        if len(targets) != len(texts):
            raise ValueError(f"there are {len(texts)} texts, but {len(targets)} targets")
        labels = tokenizer(text_target=targets, padding_side="right", **common)
        tensors["labels"] = labels["input_ids"].astype("int64")
        tensors["labels"][labels["attention_mask"] == 0] = IGNORED_LABEL
    save_file(tensors, arguments.output)


def decode(arguments: argparse.Namespace) -> None:
    tensors = load_file(arguments.file)
    rows = tensors.get("sequences", tensors.get("input_ids"))
    if rows is None:
        raise ValueError(
            f"{arguments.file} has no sequences or input_ids, only {', '.join(tensors)}; "
            "muster-infer makes tokens with --max-new-tokens"
        )
    for text in load_tokenizer(arguments.model).batch_decode(rows, skip_special_tokens=True):
        print(text)


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="scripts/tokens", description=__doc__)
    commands = parser.add_subparsers(required=True)
    encoder = commands.add_parser("encode", help="write input_ids and attention_mask")
    decoder = commands.add_parser("decode", help="print the text of each row")
    for command, run in ((encoder, encode), (decoder, decode)):
        command.add_argument("--model", type=Path, required=True, help="the model's folder")
        command.set_defaults(run=run)
    encoder.add_argument("texts", nargs="*", help="one row each")
    encoder.add_argument("--file", type=Path, help="more rows, one for each line")
    encoder.add_argument("--output", type=Path, required=True, help="a safetensors file")
    encoder.add_argument("--pad", choices=("left", "right"), default="right")
    encoder.add_argument("--chat", action="store_true", help="make each text a user's message")
    encoder.add_argument("--targets", type=Path, help="a line for each row, as T5's labels")
    decoder.add_argument("file", type=Path, help="a safetensors file with sequences or input_ids")
    arguments = parser.parse_args(words)
    try:
        arguments.run(arguments)
    except (OSError, ValueError, SafetensorError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
