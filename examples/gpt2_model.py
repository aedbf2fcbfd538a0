"""Implements GPT-2 in Flax NNX, and loads its weights from `transformers` checkpoints.

The model accepts packed input, in which one row holds several examples.
"""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import snapshot_download
from safetensors.flax import load_file

MODEL_FILES = ["config.json", "model.safetensors", "tokenizer.json"]
ACTIVATIONS = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_fast": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "tanh": jnp.tanh,
}
# Maps alternative keys that `transformers` accepts in config.json to GPT-2's own keys.
FIELD_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
# These keys of config.json enable cross-attention, custom code, pruning or quantization,
# which this model does not implement.
UNSUPPORTED_FIELDS = [
    "add_cross_attention",
    "auto_map",
    "pruned_heads",
    "quantization_config",
]


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of config.json that this example uses, with `transformers`' defaults."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True
    eos_token_id: int | None = 50256

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Reads config.json. Raises ValueError if `GPT2` cannot represent the model."""
        fields = json.loads(path.read_bytes())
        if (model_type := fields.get("model_type")) != "gpt2":
            raise ValueError(f"{path}: model_type must be 'gpt2', got {model_type!r}.")
        for name in UNSUPPORTED_FIELDS:
            if fields.get(name):
                raise ValueError(f"{path}: {name}={fields[name]!r} is not supported.")
        fields |= {name: fields[x] for x, name in FIELD_ALIASES.items() if x in fields}
        names = {field.name for field in dataclasses.fields(cls)}
        config = cls(**{name: fields[name] for name in names & fields.keys()})
        if config.activation_function not in ACTIVATIONS:
            raise ValueError(
                f"{path}: activation_function must be one of {list(ACTIVATIONS)}, got "
                f"{config.activation_function!r}."
            )
        return config

    @property
    def end_token(self) -> int | None:
        """The id of the end-of-text token, or None if the vocabulary does not have it."""
        return self.eos_token_id if self.eos_token_id in range(self.vocab_size) else None


class Block(nnx.Module):
    def __init__(
        self, config: Config, index: int, create_linear: Callable, create_norm: Callable
    ) -> None:
        width, mlp_width = config.n_embd, config.n_inner or 4 * config.n_embd
        self.head_count, self.activation = config.n_head, config.activation_function
        self.score_scale = (
            (width // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
        )
        if config.scale_attn_by_inverse_layer_idx:
            self.score_scale /= index + 1
        self.ln_1, self.ln_2 = create_norm(), create_norm()
        self.attn = nnx.Dict(
            c_attn=create_linear(width, 3 * width), c_proj=create_linear(width, width)
        )
        self.mlp = nnx.Dict(
            c_fc=create_linear(width, mlp_width), c_proj=create_linear(mlp_width, width)
        )

    def __call__(self, x: jax.Array, attention_mask: jax.Array) -> jax.Array:
        qkv = self.attn.c_attn(self.ln_1(x)).reshape(*x.shape[:2], 3, self.head_count, -1)
        # Attention runs in float32, because its scores can overflow float16.
        attended = jax.nn.dot_product_attention(
            *jnp.unstack(qkv.astype(jnp.float32), axis=2),
            mask=attention_mask,
            scale=self.score_scale,
            is_causal=True,
        )
        x += self.attn.c_proj(attended.reshape(x.shape).astype(x.dtype))
        hidden = ACTIVATIONS[self.activation](self.mlp.c_fc(self.ln_2(x)))
        return x + self.mlp.c_proj(hidden)


class GPT2(nnx.Module):
    """GPT-2 without dropout. Its submodules are named like the weights in a checkpoint."""

    def __init__(self, config: Config, dtype: str, lora_rank: int, rngs: nnx.Rngs) -> None:
        width, options = config.n_embd, {"param_dtype": jnp.dtype(dtype), "rngs": rngs}

        def create_linear(*sizes: int) -> nnx.Linear:
            if not lora_rank:
                return nnx.Linear(*sizes, **options)
            return nnx.LoRALinear(
                *sizes, lora_rank=lora_rank, lora_param_dtype=jnp.dtype(dtype), **options
            )

        def create_norm() -> nnx.LayerNorm:
            return nnx.LayerNorm(width, epsilon=config.layer_norm_epsilon, **options)

        self.config = config
        self.wte = nnx.Embed(config.vocab_size, width, **options)
        self.wpe = nnx.Embed(config.n_positions, width, **options)
        self.h = nnx.List(
            Block(config, index, create_linear, create_norm)
            for index in range(config.n_layer)
        )
        self.ln_f = create_norm()
        if not config.tie_word_embeddings:
            self.lm_head = nnx.Embed(config.vocab_size, width, **options)

    def __call__(
        self, tokens: jax.Array, segment_ids: jax.Array, positions: jax.Array
    ) -> jax.Array:
        """Returns float32 logits. Each argument has the shape `[rows, length]`.

        A token attends only to itself and to earlier tokens with the same segment id.
        """
        attention_mask = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
        x = self.wte(tokens) + self.wpe(positions)
        for block in self.h:
            x = block(x, attention_mask)
        head = self.wte if self.config.tie_word_embeddings else self.lm_head
        # The logits are computed in float32, because GPT-2's logits are near -100, where
        # consecutive bfloat16 values differ by 0.5.
        return jnp.dot(self.ln_f(x), head.embedding.T, preferred_element_type="float32")


def locate_model(name: str) -> Path:
    """Returns the directory that contains the files of the model `name`.

    `name` is a local directory, or else a Hugging Face Hub repository, which is downloaded.
    """
    if Path(name).is_dir():
        return Path(name)
    return Path(snapshot_download(name, allow_patterns=MODEL_FILES))


def load_model(directory: Path, dtype: str, lora_rank: int = 0) -> GPT2:
    """Loads a pretrained GPT-2. Raises ValueError if its weights and config disagree."""
    config, path = (
        Config.from_file(directory / "config.json"),
        directory / "model.safetensors",
    )
    weights = {
        name.removeprefix("transformer."): weight
        for name, weight in load_file(path).items()
        # Some checkpoints store constants for the causal mask under these names. They are
        # not parameters, so they are dropped.
        if not name.endswith((".attn.bias", ".attn.masked_bias"))
    }
    if config.tie_word_embeddings and "lm_head.weight" in weights:
        head = weights.pop("lm_head.weight")
        if not np.array_equal(head, weights.setdefault("wte.weight", head)):
            raise ValueError(
                f"{path}: lm_head.weight differs from wte.weight. Set tie_word_embeddings "
                "to false in config.json."
            )
    model = GPT2(config, dtype, lora_rank, nnx.Rngs(0))
    for (*module, kind), param in nnx.to_flat_state(
        nnx.state(model, nnx.Not(nnx.LoRAParam))
    ):
        name = ".".join(map(str, [*module, "bias" if kind == "bias" else "weight"]))
        weight = weights.pop(name, None)
        if weight is None or weight.shape != param.shape:
            raise ValueError(
                f"{path}: config.json requires {name} with shape {param.shape}, got "
                f"{'no such weight' if weight is None else weight.shape}."
            )
        param[...] = weight.astype(dtype)
    if weights:
        raise ValueError(f"{path}: config.json does not describe {sorted(weights)[:4]}.")
    return model
