"""`embedding_bag` as an NNX module."""

from typing import Any

import jax
from flax import nnx

from optax_ext._segments.api import OnInvalid, Reduction, Values, embedding_bag
from optax_ext._utils.shards import AxisName


class EmbeddingBag(nnx.Embed):
    """An `nnx.Embed` that reduces each bag (a list of indices) to one embedding vector.

    It takes the arguments of `nnx.Embed`, and stores the same `embedding` table. `dtype` is
    the dtype of the result. The table itself is not cast, so `promote_dtype` is unused.

    Args:
        reduction: As in `embedding_bag`.
        padding_index: As in `embedding_bag`.
        on_invalid: As in `embedding_bag`.
        table_axis: As in `embedding_bag`.

    Examples:
        >>> from flax import nnx
        >>> from optax_ext.nnx import EmbeddingBag
        >>> bag = EmbeddingBag(1000, 16, reduction="mean", rngs=nnx.Rngs(0))
        >>> bag([7, 3, 999], [1, 2]).shape
        (2, 16)
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        reduction: Reduction = "sum",
        padding_index: int | None = None,
        on_invalid: OnInvalid = "error",
        table_axis: AxisName = None,
        **embed_arguments: Any,
    ) -> None:
        super().__init__(num_embeddings, features, **embed_arguments)
        self.reduction = reduction
        self.padding_index = padding_index
        self.on_invalid = on_invalid
        self.table_axis = table_axis

    def __call__(  # type: ignore[override]
        self,
        indices: Values,
        lengths: Values | None = None,
        *,
        weights: Values | None = None,
        out_sharding: Any = None,
    ) -> jax.Array:
        """Returns one vector per bag of indices. See `embedding_bag` for the arguments."""
        bags = embedding_bag(
            self.embedding[...],
            indices,
            lengths,
            self.reduction,
            weights=weights,
            padding_index=self.padding_index,
            on_invalid=self.on_invalid,
            table_axis=self.table_axis,
            dtype=self.dtype,
        )
        return bags if out_sharding is None else jax.sharding.reshard(bags, out_sharding)
