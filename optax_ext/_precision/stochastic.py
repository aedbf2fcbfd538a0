"""Stochastic rounding of half-precision parameters and optimizer states."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from optax_ext._gradients import upcasting, wrapping
from optax_ext._precision import rounding
from optax_ext._rows.sparse_rows import get_rows, is_sparse, replace_values
from optax_ext._utils import counters, pytrees, shards, states, validation
from optax_ext._xla import placement


class RoundingState(NamedTuple):
    """State of `round_stochastically`.

    Attributes:
        rounded_steps: The number of calls to `update` so far, modulo 2^32. It is hashed to
            generate the random numbers of the next call.
    """

    rounded_steps: jax.Array


class LowPrecisionState(NamedTuple):
    """State of `low_precision_state`.

    Attributes:
        step: The number of calls to `update` so far, modulo 2^32. It is hashed to generate
            the random numbers of the next call.
        inner_state: The inner optimizer's state, with its moments in the storage dtype.
    """

    step: jax.Array
    inner_state: optax.OptState


def round_stochastically(seed: int = 0) -> optax.GradientTransformationExtraArgs:
    """Rounds the updates of half-precision parameters at random, without bias.

    For example, suppose that an update is a tenth of the distance from a parameter to the
    next representable value. The parameter then moves to that value with probability 0.1,
    and is unchanged otherwise. Unlike `master_weights`, this needs no copy of the
    parameters, but it adds noise. Updates of float32 parameters are not changed.

    No later transformation in the chain may change the updates. The preceding optimizer
    must keep its moments in float32 or use `low_precision_state`, because a bfloat16 second
    moment cannot decay: each decrease is lost to rounding. `stabilize_optimizer` makes the
    moments float32.

    A random number depends only on the seed, the step, the leaf's path and the element's
    position. `SparseRows` therefore give the same result as dense updates, on any platform
    and sharding. Inside `shard_map`, positions count from the start of each shard.

    Args:
        seed: A non-negative integer. All replicas must use the same seed.

    Returns:
        A gradient transformation that needs `params`. The rounded updates are float32.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> tx = optax.chain(optax.sgd(1e-3), ox.round_stochastically())
        >>> params = jnp.ones(10_000, jnp.bfloat16)
        >>> params, _ = ox.apply_gradients(tx, params, tx.init(params), params)
        >>> print(f"{params.mean(dtype=float):.3f}")
        0.999

    References:
        Zamirai et al., Revisiting BFloat16 Training, 2020.
    """
    seed = validation.check_integer("seed", seed, at_least=0)

    def init(params: optax.Params) -> RoundingState:
        return placement.shard_like_params(params, RoundingState(counters.create_counter()))

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, RoundingState]:
        validation.check_state_type(
            "round_stochastically", state, RoundingState, states.MIGRATION_HINT
        )
        validation.require_params("round_stochastically", params)
        shards.check_reduced("round_stochastically", updates)
        paths = pytrees.get_leaf_paths(params)
        leaf_hashes = iter(rounding.hash_leaf_paths(seed, paths))

        def round_leaf(param: Any, update: Any) -> Any:
            leaf_hash = next(leaf_hashes)
            if not pytrees.is_low_precision(param) or update is None:
                return update
            row_indices = update.indices if is_sparse(update) else None
            values = _round_update(
                get_rows(update, param),
                pytrees.get_stored_values(update),
                row_indices,
                leaf_hash,
                state.rounded_steps,
            )
            return replace_values(update, values)

        new_state = RoundingState(state.rounded_steps + 1)
        return jax.tree.map(round_leaf, params, updates), new_state

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _round_update(
    param: jax.Array,
    update: jax.Array,
    row_indices: jax.Array | None,
    leaf_hash: jax.Array,
    step: jax.Array,
) -> jax.Array:
    """Rounds `param + update` stochastically, and returns the result minus `param`."""
    start = pytrees.upcast_array(param)
    target = start + update.astype(start.dtype)
    key = rounding.hash_bits(leaf_hash + step + np.uint32(1))
    random_bits = rounding.generate_random_bits(key, target, row_indices)
    return rounding.round_to_dtype(target, param.dtype, random_bits) - start


def is_rounding_state(node: Any) -> bool:
    return isinstance(node, RoundingState)


def low_precision_state(
    inner: optax.GradientTransformation, dtype: DTypeLike = jnp.bfloat16, *, seed: int = 0
) -> optax.GradientTransformationExtraArgs:
    """Stores the moments of `inner` in `dtype`, while `inner` computes in float32.

    The moments are rounded stochastically. Rounded to nearest, a bfloat16 second moment
    could never decay, because Adam's factor of 0.999 changes it by less than half the
    distance to the next representable value.

    A moment is a floating-point leaf of the state that is stored under a parameter's path
    and has that parameter's shape. Counters, hyperparameters and the factored moments of
    Adafactor keep their dtypes.

    Args:
        inner: The optimizer. It receives gradients and parameters in at least float32, and
            all extra arguments. For `SparseRows`, write
            `lazy_rows(low_precision_state(inner))`: the opposite nesting works too, but
            reads the moments of all rows in each step.
        dtype: The storage dtype. Values beyond its range are clamped. Prefer bfloat16,
            because squared gradients underflow in float16.
        seed: A non-negative integer. All replicas must use the same seed.

    Returns:
        A gradient transformation. Its updates are at least float32.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> adamw = ox.low_precision_state(optax.adamw(1e-3))
        >>> tx = optax.chain(adamw, ox.round_stochastically())
        >>> params = jnp.ones(1000, jnp.bfloat16)
        >>> params, state = ox.apply_gradients(tx, params, tx.init(params), params)
        >>> print(optax.tree.get(state, "nu").dtype)
        bfloat16
    """
    optimizer = wrapping.check_transformation(inner)
    dtype = validation.check_float_dtype("dtype", dtype)
    seed = validation.check_integer("seed", seed, at_least=0)

    def init(params: optax.Params) -> LowPrecisionState:
        inner_state = upcasting.init_upcast_state(optimizer, params)
        inner_state = _cast_moments(inner_state, params, dtype)
        state = LowPrecisionState(counters.create_counter(), inner_state)
        return placement.shard_like_params(params, state)

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, LowPrecisionState]:
        validation.check_state_type(
            "low_precision_state", state, LowPrecisionState, states.MIGRATION_HINT
        )
        shards.check_reduced("low_precision_state", updates)
        grads = pytrees.upcast_tree(pytrees.cast_to_update_dtypes(updates, params))
        # `params` is upcast to float32 unless `inner` contains `round_stochastically` or
        # `master_weights`. Those transformations need the original dtypes to find the
        # half-precision parameters.
        if not any(states.find_nodes(state.inner_state, is_half_precision_handler)):
            params = pytrees.upcast_tree(params)
        call = wrapping.InnerUpdate(optimizer, params, extra_args)
        updates, inner_state = call(grads, pytrees.upcast_tree(state.inner_state))

        # The random numbers depend on the seed and the path. The "state/" prefix keeps them
        # independent of those of a `round_stochastically` that has the same seed.
        paths = [f"state/{path}" for path in pytrees.get_leaf_paths(state.inner_state)]
        leaf_hashes = iter(rounding.hash_leaf_paths(seed, paths))
        step_hash = rounding.hash_bits(state.step)

        def store_leaf(old: Any, new: Any) -> jax.Array:
            leaf_hash = next(leaf_hashes)
            if pytrees.is_low_precision(old):
                return _round_moment(new, leaf_hash + step_hash, old.dtype)
            return states.cast_strongly(old.dtype, new)

        inner_state = jax.tree.map(store_leaf, state.inner_state, inner_state)
        return updates, LowPrecisionState(state.step + 1, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def is_half_precision_handler(node: Any) -> bool:
    """Whether `node` is the state of `round_stochastically` or of `master_weights`."""
    return is_rounding_state(node) or upcasting.is_master_weights_state(node)


def _cast_moments(state: optax.OptState, params: optax.Params, dtype: np.dtype) -> Any:
    """Casts each leaf of `state` that has the path and shape of a parameter to `dtype`."""
    shapes = {path: np.shape(param) for path, param in pytrees.get_inexact_items(params)}
    if shapes == {"": ()}:
        # `params` is a single scalar, so its moments cannot be distinguished from
        # hyperparameters by path or shape. No leaf is cast.
        return state
    master_copies = {
        id(leaf)
        for _, node in states.find_nodes(state, upcasting.is_master_weights_state)
        for leaf in jax.tree.leaves(node.master)
    }
    paths = iter(pytrees.get_leaf_paths(state))

    def cast_leaf(leaf: jax.Array) -> jax.Array:
        suffixes = [*upcasting.get_path_suffixes(next(paths)), ""]
        is_moment = (
            any(shapes.get(suffix) == leaf.shape for suffix in suffixes)
            and jnp.issubdtype(leaf.dtype, jnp.floating)
            and id(leaf) not in master_copies
        )
        return leaf.astype(dtype) if is_moment else leaf

    return jax.tree.map(cast_leaf, state)


@functools.partial(jax.jit, static_argnames="dtype")
def _round_moment(moment: jax.Array, key: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounds `moment` stochastically, and returns it in `dtype`."""
    moment = moment.astype(jnp.float32)
    # Values are clamped to the range of `dtype`. That is unnecessary for bfloat16, which
    # has the same exponent range as float32.
    if dtype != jnp.bfloat16:
        largest = float(jnp.finfo(dtype).max)
        moment = jnp.clip(moment, -largest, largest)
    # `lazy_rows` traces its inner optimizer with a symbolic number of rows, and raises an
    # error if that optimizer computes row indices, as `generate_random_bits` does by
    # default. Passing constant `row_indices` in that trace avoids the error. This is safe,
    # because the indices affect only the random numbers.
    has_symbolic_rows = moment.ndim and jax.export.is_symbolic_dim(moment.shape[0])
    row_indices = jnp.zeros(1, np.uint32) if has_symbolic_rows else None
    random_bits = rounding.generate_random_bits(key, moment, row_indices)
    return rounding.round_to_dtype(moment, dtype, random_bits).astype(dtype)
