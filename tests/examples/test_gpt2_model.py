import json
import os

import numpy as np
import pytest

gpt2_model = pytest.importorskip("examples.gpt2_model", exc_type=ImportError)
gpt2_data = pytest.importorskip("examples.gpt2_data", exc_type=ImportError)
gpt2 = pytest.importorskip("tests.examples.gpt2", exc_type=ImportError)
pytestmark = pytest.mark.examples

RECORDED_LOGITS = json.loads(gpt2.RECORD_PATH.read_text())
apply_model = gpt2_model.nnx.jit(gpt2_model.GPT2.__call__)


def compute_prompt_logits(directory, lora_rank=0):
    """Returns the tokens of `gpt2.PROMPT`, and the model's logits for them."""
    model = gpt2_model.load_model(directory, "float32", lora_rank)
    encode_text = gpt2_data.load_encoder(
        directory / "tokenizer.json", model.config.vocab_size
    )
    tokens = np.array([encode_text(gpt2.PROMPT)])
    logits = apply_model(model, tokens, np.ones_like(tokens), np.arange(tokens.size)[None])
    return tokens[0], logits[0]


def test_model_and_numpy_reference_match_transformers(tmp_path):
    tokens, logits = compute_prompt_logits(gpt2.save_small_model(tmp_path), lora_rank=2)
    for actual in logits, gpt2.compute_numpy_logits(tmp_path, tokens):
        np.testing.assert_allclose(
            gpt2.subsample_logits(actual), RECORDED_LOGITS["small"], atol=1e-4
        )


@pytest.mark.skipif("DOWNLOAD_MODELS" not in os.environ, reason="It downloads 350 MB.")
def test_published_model_matches_transformers():
    _, logits = compute_prompt_logits(gpt2_model.locate_model(gpt2.PUBLISHED_MODEL))
    np.testing.assert_allclose(
        gpt2.subsample_logits(logits), RECORDED_LOGITS["published"], atol=1e-3
    )


@pytest.mark.parametrize(
    "overrides",
    [
        {"activation_function": "gelu", "scale_attn_weights": False},
        {
            "activation_function": "relu",
            "scale_attn_by_inverse_layer_idx": True,
            "n_layer": 2,
        },
        {"activation_function": "silu", "tie_word_embeddings": False, "n_inner": 24},
        {
            "activation_function": "tanh",
            "num_attention_heads": 4,
            "layer_norm_epsilon": 0.1,
        },
    ],
    ids=lambda overrides: "-".join(overrides),
)
def test_non_default_config_matches_numpy_reference(tmp_path, overrides):
    tokens, logits = compute_prompt_logits(gpt2.save_small_model(tmp_path, **overrides))
    np.testing.assert_allclose(
        logits, gpt2.compute_numpy_logits(tmp_path, tokens), atol=1e-4
    )


@pytest.mark.parametrize(
    ("weights_config", "file_config", "message"),
    [
        ({}, {"model_type": "llama"}, "model_type must be 'gpt2', got 'llama'"),
        ({}, {"activation_function": "mish"}, "activation_function must be one of"),
        ({}, {"add_cross_attention": True}, "add_cross_attention=True is not supported"),
        ({}, {"pruned_heads": {"0": [1]}}, "pruned_heads=.* is not supported"),
        ({}, {"tie_word_embeddings": False}, "requires lm_head.weight .* no such weight"),
        ({"tie_word_embeddings": False}, {}, "lm_head.weight differs from wte.weight"),
        (
            {"n_inner": 24},
            {},
            r"requires h.0.mlp.c_fc.bias with shape \(64,\), got \(24,\)",
        ),
        ({"n_layer": 2}, {}, "does not describe .*h.1"),
    ],
)
def test_unsupported_or_inconsistent_model_raises(
    tmp_path, weights_config, file_config, message
):
    gpt2.save_small_model(tmp_path, **weights_config)
    (tmp_path / "config.json").write_text(json.dumps(gpt2.CONFIG | file_config))
    with pytest.raises(ValueError, match=message):
        gpt2_model.load_model(tmp_path, "float32")


def test_prefixed_weights_with_mask_constants_and_tied_head_load(tmp_path):
    _, expected = compute_prompt_logits(gpt2.save_small_model(tmp_path))
    weights = gpt2.load_file(tmp_path / "model.safetensors")
    weights["h.0.attn.bias"] = np.tri(32, dtype=np.float32)
    stored = {f"transformer.{name}": weight for name, weight in weights.items()}
    stored["lm_head.weight"] = weights["wte.weight"]
    gpt2.save_file(stored, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(compute_prompt_logits(tmp_path)[1], expected)
