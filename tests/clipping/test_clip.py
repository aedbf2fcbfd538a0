"""Tests `clip_by_adaptive_norm` with fixed, scheduled and default thresholds."""

import chex
import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optax_ext as ox
from tests.helpers import (
    compile_step,
    create_random_tree,
    eager_and_jit,
    flatten_to_float64,
    run_updates,
    sample_lognormal,
    scan_updates,
)


@eager_and_jit
@pytest.mark.parametrize("limit", [0.1, 5.0, 100.0])
def test_a_fixed_threshold_equals_optax(wrap, limit):
    grads = [create_random_tree(seed, scale=seed) for seed in range(4)]
    actual, _ = run_updates(ox.clip_by_adaptive_norm(limit), grads, wrap)
    chex.assert_trees_all_close(
        actual, run_updates(optax.clip_by_global_norm(limit), grads)[0]
    )


@pytest.mark.optimized
@eager_and_jit
@pytest.mark.parametrize(
    ("grad", "dtype", "limit", "expected"),
    [
        ([300], "float16", 1, [1]),
        ([3e-4, 4e-4], "float16", 2.5e-4, [1.5e-4, 2e-4]),
        ([3e19, 4e19], "float32", 1, [0.6, 0.8]),
        ([3e30, 4e30], "bfloat16", 1, [0.6, 0.8]),
        ([3e38] * 4, "float32", 1e-6, [5e-7] * 4),
        ([3e-30, 4e-30], "float32", 1e-30, [6e-31, 8e-31]),
        ([3e19j, 4e19], "complex64", 1, [0.6j, 0.8]),
        ([1, np.inf], "float32", 1, [0, 0]),
        ([np.nan, 1], "float32", np.inf, [0, 0]),
        ([0, 0], "float32", 0, [0, 0]),
        ([3, 4], "float32", 0, [0, 0]),
    ],
)
def test_extreme_and_nonfinite_gradients(wrap, grad, dtype, limit, expected):
    (clipped,), state = run_updates(
        ox.clip_by_adaptive_norm(limit), [jnp.array(grad, dtype)], wrap
    )
    rtol = 5 * float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(np.asarray(clipped, complex), expected, rtol=rtol)
    assert ox.metrics(state)["clip/nonfinite_steps"] == (not np.isfinite(grad).all())


CLIP_BY_PER_LEAF = {
    per_leaf: jax.jit(
        lambda g, limit, per_leaf=per_leaf: run_updates(
            ox.clip_by_adaptive_norm(limit, per_leaf=per_leaf), [g]
        )[0][0]
    )
    for per_leaf in (False, True)
}


@given(
    st.lists(st.integers(-30, 37), min_size=3, max_size=3),
    st.floats(0.01, 2),
    st.booleans(),
)
def test_any_magnitudes_match_float64(exponents, fraction, per_leaf):
    rng = np.random.default_rng(0)
    grads = [
        rng.standard_normal(n) * 10.0**e
        for n, e in zip([5, 5000, 5], exponents, strict=True)
    ]
    grads = [np.float32(grad / len(grad)) for grad in grads]
    norms = np.array([np.linalg.norm(flatten_to_float64(grad)) for grad in grads])
    limit = fraction * norms.max()
    factors = np.minimum(
        1, limit / (norms if per_leaf else np.full(3, np.linalg.norm(norms)))
    )
    clipped = CLIP_BY_PER_LEAF[per_leaf](grads, limit)
    for actual, grad, factor in zip(clipped, grads, factors, strict=True):
        np.testing.assert_allclose(
            actual, grad * factor, rtol=1e-5, atol=1e-7 * limit + 1e-37
        )


@pytest.mark.parametrize(
    ("scale", "seed"), [(1e-6, 0), (1e-3, 1), (1, 2), (1e3, 0), (1e6, 1)]
)
def test_the_default_adapts_to_any_loss_scale(scale, seed):
    norms = sample_lognormal(seed, 2000) * scale
    norms[500] *= 100
    norms[1000:] *= 10
    output, _, _ = scan_updates(ox.clip_by_adaptive_norm(), norms)
    clipped = output < norms
    assert clipped[:1000].mean() < 0.05
    assert output[500] <= 3 * scale
    assert clipped[1100:1200].mean() < 0.1
    assert clipped[1200:].mean() < 0.05


def test_a_schedule_advances_on_nonfinite_and_zero_gradients():
    tx = ox.clip_by_adaptive_norm(optax.linear_schedule(4.0, -4.0, 8))
    output, _ = run_updates(tx, [9.0, np.nan, 0.0, 9.0, 9.0, 9.0])
    np.testing.assert_allclose(output, [4, 0, 0, 1, 0, 0], atol=1e-6)


def test_max_norm_caps_a_rule_with_and_without_history():
    tx = ox.clip_by_adaptive_norm(ox.quantile_threshold(1.0), max_norm=5)
    np.testing.assert_allclose(run_updates(tx, [9.0, 8.0, 4.0])[0], [5, 5, 4], rtol=1e-6)


def test_per_leaf_equals_clipping_each_leaf_alone():
    grads = [sample_lognormal(seed, 300, sigma=1) * 10.0**seed for seed in range(3)]
    actual, _, state = scan_updates(ox.clip_by_adaptive_norm(per_leaf=True), grads)
    separate_runs = [scan_updates(ox.clip_by_adaptive_norm(), grad) for grad in grads]
    np.testing.assert_allclose(actual, [run[0] for run in separate_runs], rtol=1e-6)
    stats = ox.clipping_stats(state)
    ratios = np.linalg.norm(actual, axis=0) / np.linalg.norm(grads, axis=0)
    thresholds = [ox.clipping_stats(run[2]).current_threshold for run in separate_runs]
    assert stats.clipped_steps == np.less(actual, grads).any(0).sum()
    assert stats.avg_clipping_ratio == pytest.approx(ratios.mean(), rel=1e-5)
    assert stats.current_threshold == pytest.approx(np.linalg.norm(thresholds), rel=1e-5)


def test_derivatives_match_finite_differences():
    def clip_gradients(grads, limit):
        return run_updates(ox.clip_by_adaptive_norm(max_norm=limit), list(grads))[0]

    grads = jnp.array([[3.0, 4.0], [1.0, 0.5], [0.1, 0.2], [4.0, -9.0]])
    compiled = jax.jit(clip_gradients)
    for limit in (2.0, 20.0):
        jax.test_util.check_grads(compiled, (grads, limit), order=1, eps=1e-3)
    np.testing.assert_array_equal(
        jax.jacrev(clip_gradients)(jnp.zeros((1, 1)), 1.0), [[[[1]]]]
    )


@pytest.mark.optimized
def test_the_step_allocates_no_gradient_sized_temporary():
    params = [jnp.ones((256, 256)) for _ in range(8)]
    tx = optax.chain(ox.clip_by_adaptive_norm(), optax.adamw(1e-3))
    assert compile_step(tx, params).memory_analysis().temp_size_in_bytes < params[0].nbytes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"threshold": -1.0}, "threshold .* -1.0"),
        ({"threshold": np.nan}, "threshold .* nan"),
        ({"threshold": "1"}, "threshold .* '1'"),
        ({"threshold": jnp.ones(2)}, "threshold"),
        ({"threshold": ox.quantile_threshold}, r"quantile_threshold\(\)"),
        ({"max_norm": -2}, "max_norm .* -2"),
        ({"per_leaf": "yes"}, "per_leaf .* 'yes'"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        ox.clip_by_adaptive_norm(**arguments)


def test_a_changed_number_of_leaves_raises():
    tx = ox.clip_by_adaptive_norm(per_leaf=True)
    with pytest.raises(ValueError, match="number of leaves"):
        tx.update([1.0], tx.init([1.0, 2.0]))
