"""A module and a train state for Flax Linen. They need the `flax` extra."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from optax_ext._segments.api import OnInvalid, Reduction, Values, embedding_bag
from optax_ext._training.apply import apply_gradients
from optax_ext._utils.shards import AxisName
from optax_ext._utils.validation import require_extra

with require_extra("flax"):
    from flax import linen
    from flax.training import train_state

__all__ = ["EmbeddingBag", "TrainState"]

# The name of the variable collection in which Flax's float8 layers store their scales. Its
# "gradient" holds the new values of those variables, which replace the old ones.
_OVERWRITTEN = linen.fp8_ops.OVERWRITE_WITH_GRADIENT


class EmbeddingBag(linen.Embed):
    """A `linen.Embed` that reduces each bag (a list of indices) to one embedding vector.

    It takes the arguments of `linen.Embed`, and stores the same `embedding` table. `dtype`
    is the dtype of the result. The table itself is not cast, so `promote_dtype` is unused.

    Attributes:
        reduction: As in `embedding_bag`.
        padding_index: As in `embedding_bag`.
        on_invalid: As in `embedding_bag`.
        table_axis: As in `embedding_bag`.

    Examples:
        >>> import jax
        >>> from optax_ext.linen import EmbeddingBag
        >>> bag = EmbeddingBag(1000, 16, reduction="mean")
        >>> bags, variables = bag.init_with_output(jax.random.key(0), [7, 3, 999], [1, 2])
        >>> bags.shape
        (2, 16)
    """

    reduction: Reduction = "sum"
    padding_index: int | None = None
    on_invalid: OnInvalid = "error"
    table_axis: AxisName = None

    def __call__(
        self,
        indices: Values,
        lengths: Values | None = None,
        *,
        weights: Values | None = None,
    ) -> jax.Array:
        """Returns one vector per bag of indices. See `embedding_bag` for the arguments."""
        return embedding_bag(
            self.embedding,
            indices,
            lengths,
            self.reduction,
            weights=weights,
            padding_index=self.padding_index,
            on_invalid=self.on_invalid,
            table_axis=self.table_axis,
            dtype=self.dtype,
        )


class TrainState(train_state.TrainState):
    """A Flax `TrainState` that calls `optax_ext.apply_gradients`.

    Unlike Flax's class, it passes extra keyword arguments such as `weight` to the
    optimizer. When `accumulate` only stores a gradient, `params` is neither read nor
    written. The statistics of float8 layers are overwritten as in Flax, unless one of the
    new values is NaN or inf.

    `step` counts calls to `apply_gradients`, so with `accumulate` it counts micro-batches.
    The number of optimizer steps is `accumulation_status(state).step_count`.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> from optax_ext.linen import TrainState
        >>> tx = ox.accumulate(optax.sgd(1.0), steps=2)
        >>> state = TrainState.create(apply_fn=None, params={"w": jnp.zeros(1)}, tx=tx)
        >>> for grad, tokens in [(1.0, 10), (3.0, 100)]:
        ...     state = state.apply_gradients(grads={"w": jnp.array([grad])}, weight=tokens)
        >>> print(state.params["w"].round(3))
        [-2.818]
    """

    def apply_gradients(self, *, grads: Any, **kwargs: Any) -> Self:
        """Makes one update of `params` and `opt_state`, and adds 1 to `step`.

        Args:
            grads: Gradients, in the structure of `params`.
            **kwargs: An argument that names a field replaces that field, as in Flax. Any
                other, such as `weight` or `value`, is passed to `tx.update`.

        Returns:
            The new state.
        """
        fields = {field.name for field in dataclasses.fields(self)}
        extra_args = {key: kwargs.pop(key) for key in list(kwargs) if key not in fields}
        params: Any = self.params
        statistics = {}
        if isinstance(grads, Mapping) and _OVERWRITTEN in grads:
            # Float8 layers compute their scales from a history of absolute maxima. One NaN
            # in it would make every later scale invalid, so non-finite values are rejected.
            leaves = jax.tree.leaves(grads[_OVERWRITTEN])
            is_finite = jnp.array([jnp.isfinite(leaf).all() for leaf in leaves]).all()
            statistics = {
                _OVERWRITTEN: optax.tree.where(
                    is_finite, grads[_OVERWRITTEN], params[_OVERWRITTEN]
                )
            }
            grads, params = grads["params"], params["params"]
        params, state = apply_gradients(
            self.tx, grads, self.opt_state, params, **extra_args
        )
        params = {"params": params, **statistics} if statistics else params
        return self.replace(step=self.step + 1, params=params, opt_state=state, **kwargs)
