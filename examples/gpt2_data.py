"""Reads text, or prompts and completions, into padded rows for next-token prediction."""

import itertools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

MAX_HELD_OUT_COUNT = 32
# Matches the position after a paragraph's last character. GPT-2's tokenizer always starts
# a token there, so encoding the paragraphs separately does not change the tokens.
PARAGRAPH_END = re.compile(r"(?<=\S)(?=[^\S\n]*\n[^\S\n]*\n)")

Encoder = Callable[[str], list[int]]


class Example(NamedTuple):
    """The token ids of one training example.

    The first `context_length` tokens are only context. The loss covers the remaining
    tokens.
    """

    tokens: list[int]
    context_length: int


class Batch(NamedTuple):
    """Padded examples. Each field has the shape `[examples, length]`.

    Attributes:
        inputs: The tokens that the model reads.
        targets: The token that follows each input.
        input_mask: True at every input, and False at padding.
        loss_mask: True where the target counts in the loss.
    """

    inputs: np.ndarray
    targets: np.ndarray
    input_mask: np.ndarray
    loss_mask: np.ndarray


def load_encoder(path: Path, vocab_size: int) -> Encoder:
    """Returns a function that encodes text with the tokenizer.json at `path`."""
    tokenizer = Tokenizer.from_str(read_text(path)).compile()

    def encode_text(text: str) -> list[int]:
        # tokenizer.json can enable truncation, padding and special tokens by default. They
        # are disabled here, because they would remove tokens from `text` or insert tokens
        # into it.
        tokens = tokenizer.encode(
            text, add_special_tokens=False, padding=None, truncation=None
        ).ids
        if max(tokens, default=0) >= vocab_size:
            raise ValueError(
                f"{path} produced the token id {max(tokens)}, but the model's vocab_size "
                f"is {vocab_size}."
            )
        return tokens

    return encode_text


def read_text(path: Path) -> str:
    """Reads a UTF-8 file. Removes any byte-order mark, and converts line ends to LF."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line_number}: invalid UTF-8. Save the file as UTF-8."
        ) from None


def split_text(text: str, encode_text: Encoder, max_length: int) -> list[Example]:
    """Returns an example for each paragraph, or several if it exceeds `max_length` tokens.

    Each example starts with the last token of the previous one as its context. Every token
    of `text` except the first is therefore a target exactly once.
    """
    examples, context = [], []
    for paragraph in PARAGRAPH_END.split(text):
        tokens = context + encode_text(paragraph)
        for start in range(0, len(tokens) - 1, max_length):
            examples.append(Example(tokens[start : start + max_length + 1], 1))
        context = tokens[-1:]
    return examples


def read_completions(
    path: Path, encode_text: Encoder, end_token: int | None, max_length: int
) -> list[Example]:
    """Returns an example for each non-blank line of a JSON Lines file.

    Raises:
        ValueError: If a line is invalid, or needs more than `max_length` positions. The
            message contains the line number.
    """
    examples = []
    # Split only at "\n". `str.splitlines` also splits at characters such as U+2028, which a
    # JSON string can contain.
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            prompt, completion = map(encode_text, parse_record(line))
            examples.append(create_example(prompt, completion, end_token, max_length))
        except ValueError as error:
            raise ValueError(f"{path}, line {line_number}: {error}") from None
    return examples


def parse_record(line: str) -> tuple[str, str]:
    """Returns the prompt and the completion in one line of JSON. Ignores any other keys."""
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"invalid JSON at column {error.colno} ({error.msg}). Each line must contain "
            "one complete JSON object."
        ) from None
    if not isinstance(record, dict):
        raise ValueError(f"expected a JSON object, got {line.strip():.40}")
    for key in ("prompt", "completion"):
        if key not in record:
            raise ValueError(f"the key {key!r} is missing. The keys are {list(record)}.")
        if not isinstance(record[key], str):
            raise ValueError(f"{key!r} must be a string, got {json.dumps(record[key]):.40}")
        if re.search("[\ud800-\udfff]", record[key]):
            raise ValueError(f"{key!r} has an unpaired surrogate, which is not valid text.")
    return record["prompt"], record["completion"]


def create_example(
    prompt: list[int], completion: list[int], end_token: int | None, max_length: int
) -> Example:
    """Returns an `Example` that joins `prompt` and `completion`.

    Only the completion counts in the loss. `end_token` is appended, so that the model
    learns to stop. If `prompt` is empty, `end_token` also serves as the prompt, so that the
    first token of the completion can be predicted.
    """
    separator = [] if end_token is None else [end_token]
    context = prompt or separator
    example = Example(context + completion + separator, max(len(context), 1))
    if len(example.tokens) <= example.context_length:
        raise ValueError("the completion has no token to predict.")
    # The last token is only predicted and is never an input, so it does not count toward
    # `max_length`.
    if (length := len(example.tokens) - 1) > max_length:
        raise ValueError(
            f"the example needs {length} positions, but the limit is {max_length}. Shorten "
            "it, or increase --length if the model's n_positions allows that."
        )
    return example


def partition_examples(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Returns the training examples and the held-out examples.

    About a tenth of the examples are held out, evenly spaced: at least one, and at most
    `MAX_HELD_OUT_COUNT`.
    """
    if len(examples) < 2:
        raise ValueError(f"Expected at least 2 examples in the data, got {len(examples)}.")
    count = np.clip(len(examples) // 10, 1, MAX_HELD_OUT_COUNT)
    is_held_out = np.zeros(len(examples), bool)
    is_held_out[np.arange(1, count + 1) * len(examples) // count - 1] = True
    return (
        list(itertools.compress(examples, ~is_held_out)),
        list(itertools.compress(examples, is_held_out)),
    )


def select_examples(examples: list[Example], step: int, batch_size: int) -> list[Example]:
    """Returns the examples for `step`. Each epoch uses every example once, in a new order.

    The result depends only on the arguments, so a resumed run gets the same batches.
    """
    epochs, offsets = divmod(step * batch_size + np.arange(batch_size), len(examples))
    orders = {x: np.random.default_rng(x).permutation(len(examples)) for x in set(epochs)}
    return [examples[orders[x][offset]] for x, offset in zip(epochs, offsets, strict=True)]


def pad_examples(examples: list[Example], length: int) -> Batch:
    """Returns a `Batch` with one of `examples` in each row, padded to `length`.

    A row's inputs are all tokens but the last, and its targets are all tokens but the
    first.
    """
    shape = len(examples), length
    batch = Batch(*(np.zeros(shape, dtype) for dtype in (np.int32, np.int32, bool, bool)))
    for row, (tokens, context_length) in enumerate(examples):
        end = len(tokens) - 1
        batch.inputs[row, :end], batch.targets[row, :end] = tokens[:-1], tokens[1:]
        batch.input_mask[row, :end] = True
        batch.loss_mask[row, context_length - 1 : end] = True
    return batch
