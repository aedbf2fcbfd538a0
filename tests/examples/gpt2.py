"""Writes small GPT-2 checkpoints with random weights, and computes reference logits.

Run this file to record the logits of `transformers` in `data/gpt2_logits.json`.
"""

import json
import math
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

RECORD_PATH = Path(__file__).parents[1] / "data/gpt2_logits.json"
PROMPT, PUBLISHED_MODEL = "The quick brown fox jumps", "distilbert/distilgpt2"
CONFIG = {
    "model_type": "gpt2",
    "vocab_size": 256,
    "n_positions": 32,
    "n_embd": 16,
    "n_head": 2,
    "n_layer": 1,
    "layer_norm_epsilon": 1e-5,
}
ACTIVATIONS = {
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / np.sqrt(2))),
    "gelu_new": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "tanh": np.tanh,
}


def save_small_model(directory, **config_overrides):
    """Writes a GPT-2 config, random weights and a tokenizer, and returns `directory`."""
    config = CONFIG | config_overrides
    mlp_width = config.get("n_inner", 64)
    block_shapes = {
        "ln_1": (16,),
        "ln_2": (16,),
        "attn.c_attn": (16, 48),
        "attn.c_proj": (16, 16),
        "mlp.c_fc": (16, mlp_width),
        "mlp.c_proj": (mlp_width, 16),
    }
    shapes = {"wte": (256, 16), "wpe": (32, 16), "ln_f": (16,)}
    for index in range(config["n_layer"]):
        shapes |= {f"h.{index}.{name}": shape for name, shape in block_shapes.items()}
    if not config.get("tie_word_embeddings", True):
        shapes["lm_head"] = (256, 16)
    rng, weights = np.random.RandomState(0), {}
    for name, shape in shapes.items():
        # The only weights with one axis are layer norm scales, which should be near 1.
        mean = 1.0 if len(shape) == 1 else 0.0
        weights[f"{name}.weight"] = np.float32(rng.normal(mean, 0.3, shape))
        if name not in ("wte", "wpe", "lm_head"):
            weights[f"{name}.bias"] = np.float32(rng.normal(0, 0.3, shape[-1]))
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    (directory / "config.json").write_text(json.dumps(config))
    save_tokenizer(directory)
    return directory


def save_tokenizer(directory, **overrides):
    """Writes a tokenizer with one token for each byte, and returns the file's path."""
    # GPT-2's vocabulary represents each of the 256 bytes by one of these characters.
    characters = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    vocabulary = {character: index for index, character in enumerate(characters)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {
            "type": "ByteLevel",
            "add_prefix_space": False,
            "trim_offsets": True,
        },
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer | overrides))
    return directory / "tokenizer.json"


def compute_numpy_logits(directory, tokens):
    """Returns the float64 logits of the model in `directory` for one list of tokens."""
    config = json.loads((directory / "config.json").read_text())
    weights = load_file(directory / "model.safetensors")
    weights = {name: np.float64(weight) for name, weight in weights.items()}

    def apply_norm(name, x):
        variance = x.var(-1, keepdims=True) + config["layer_norm_epsilon"]
        normalized = (x - x.mean(-1, keepdims=True)) / np.sqrt(variance)
        return normalized * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def apply_linear(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    activation = ACTIVATIONS[config.get("activation_function", "gelu_new")]
    head_count = config.get("num_attention_heads", config["n_head"])
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for index in range(config["n_layer"]):
        qkv = apply_linear(f"h.{index}.attn.c_attn", apply_norm(f"h.{index}.ln_1", x))
        query, key, value = qkv.reshape(len(tokens), 3, head_count, -1).transpose(
            1, 2, 0, 3
        )
        scores = query @ key.mT
        if config.get("scale_attn_weights", True):
            scores /= np.sqrt(key.shape[-1])
        if config.get("scale_attn_by_inverse_layer_idx"):
            scores /= index + 1
        attention = np.tril(np.exp(scores))
        attended = (attention / attention.sum(-1, keepdims=True)) @ value
        x += apply_linear(f"h.{index}.attn.c_proj", np.hstack(attended))
        hidden = apply_linear(f"h.{index}.mlp.c_fc", apply_norm(f"h.{index}.ln_2", x))
        x += apply_linear(f"h.{index}.mlp.c_proj", activation(hidden))
    return apply_norm("ln_f", x) @ weights.get("lm_head.weight", weights["wte.weight"]).T


def subsample_logits(logits):
    """Returns 4 or 5 evenly spaced columns of `logits`, to keep the JSON file small."""
    return np.asarray(logits, np.float64)[:, :: logits.shape[-1] // 4]


def compute_transformers_logits(name):
    from transformers import AutoTokenizer, GPT2LMHeadModel

    tokens = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids
    return GPT2LMHeadModel.from_pretrained(name).double()(tokens).logits.detach()[0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        names = {"small": save_small_model(Path(directory)), "published": PUBLISHED_MODEL}
        record = {
            key: subsample_logits(compute_transformers_logits(name)).round(5).tolist()
            for key, name in names.items()
        }
    RECORD_PATH.write_text(json.dumps(record) + "\n")
