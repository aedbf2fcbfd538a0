"""Baselines that optax does not provide, written in plain `jnp` as a user would."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_ext as ox


def compute_statistics(tree: Any) -> ox.GradientStatistics:
    leaves = [leaf.astype(jnp.float32) for leaf in jax.tree.leaves(tree)]
    size = sum(leaf.size for leaf in leaves)

    def sum_elements(element_fn: Callable[[jax.Array], jax.Array]) -> jax.Array:
        return sum(jnp.sum(element_fn(leaf)) for leaf in leaves)

    mean = sum_elements(lambda x: x) / size
    return ox.GradientStatistics(
        mean=mean,
        std_dev=jnp.sqrt(sum_elements(lambda x: (x - mean) ** 2) / size),
        max=jnp.stack([leaf.max() for leaf in leaves]).max(),
        min=jnp.stack([leaf.min() for leaf in leaves]).min(),
        norm=jnp.sqrt(sum_elements(jnp.square)),
        num_zeros=sum_elements(lambda x: x == 0),
        mean_abs=sum_elements(jnp.abs) / size,
        num_nonfinite=sum_elements(lambda x: ~jnp.isfinite(x)),
        size=jnp.asarray(size),
    )


def collect_statistics(per_leaf: bool = False) -> optax.GradientTransformation:
    def init(tree: Any) -> Any:
        if per_leaf:
            return jax.tree.map(compute_statistics, tree)
        return compute_statistics(tree)

    return optax.GradientTransformation(
        init, lambda grads, state, params=None: (grads, init(grads))
    )


def clip_each_leaf(max_norm: float) -> optax.GradientTransformation:
    def clip_leaf(leaf: jax.Array, param: Any) -> jax.Array:
        return leaf * jnp.minimum(1, max_norm / jnp.linalg.norm(leaf))

    return optax.stateless_with_tree_map(clip_leaf)


def clip_each_leaf_or_zero(max_norm: float) -> optax.GradientTransformation:
    """Returns a transformation that clips the norm of each gradient leaf to `max_norm`.

    Like optax_ext's clipping, it sets all leaves to zero if any leaf contains NaN or inf.
    """

    def clip_leaves(grads: Any, params: Any) -> Any:
        norms = jax.tree.map(jnp.linalg.norm, grads)
        is_finite = jnp.isfinite(sum(jax.tree.leaves(norms)))
        return jax.tree.map(
            lambda x, norm: jnp.where(is_finite, x * jnp.minimum(1, max_norm / norm), 0),
            grads,
            norms,
        )

    return optax.stateless(clip_leaves)


def make_pipeline() -> optax.MultiSteps:
    """Returns an optax optimizer that averages 8 gradients, ignoring non-finite ones.

    It then collects statistics of the average, clips it, and applies AdamW.
    """
    inner = optax.chain(
        collect_statistics(), optax.clip_by_global_norm(1.0), optax.adamw(1e-3)
    )
    return optax.MultiSteps(inner, 8, should_skip_update_fn=optax.skip_not_finite)
