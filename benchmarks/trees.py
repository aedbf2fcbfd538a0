"""Random parameters and gradients with the shapes of typical models."""

import functools
import math
from typing import Any, NamedTuple

import jax


def get_transformer_shapes(
    width: int, layer_count: int, vocabulary_size: int, stacked: bool = False
) -> dict[str, Any]:
    """Returns a pytree with the shape of each parameter of a transformer.

    If `stacked` is true, all layers share one set of arrays, whose first axis has the size
    `layer_count`.
    """

    def get_shape(*shape: int) -> tuple[int, ...]:
        return (layer_count, *shape) if stacked else shape

    def get_dense_shapes(input_size: int, output_size: int) -> dict[str, Any]:
        return {
            "kernel": get_shape(input_size, output_size),
            "bias": get_shape(output_size),
        }

    block = {
        "qkv": get_dense_shapes(width, 3 * width),
        "out": get_dense_shapes(width, width),
        "up": get_dense_shapes(width, 4 * width),
        "down": get_dense_shapes(4 * width, width),
        "norms": [get_shape(width), get_shape(width)],
    }
    blocks = block if stacked else [block] * layer_count
    return {"embed": (vocabulary_size, width), "blocks": blocks}


SHAPES = {
    "tree": get_transformer_shapes(512, 6, 8192),  # 23M elements in 61 leaves
    "small": get_transformer_shapes(64, 48, 512),  # 2.4M elements in 481 leaves
    "tiny": [(16, 16), (16,), (32, 8), (8,)] * 500,  # 0.3M elements in 2,000 leaves
    "huge": [(25_000_000,)],
    "stacked": get_transformer_shapes(512, 6, 8192, stacked=True),
    "odd": [(50_257, 767), (767,), (3, 5, 7), ()],
    "wide": get_transformer_shapes(4096, 1, 32768),  # 336M elements in 11 leaves
    "large": get_transformer_shapes(2048, 18, 50257),  # 1.0B elements in 181 leaves
    "gpt2": get_transformer_shapes(768, 12, 50257),  # 124M elements in 121 leaves
    "minimal": [(16, 8)],  # For tests of the benchmark code.
}


def make_random_arrays(shapes: Any, seed: int, std_dev: float, dtype: str) -> Any:
    """Replaces each tuple in `shapes` by a normally distributed array of that shape."""
    leaves, structure = jax.tree.flatten(shapes, lambda x: isinstance(x, tuple))
    return structure.unflatten(
        _sample_normal(seed, index, std_dev, shape, dtype)
        for index, shape in enumerate(leaves)
    )


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _sample_normal(
    seed: int, index: int, std_dev: float, shape: tuple[int, ...], dtype: str
) -> jax.Array:
    key = jax.random.fold_in(jax.random.key(seed), index)
    return (std_dev * jax.random.normal(key, shape)).astype(dtype)


class Tree(NamedTuple):
    """A pytree with the shapes `SHAPES[name]` and the dtype `dtype`."""

    name: str
    dtype: str = "float32"

    def make_arrays(self, seed: int) -> Any:
        return make_random_arrays(SHAPES[self.name], seed, 0.01, self.dtype)

    def make_gradients(self, step_count: int = 1) -> list[Any]:
        """Returns a list of `step_count` random gradients.

        To limit memory use, the list alternates between only two distinct gradients.
        """
        gradients = [self.make_arrays(seed) for seed in (1, 2)[:step_count]]
        return (gradients * step_count)[:step_count]

    @property
    def element_count(self) -> int:
        shapes = jax.tree.leaves(SHAPES[self.name], lambda x: isinstance(x, tuple))
        return sum(map(math.prod, shapes))

    @property
    def tolerance(self) -> float:
        """The accepted relative difference between optax_ext's result and a baseline's.

        It is larger for a half-precision `dtype`, because the baseline then computes its
        sums and stores its state in half precision.
        """
        return 1e-4 if self.dtype == "float32" else 0.1
