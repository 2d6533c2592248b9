"""Turns text into token ids and back, with the tokenizer in a Hugging Face model folder."""

import argparse
import io
import json
import sys
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file
from text_files import Chat, Example, read_examples, unpack

IGNORED_LABEL = -100
BYTE_VALUES = 256
TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model", "spiece.model")
#: muster-infer does not take the rows of such a file for prompts.
ENDED = {"texts": "ended"}

Tensors = dict[str, NDArray[np.int64]]


@dataclass
class Row:
    place: str
    ids: list[int]
    labels: list[int] | None = None


class ByteTokenizer:
    """For a byte-level model, with what is used here of a tokenizer of Transformers."""

    chat_template = None
    pad_token_id = 0

    def __init__(self, config: dict[str, Any]) -> None:
        end = config.get("eos_token_id")
        is_token = isinstance(end, int) and 0 <= end < config.get("vocab_size", BYTE_VALUES)
        self.eos_token_id = end if is_token else ord("\n")

    def __call__(self, texts: Sequence[str], **_: Any) -> dict[str, list[list[int]]]:
        return {"input_ids": [list(text.encode()) for text in texts]}

    def batch_decode(self, rows: NDArray[np.int64], **_: Any) -> list[str]:
        kept = ([value for value in row.tolist() if 0 < value < BYTE_VALUES] for row in rows)
        return [bytes(row).decode(errors="replace") for row in kept]


def read_config(folder: Path) -> dict[str, Any]:
    """Empty for a folder that has only a tokenizer."""
    file = folder / "config.json"
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file} is no config: {error}") from error


def has_encoder(config: dict[str, Any]) -> bool:
    return bool(config.get("is_encoder_decoder", config.get("model_type") == "t5"))


def load_tokenizer(folder: Path) -> Any:
    # Transformers would look for a mistyped folder on the hub, and make up an empty vocabulary.
    if not any((folder / name).is_file() for name in TOKENIZER_FILES):
        config = read_config(folder)
        if config.get("byte_level") is True or config.get("vocab_size") == BYTE_VALUES:
            return ByteTokenizer(config)
        raise ValueError(
            f"{folder} has no tokenizer: none of {', '.join(TOKENIZER_FILES)}. If its tokens are "
            'bytes, add "byte_level": true to its config.json'
        )
    from transformers import AutoTokenizer  # It takes seconds, which --help should not.

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


class Encoder:
    def __init__(self, model: Path, *, as_chat: bool, ends: bool) -> None:
        self.model, self.as_chat, self.ends = model, as_chat, ends
        self.tokenizer = load_tokenizer(model)
        config = read_config(model)
        # A tokenizer alone does not tell.
        self.has_encoder = has_encoder(config) if config else None
        self.end: int | None = self.tokenizer.eos_token_id
        if self.end is None and isinstance(config.get("eos_token_id"), int):
            self.end = config["eos_token_id"]
        if self.end is None and ends:
            raise ValueError(f"{model} has no end-of-text token; give --no-end")

    def padding(self) -> int:
        known = (self.tokenizer.pad_token_id, self.end, 0)
        return next(token for token in known if token is not None)

    def ids_of(self, text: str, *, with_special_tokens: bool = True) -> list[int]:
        rows = self.tokenizer([text], add_special_tokens=with_special_tokens, verbose=False)
        return list(rows["input_ids"][0])

    def ended(self, ids: list[int]) -> list[int]:
        is_open = self.ends and ids[-1:] != [self.end]
        return [*ids, self.end] if is_open and self.end is not None else ids

    def chat_ids(self, example: Example, chat: Chat, *, is_prompt: bool) -> list[int]:
        if self.tokenizer.chat_template is None:
            raise ValueError(f"{self.model} has no chat template, so give it plain texts")
        from jinja2 import TemplateError

        try:
            text = self.tokenizer.apply_chat_template(
                chat, tools=example.tools, add_generation_prompt=is_prompt, tokenize=False
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"{example.place} does not fit the chat template: {error}") from error
        return self.ids_of(text, with_special_tokens=False)

    def encode(self, example: Example) -> Row:
        place, text, completion = example.place, example.text, example.completion
        if isinstance(text, str) and not self.as_chat:
            if completion is None:
                return Row(place, self.ended(self.ids_of(text)))
            prompt = self.ids_of(text)
        else:
            chat = [{"role": "user", "content": text}] if isinstance(text, str) else text
            is_prompt = not self.ends or completion is not None
            prompt = self.chat_ids(example, chat, is_prompt=is_prompt)
        if completion is None:  # The template has ended it.
            return Row(place, prompt)
        if self.has_encoder is not False:
            return Row(place, prompt, self.ended(self.ids_of(completion)))
        if not self.ends:
            return Row(place, prompt)
        return self.joined(example, prompt, completion)

    def joined(self, example: Example, prompt: list[int], completion: str) -> Row:
        """Only the completion's tokens have labels."""
        if isinstance(example.text, str) and not self.as_chat:
            ids = self.ended(self.ids_of(example.text + completion))
        else:
            turns = (("user", example.text), ("assistant", completion))
            chat = [{"role": role, "content": content} for role, content in turns]
            ids = self.chat_ids(example, chat, is_prompt=False)
        # A token may span the two, as a space does with the word after it.
        pairs = enumerate(zip(prompt, ids, strict=False))
        shared = next((i for i, (one, other) in pairs if one != other), min(len(prompt), len(ids)))
        return Row(example.place, ids, [IGNORED_LABEL] * shared + ids[shared:])


def cut(row: Row, length: int) -> list[Row]:
    if row.labels is None:
        starts = range(0, len(row.ids), length)
        return [Row(row.place, row.ids[start : start + length]) for start in starts]
    if (longest := max(len(row.ids), len(row.labels))) > length:
        raise ValueError(
            f"{row.place} has {longest} tokens, and a prompt cannot be cut from its completion; "
            "shorten it, or raise --seq-len"
        )
    return [row]


def padded(rows: Sequence[Sequence[int]], filler: int, side: str) -> NDArray[np.int64]:
    table = np.full((len(rows), max(map(len, rows))), filler, np.int64)
    for line, row in zip(table, rows, strict=True):
        start = len(line) - len(row) if side == "left" else 0
        line[start : start + len(row)] = row
    return table


def tensors_of(rows: Sequence[Row], encoder: Encoder, side: str) -> Tensors:
    tensors = {
        "input_ids": padded([row.ids for row in rows], encoder.padding(), side),
        "attention_mask": padded([[1] * len(row.ids) for row in rows], 0, side),
    }
    if all(row.labels is None for row in rows):
        return tensors
    labels = [row.ids if row.labels is None else row.labels for row in rows]
    if encoder.has_encoder is not False:
        side = "right"
        if unpaired := [row.place for row in rows if row.labels is None]:
            raise ValueError(f"{unpaired[0]} has no completion, but other rows have")
    return tensors | {"labels": padded(labels, IGNORED_LABEL, side)}


def read_arrays(arguments: argparse.Namespace, content: bytes) -> Tensors:
    """Token ids from NumPy, which need no tokenizer."""
    if arguments.texts or arguments.targets or arguments.chat:
        raise ValueError(f"{arguments.file} holds ids, so it takes no texts, --targets or --chat")
    loaded = np.load(io.BytesIO(content), allow_pickle=False)
    arrays = {"input_ids": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    if len(arrays) == 1:
        arrays = {"input_ids": arrays.popitem()[1]}
    for name, array in arrays.items():
        if array.dtype.kind not in "iub" or array.ndim not in (1, 2) or array.size == 0:
            raise ValueError(
                f"{name} in {arguments.file} is {array.dtype} {list(array.shape)}, but must hold "
                "whole numbers, as [rows, length] or [length]"
            )
    if list(arrays) != ["input_ids"] or (arrays["input_ids"].ndim == 2 and not arguments.seq_len):
        if arguments.seq_len:
            raise ValueError(f"--seq-len cannot cut the several arrays of {arguments.file}")
        return {name: np.ascontiguousarray(array, np.int64) for name, array in arrays.items()}
    config = read_config(arguments.model)
    length = arguments.seq_len or config.get("max_position_embeddings", config.get("n_positions"))
    if not length:
        raise ValueError(f"{arguments.file} is one long row; give --seq-len to cut it")
    whole = np.atleast_2d(arrays["input_ids"])
    rows = [row[start : start + length] for row in whole for start in range(0, len(row), length)]
    mask = padded([[1] * len(row) for row in rows], 0, "right")
    return {"input_ids": padded(rows, 0, "right"), "attention_mask": mask}


def add_targets(examples: Sequence[Example], arguments: argparse.Namespace) -> None:
    config = read_config(arguments.model)
    if config and not has_encoder(config):
        raise ValueError(
            f"--targets is for a model with an encoder, and {arguments.model} has none; "
            "give --file the columns prompt and completion"
        )
    file = arguments.targets
    targets = read_examples(
        file, unpack(file), form=arguments.format, encoding=arguments.encoding, columns=()
    )
    if len(targets) != len(examples):
        raise ValueError(f"there are {len(examples)} texts, but {len(targets)} targets")

    def line_of(example: Example) -> str:
        return example.place.rpartition(", ")[2]

    are_parallel = line_of(examples[-1]) == line_of(targets[-1])
    for example, target in zip(examples, targets, strict=True):
        if are_parallel and line_of(example) != line_of(target):
            raise ValueError(
                f"{example.place} would be paired with {target.place}; a line is blank in only one"
            )
        if not isinstance(target.text, str) or example.completion or target.completion:
            raise ValueError(f"{example.place} and {target.place} must each be one text")
        example.completion = target.text


def encode(arguments: argparse.Namespace) -> None:
    file, output = arguments.file, arguments.output
    if arguments.seq_len is not None and arguments.seq_len < 2:
        raise ValueError("--seq-len must be 2 or more")
    if len(arguments.column) > 2:
        raise ValueError("give --column once for a text, or twice for a prompt and its completion")
    if output.exists() and any(
        given and output.samefile(given) for given in (file, arguments.targets)
    ):
        raise ValueError(f"--output would overwrite {output}; name another file")
    content = unpack(file) if file else b""
    if content.startswith(b"\x93NUMPY") or (file and file.suffix.lower() == ".npz"):
        save_file(read_arrays(arguments, content), output)
        return
    examples = [Example(f"argument {i}", text) for i, text in enumerate(arguments.texts, 1)]
    if file:
        how = {"form": arguments.format, "encoding": arguments.encoding}
        examples += read_examples(file, content, **how, columns=arguments.column)
    if not examples:
        raise ValueError("there is no text; give some as arguments, or with --file")
    if arguments.targets:
        add_targets(examples, arguments)
    ends = arguments.end
    if ends is None:
        has_answers = any(example.completion is not None for example in examples)
        ends = bool(file) and arguments.pad == "right" and (has_answers or not arguments.chat)
    encoder = Encoder(arguments.model, as_chat=arguments.chat, ends=ends)
    rows = [encoder.encode(example) for example in examples]
    if arguments.seq_len:
        rows = [part for row in rows for part in cut(row, arguments.seq_len)]
    save_file(tensors_of(rows, encoder, arguments.pad), output, ENDED if ends else None)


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
    encoder.add_argument(
        "--file", type=Path, help="more rows: lines of text, JSON Lines, JSON, CSV, or NumPy's ids"
    )
    encoder.add_argument("--output", type=Path, required=True, help="a safetensors file")
    encoder.add_argument(
        "--column",
        action="append",
        default=[],
        help="the column with the text; twice, those with the prompt and the completion",
    )
    encoder.add_argument("--format", choices=("text", "json", "csv"), help="if its name misleads")
    encoder.add_argument("--encoding", help="of the files; by default UTF-8 or UTF-16")
    encoder.add_argument(
        "--end",
        action=argparse.BooleanOptionalAction,
        help="end each text with the end-of-text token, as training needs and prompts must not; "
        "by default with --file, unless --chat or --pad left asks for prompts",
    )
    encoder.add_argument("--seq-len", "--seq_len", type=int, help="cut longer texts into rows")
    encoder.add_argument("--pad", choices=("left", "right"), default="right")
    encoder.add_argument("--chat", action="store_true", help="make each text a user's message")
    encoder.add_argument("--targets", type=Path, help="a text for each row, as T5's labels")
    decoder.add_argument("file", type=Path, help="a safetensors file with sequences or input_ids")
    arguments = parser.parse_args(words)
    try:
        arguments.run(arguments)
    except (OSError, ValueError, LookupError, SafetensorError, zipfile.BadZipFile) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
