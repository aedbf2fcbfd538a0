import json

import numpy as np
import pytest

gpt2_data = pytest.importorskip("examples.gpt2_data", exc_type=ImportError)
gpt2 = pytest.importorskip("tests.examples.gpt2", exc_type=ImportError)
pytestmark = pytest.mark.examples

END_TOKEN = 255
VALID_LINE = b'{"prompt": "a", "completion": "b"}'
TRUNCATION = {
    "direction": "Right",
    "max_length": 4,
    "strategy": "LongestFirst",
    "stride": 0,
}
PADDING = {
    "strategy": {"Fixed": 64},
    "direction": "Right",
    "pad_to_multiple_of": None,
    "pad_id": 0,
    "pad_type_id": 0,
    "pad_token": "!",
}


@pytest.fixture
def encode_text(tmp_path):
    return gpt2_data.load_encoder(gpt2.save_tokenizer(tmp_path), 256)


@pytest.fixture
def read_jsonl(tmp_path, encode_text):
    def read_content(content, end_token=END_TOKEN):
        (tmp_path / "data.jsonl").write_bytes(content)
        return gpt2_data.read_completions(
            tmp_path / "data.jsonl", encode_text, end_token, 16
        )

    return read_content


@pytest.mark.parametrize("settings", [{"truncation": TRUNCATION}, {"padding": PADDING}])
def test_stored_truncation_and_padding_are_ignored(tmp_path, encode_text, settings):
    path = gpt2.save_tokenizer(tmp_path, **settings)
    expected = encode_text(gpt2.PROMPT)
    assert (
        gpt2_data.Tokenizer.from_file(str(path)).compile().encode(gpt2.PROMPT).ids
        != expected
    )
    assert gpt2_data.load_encoder(path, 256)(gpt2.PROMPT) == expected


def test_token_outside_the_model_vocabulary_raises(tmp_path):
    with pytest.raises(ValueError, match="token id 89, but the model's vocab_size is 50"):
        gpt2_data.load_encoder(gpt2.save_tokenizer(tmp_path), 50)("z")


@pytest.mark.parametrize("length", [1, 7, 8, 64])
def test_every_text_token_after_the_first_is_a_target_once(encode_text, length):
    text = (
        "A\n\nCafé one.\nSame paragraph. \n \n\nThe last one is the longest of them all.\n"
    )
    examples = gpt2_data.split_text(text, encode_text, length)
    batch = gpt2_data.pad_examples(examples, length)
    assert batch.inputs[batch.input_mask].tolist() == encode_text(text)[:-1]
    assert batch.targets[batch.loss_mask].tolist() == encode_text(text)[1:]
    assert length < 64 or len(examples) == 2


@pytest.mark.parametrize(
    ("prompt", "completion", "end_token", "expected_inputs", "expected_targets"),
    [
        # The characters !, # and $ have the token ids 0, 2 and 3.
        ("!#", "$$", END_TOKEN, [0, 2, 3, 3], [3, 3, END_TOKEN]),
        ("!#", "$$", None, [0, 2, 3], [3, 3]),
        ("", "#$", END_TOKEN, [END_TOKEN, 2, 3], [2, 3, END_TOKEN]),
        ("", "#$", None, [2], [3]),
        ("!", "", END_TOKEN, [0], [END_TOKEN]),
        ("!" * 15, "#", END_TOKEN, [0] * 15 + [2], [2, END_TOKEN]),
    ],
)
def test_loss_covers_only_the_completion(
    read_jsonl, prompt, completion, end_token, expected_inputs, expected_targets
):
    line = json.dumps({"id": 7, "prompt": prompt, "completion": completion})
    batch = gpt2_data.pad_examples(read_jsonl(line.encode(), end_token), 16)
    assert batch.inputs[batch.input_mask].tolist() == expected_inputs
    assert batch.targets[batch.loss_mask].tolist() == expected_targets


def test_byte_order_mark_crlf_and_blank_lines_read_as_a_clean_file(read_jsonl):
    # U+2028 is a line separator for str.splitlines, but not for JSON Lines.
    lines = [VALID_LINE, '{"prompt": "é\u2028", "completion": "\\n"}'.encode()]
    expected = read_jsonl(b"\n".join(lines))
    assert len(expected) == 2
    assert (
        read_jsonl(b"\xef\xbb\xbf" + b"\r\n\r\n \t\r\n".join(lines) + b"\r\n\r\n")
        == expected
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a"}', "the key 'completion' is missing"),
        (b'{"Prompt": "a", "completion": "b"}', r"the key 'prompt' is missing.*\['Prompt'"),
        (b'{"prompt": "a", "completion": 42}', "'completion' must be a string, got 42"),
        (b'{"prompt": null, "completion": "b"}', "'prompt' must be a string, got null"),
        (b'{"prompt": "a", "completion": "b"', "invalid JSON at column 34"),
        (b'["a", "b"]', "expected a JSON object"),
        (b'{"prompt": "caf\xe9", "completion": "b"}', "invalid UTF-8"),
        (b'{"prompt": "\\ud83d", "completion": "b"}', "'prompt' has an unpaired surrogate"),
        (b'{"prompt": "a", "completion": ""}', "the completion has no token"),
        (b'{"prompt": "a", "completion": "%s"}' % (b"b" * 17), "the example needs 17"),
    ],
)
def test_invalid_line_raises_with_its_line_number(read_jsonl, line, message):
    with pytest.raises(ValueError, match=f"data.jsonl, line 3: {message}"):
        read_jsonl(b"\r\n".join([VALID_LINE, b"", line, VALID_LINE]), end_token=None)


@pytest.mark.parametrize(("count", "held_out_count"), [(2, 1), (25, 2), (1000, 32)])
def test_each_example_is_either_trained_on_or_held_out(count, held_out_count):
    training, held_out = gpt2_data.partition_examples(list(range(count)))
    assert len(held_out) == held_out_count
    assert sorted(training + held_out) == list(range(count))


@pytest.mark.parametrize("batch_size", [3, 12])
def test_each_epoch_selects_every_example_once(batch_size):
    batches = [gpt2_data.select_examples(list(range(5)), x, batch_size) for x in range(5)]
    epochs = np.reshape(batches, (batch_size, 5))
    assert (np.sort(epochs) == np.arange(5)).all()
    assert (epochs != epochs[0]).any()
