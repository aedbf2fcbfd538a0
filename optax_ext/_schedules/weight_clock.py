"""A schedule that counts tokens or examples instead of steps."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_ext._schedules.combinators import Child, convert_child
from optax_ext._utils import validation
from optax_ext._utils.counters import CompensatedSum


class WeightClockState(NamedTuple):
    """State of `on_weight`, which holds the sum of `weight` over all earlier steps."""

    weight_seen: CompensatedSum

    def after_skip(self, *, weight: Any = None, **extra_args: Any) -> "WeightClockState":
        """Returns the state with one step's `weight`, such as its token count, added.

        This is called when a step is skipped, and `on_weight.update` also calls it for
        every other step.
        """
        if weight is None:
            raise ValueError(
                "on_weight needs each step's weight: call "
                "update(grads, state, params, weight=number_of_tokens)."
            )
        weight = validation.check_scalar("weight", weight, jnp.float32)
        valid_weight = jnp.where(jnp.isfinite(weight) & (weight > 0), weight, 0)
        return WeightClockState(self.weight_seen.add_value(valid_weight))


@dataclasses.dataclass(frozen=True)
class on_weight:
    """Evaluates `schedule` at the number of tokens or examples seen, instead of steps.

    It works only as an argument of `optax.inject_hyperparams`. Pass each batch's number of
    tokens or examples to `update` as `weight=`. `schedule` is evaluated at the sum of all
    earlier weights, rounded to float32, so it is unaffected by changes of the batch size.
    Inside `accumulate`, each optimizer step adds the total weight of its micro-batches. A
    negative or non-finite weight adds nothing.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> warmup = ox.on_weight(ox.linear(0.0, 1.0, 1_000_000))
        >>> tx = optax.inject_hyperparams(optax.sgd)(warmup)
        >>> params = jnp.ones(1)
        >>> state = tx.init(params)
        >>> for tokens in [250_000, 4096]:
        ...     _, state = tx.update(params, state, params, weight=tokens)
        >>> print(ox.metrics(state)["hyperparams/learning_rate"])
        0.25
    """

    schedule: Child

    def __post_init__(self) -> None:
        object.__setattr__(self, "schedule", convert_child("schedule", self.schedule))

    def init(self) -> WeightClockState:
        return WeightClockState(CompensatedSum.create_zero())

    def update(self, state: WeightClockState, **extra_args: Any) -> WeightClockState:
        return state.after_skip(**extra_args)

    def __call__(self, state: WeightClockState, **extra_args: Any) -> jax.Array:
        if not isinstance(state, WeightClockState):
            raise ValueError(
                "on_weight keeps state, so it works only through optax.inject_hyperparams: "
                "write optax.inject_hyperparams(optax.adam)(ox.on_weight(schedule))."
            )
        schedule: Any = self.schedule
        return jnp.asarray(schedule(state.weight_seen.high), float)
