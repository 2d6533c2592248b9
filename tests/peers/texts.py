"""A small tokenizer with a chat template, and rows as TRL and Transformers would make them."""

import json
import random

import torch
from inference import VOCABULARY, random_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

WORDS = ["one", "two", "three", "café", "the", "cat", "sat", "on", "a", "mat", "."]
TEMPLATE = (
    "{% for turn in messages %}<turn>{{ turn.role }}\n{{ turn.content }}<end>\n{% endfor %}"
    "{{ '<turn>assistant\n' if add_generation_prompt }}"
)


def small_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    letters = "abcdefghijklmnopqrstuvwxyz0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=["<pad>", "<turn>", "<end>"]
    )
    tokenizer.train_from_iterator(
        [" ".join(WORDS * 2), "user\nassistant\nsystem", letters], trainer
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<pad>", chat_template=TEMPLATE
    )


def text_model(folder, kind="llama", **settings):
    model, tokenizer = random_model(kind, **settings), small_tokenizer()
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = 2, 0
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return folder / "model", tokenizer


def sentences(count, seed=0):
    draws = random.Random(seed)
    return [" ".join(draws.choices(WORDS, k=draws.randint(1, 4))) for _ in range(count)]


def chats(count):
    """Every other one has two exchanges."""
    texts = iter(sentences(4 * count))
    roles = ["user", "assistant"]
    return [
        [{"role": role, "content": next(texts)} for role in roles * (1 + i % 2)]
        for i in range(count)
    ]


def write_lines(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def chat_row(tokenizer, chat):
    """By Transformers' own marks for the assistant's text."""
    said = "{{ turn.content }}<end>\n"
    marked = "{% if turn.role == 'assistant' %}{% generation %}" + said + "{% endgeneration %}"
    marked += "{% else %}" + said + "{% endif %}"
    row = tokenizer.apply_chat_template(
        chat, chat_template=TEMPLATE.replace(said, marked), return_assistant_tokens_mask=True
    )
    pairs = zip(row["input_ids"], row["assistant_masks"], strict=True)
    return row["input_ids"], [token if counts else -100 for token, counts in pairs]


def padded_batches(rows, size):
    """Of rows that are each some ids and their labels."""

    def pad(lists, filler):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, lists)), True, filler)

    for first in range(0, len(rows), size):
        ids, labels = zip(*rows[first : first + size], strict=True)
        mask = pad([[1] * len(row) for row in ids], 0)
        yield {"input_ids": pad(ids, 0), "attention_mask": mask, "labels": pad(labels, -100)}
