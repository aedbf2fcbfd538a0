"""A module, gradients and an optimizer for Flax NNX. They need the `flax` extra."""

from optax_ext._utils.validation import require_extra

with require_extra("flax"):
    from optax_ext.nnx._bag import EmbeddingBag
    from optax_ext.nnx._gradients import accumulated_value_and_grad, sparse_value_and_grad
    from optax_ext.nnx._optimizer import Optimizer

__all__ = [
    "EmbeddingBag",
    "Optimizer",
    "accumulated_value_and_grad",
    "sparse_value_and_grad",
]
