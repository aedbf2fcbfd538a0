"""Defines `ThresholdRule`, and evaluates a threshold that is a rule, schedule or number."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_ext._utils import counters, states, validation


class ThresholdRule(NamedTuple):
    """Computes a threshold from the norms of earlier steps.

    A rule is written for one scalar norm, and per-leaf clipping maps it over the leaves
    with `jax.vmap`. If a norm is zero, NaN or inf, `update` is called with a norm of 0 and
    the state that it returns is discarded, so a rule does not need to handle those cases.

    Attributes:
        init: Takes no argument and returns the initial state, a pytree of arrays.
        update: Takes this step's float32 norm before clipping, and the state. Returns the
            threshold for this step (inf for no limit) and the new state.
        name: Identifies the rule in a checkpoint. A state that was saved by a rule with
            another name is not restored into this one.

    Examples:
        This rule limits each norm to twice the previous one:

        >>> import jax.numpy as jnp, optax_ext as ox
        >>> rule = ox.ThresholdRule(
        ...     init=lambda: jnp.float32(jnp.inf),
        ...     update=lambda norm, previous: (2 * previous, norm),
        ... )
        >>> tx = ox.clip_by_adaptive_norm(rule)
    """

    init: Callable[[], Any]
    update: Callable[[jax.Array, Any], tuple[ArrayLike, Any]]
    name: str = "custom"


Threshold: TypeAlias = ThresholdRule | optax.Schedule | validation.Scalar


def check_threshold(name: str, threshold: Any, minimum: float | None = 0) -> Threshold:
    """Returns `threshold` if it is a rule, a schedule or a number of at least `minimum`."""
    validation.check_not_factory(name, threshold, ThresholdRule)
    if isinstance(threshold, ThresholdRule) or callable(threshold):
        return threshold
    return validation.check_number(name, threshold, at_least=minimum, finite=False)


def get_rule_name(threshold: Threshold) -> str:
    """Returns the name of a rule, or "preset" for a number or a schedule."""
    return threshold.name if isinstance(threshold, ThresholdRule) else "preset"


def init_threshold(
    threshold: Threshold, shape: tuple[int, ...] = ()
) -> tuple[jax.Array, Any]:
    """Returns the initial thresholds and rule state for norms of the given `shape`."""
    state = threshold.init() if isinstance(threshold, ThresholdRule) else ()
    state = jax.tree.map(
        lambda x: jnp.copy(jnp.broadcast_to(x, shape + x.shape)),
        states.remove_weak_types(state),
    )
    zeros = jnp.zeros(shape, jnp.float32)
    limit, _ = update_threshold(
        threshold, zeros, zeros > 0, state, counters.create_counter()
    )
    return jnp.copy(limit), state


def update_threshold(
    threshold: Threshold,
    values: jax.Array,
    is_recorded: jax.Array,
    state: Any,
    step: jax.Array,
) -> tuple[jax.Array, Any]:
    """Returns this step's thresholds, with the shape of `values`, and the new rule state.

    Args:
        threshold: A rule, a schedule of `step` or a number.
        values: A norm, a vector of norms, or a loss.
        is_recorded: For each of `values`, whether it is added to the rule's history.
        state: The rule state from `init_threshold` or from the previous call.
        step: The number of earlier calls.
    """
    if not isinstance(threshold, ThresholdRule):
        if callable(threshold):
            threshold = validation.evaluate_at_step(
                "threshold", threshold, counters.to_int32(step)
            )
        limit = validation.check_scalar("threshold", threshold, values.dtype)
        return jnp.broadcast_to(limit, values.shape), state

    actual, expected = (str(jax.tree.structure(x)) for x in (state, threshold.init()))
    if actual != expected:
        raise ValueError(
            f"The state belongs to another threshold rule: expected the structure "
            f"{expected}, got {actual}. {states.MIGRATION_HINT}"
        )

    def update_scalar(value: jax.Array, is_recorded: jax.Array, state: Any) -> Any:
        limit, new_state = threshold.update(value, state)
        validation.check_no_truncation("A threshold rule", state, new_state)
        new_state = jax.tree.map(
            lambda old, new: jnp.where(is_recorded, jnp.asarray(new, old.dtype), old),
            state,
            new_state,
        )
        return validation.check_scalar("A rule's threshold", limit, values.dtype), new_state

    update = jax.vmap(update_scalar) if values.ndim else update_scalar
    return update(clamp_to_float32(jnp.where(is_recorded, values, 0)), is_recorded, state)


def clamp_to_float32(value: jax.Array) -> jax.Array:
    """Casts `value` to float32, the dtype of rule states, without overflowing to inf."""
    largest = float(jnp.finfo(jnp.float32).max)
    return jnp.clip(value, -largest, largest).astype(jnp.float32)


def apply_multiplier(value: jax.Array, multiplier: validation.Scalar) -> jax.Array:
    """Returns `value + (multiplier - 1) * abs(value)`.

    That is `multiplier * value` for a norm. For a negative loss, a multiplier above 1 still
    gives a threshold above `value`.
    """
    multiplier = jnp.asarray(multiplier, jnp.float32)
    return value * jnp.where(value < 0, 2 - multiplier, multiplier)
