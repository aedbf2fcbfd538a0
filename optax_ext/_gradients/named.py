"""Creates a transformation whose state records its name and its settings."""

import urllib.parse
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax

from optax_ext._rows.packing import check_unpacked
from optax_ext._utils import shards, states, validation
from optax_ext._xla.placement import shard_like_params


def create_named_transformation(
    name: str,
    state_type: type,
    init: Callable[..., Any],
    update: Callable[..., Any],
    **settings: Any,
) -> optax.GradientTransformationExtraArgs:
    """Wraps `init` and `update` so that their state is stored as `{name: state}`.

    Args:
        name: The dict key of the state. Functions such as `metrics` use it to find the
            state.
        state_type: The named tuple class that `init` returns.
        init: Takes the parameters and returns the state.
        update: Takes `(updates, state, params, **extra_args)`, and returns the updates and
            the new state.
        **settings: The options that determine what the arrays in the state mean. They are
            encoded as a dict key in the state's `config` field, so that restoring a
            checkpoint with different options fails.

    Returns:
        A transformation that validates its state and gradients before it calls `update`.
    """
    validation.check_state_name(name)
    key, config = states.ESCAPED_NAMES.get(name, name), urllib.parse.urlencode(settings)

    def init_fn(params: optax.Params) -> dict[str, Any]:
        state = init(params)
        if config:
            # Only the dict key matters. Its value is a dummy array, because Flax NNX does
            # not save a key that has no array.
            state = state._replace(config={config: jnp.zeros((), bool)})
        return shard_like_params(params, {key: state})

    def check_state(state: Any) -> None:
        is_dict = isinstance(state, dict)
        if not (is_dict and isinstance(state.get(key), state_type)):
            actual = f"keys {list(state)}" if is_dict else type(state).__name__
            raise ValueError(
                f"{name!r} needs the state that its own init returned, "
                f"{{{key!r}: {state_type.__name__}}}, got {actual}. "
                "The order of arguments is update(grads, state, params). The state may "
                f"also belong to another optimizer or release. {states.MIGRATION_HINT}"
            )
        if config and config not in (saved_config := state[key].config or ()):
            raise ValueError(
                f"{name!r} has the settings {config}, but its state was made for "
                f"{next(iter(saved_config), 'an earlier release')}. {states.MIGRATION_HINT}"
            )

    def update_fn(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        check_state(state)
        check_unpacked(repr(name), updates)
        shards.check_reduced(name, updates)
        updates, new_state = update(updates, state[key], params, **extra_args)
        return updates, {key: new_state}

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)
