"""Increments schedule counters on skipped steps, so skipping does not delay schedules."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax


@functools.cache
def get_schedule_state_types() -> tuple[type, ...]:
    """Returns the optax state classes whose `count` is used only to evaluate a schedule.

    Optax does not export all of them, so they are read from the states that its public
    functions return. This keeps working if optax renames a class.
    """
    schedule = optax.constant_schedule(1.0)

    def init_states() -> tuple[Any, ...]:
        return (
            optax.scale_by_schedule(schedule).init(None),
            optax.add_decayed_weights(schedule).init(None),
            optax.schedules.WrappedSchedule(schedule).init(),
        )

    return tuple(map(type, jax.eval_shape(init_states)))


def advance_if_skipped(
    skipped: jax.Array, opt_state: optax.OptState, extra_args: dict[str, Any]
) -> optax.OptState:
    """Returns `opt_state`, with its schedules advanced by one step if `skipped` is true.

    Optax's schedule states have their `count` incremented. Any other state class can define
    `after_skip(**extra_args)` to return its state after a skipped step. Optimizer moments
    and their bias correction do not change.
    """
    schedule_types = get_schedule_state_types()

    def is_leaf(node: Any) -> bool:
        # The schedules inside `MultiSteps` count optimizer steps. A skipped call is only
        # one micro-batch, so the traversal stops there and does not advance them.
        stop_types = (*schedule_types, optax.MultiStepsState)
        return isinstance(node, stop_types) or hasattr(type(node), "after_skip")

    def advance_node(node: Any) -> Any:
        if isinstance(node, schedule_types):
            return node._replace(count=optax.safe_increment(node.count))  # type: ignore[attr-defined]
        return node.after_skip(**extra_args) if hasattr(type(node), "after_skip") else node

    return jax.tree.map(
        lambda old, new: old if new is old else jnp.where(skipped, new, old),
        opt_state,
        jax.tree.map(advance_node, opt_state, is_leaf=is_leaf),
    )
