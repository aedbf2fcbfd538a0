"""Initializes optimizers that receive float32 gradients for half-precision parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext._utils import pytrees, states


class MasterWeightsState(NamedTuple):
    """State of `master_weights`.

    Attributes:
        master: A tree like the parameters. It holds a float32 copy of each half-precision
            parameter, and `optax.MaskedNode()` for each parameter without a copy.
        inner_state: The inner optimizer's state.
    """

    master: optax.Params
    inner_state: optax.OptState


def is_master_weights_state(node: Any) -> bool:
    return isinstance(node, MasterWeightsState)


def _get_param_compute_dtype(param: Any) -> Any:
    return pytrees.get_compute_dtype(jnp.result_type(param))


def init_upcast_state(
    inner: optax.GradientTransformation,
    params: optax.Params,
    get_min_dtype: Callable[[Any], Any] = _get_param_compute_dtype,
) -> optax.OptState:
    """Returns the state of `inner`, initialized from upcast parameters.

    Optax gives a moment the dtype of its parameter. Each parameter is therefore promoted to
    `get_min_dtype(param)` first, which by default is at least float32.
    """
    leaves = pytrees.get_inexact_leaves(params)
    upcast_leaves = (
        jnp.asarray(x, pytrees.promote_dtypes(jnp.result_type(x), get_min_dtype(x)))
        for x in leaves
    )
    state = inner.init(pytrees.replace_inexact_leaves(params, upcast_leaves))
    if any(map(pytrees.is_low_precision, leaves)) and any(
        states.find_nodes(state, is_master_weights_state)
    ):
        # `master_weights` copies only half-precision parameters, so its part of the state
        # must be initialized from the original dtypes.
        state = jax.tree.map(
            lambda upcast, original: (
                original if is_master_weights_state(upcast) else upcast
            ),
            state,
            inner.init(params),
            is_leaf=is_master_weights_state,
        )
    return states.remove_weak_types(state)


def get_path_suffixes(path: str) -> list[str]:
    """Returns all suffixes of a slash-separated `path`: `"a/b"` gives `["a/b", "b"]`.

    Callers use them to match a leaf of an optimizer state to its parameter, because the
    leaf's path ends with the parameter's path.
    """
    return [path.split("/", count)[-1] for count in range(path.count("/") + 1)]
