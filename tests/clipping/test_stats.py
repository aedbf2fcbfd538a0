"""Tests `clipping_stats` and `reset_clipping_stats`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.helpers import eager_and_jit, run_updates, sample_lognormal, scan_updates


@pytest.mark.parametrize(
    ("threshold", "initial"), [(None, 1), (2.0, 2), (ox.linear(3, 1, 9), 3)]
)
def test_statistics_before_the_first_step(threshold, initial):
    state = ox.clip_by_adaptive_norm(threshold).init(1.0)
    assert ox.clipping_stats(state) == (0, 0, 0, 1, 0, initial)


@eager_and_jit
def test_statistics_exclude_nonfinite_steps(wrap):
    _, state = run_updates(
        ox.clip_by_adaptive_norm(2.0), [1.0, 4.0, np.nan, 0.0, 8.0], wrap
    )
    np.testing.assert_allclose(
        wrap(ox.clipping_stats)(state), [4, 2, 0.5, 2.75 / 4, 3.25, 2], rtol=1e-6
    )


def test_the_norm_of_small_float16_values_does_not_underflow():
    grad = jnp.full(100, 1e-4, jnp.float16)
    _, state = run_updates(ox.clip_by_adaptive_norm(), [grad])
    assert ox.clipping_stats(state).avg_pre_clip_norm == pytest.approx(10 * float(grad[0]))


def test_means_match_float64_over_a_long_run():
    norms = sample_lognormal(0, 100_000) * np.float32(1e35)
    stats = ox.clipping_stats(scan_updates(ox.clip_by_adaptive_norm(1e35), norms)[2])
    norms = norms.astype(np.float64)
    assert float(stats.avg_pre_clip_norm) == pytest.approx(norms.mean(), rel=1e-6)
    assert stats.avg_clipping_ratio == pytest.approx(
        np.minimum(1e35 / norms, 1).mean(), rel=1e-6
    )


@pytest.mark.parametrize("start", [2**24 - 5, 2**31 - 5])
def test_counts_and_means_still_update_after_many_steps(start):
    tx = ox.clip_by_adaptive_norm(2.0)
    state = run_updates(tx, [1.0])[1]["clip"]
    state = state._replace(
        running_stats=state.running_stats._replace(finite_steps=jnp.uint32(start))
    )
    stats = ox.clipping_stats(run_updates(tx, [50.0] * 1000, state={"clip": state})[1])
    assert int(stats.total_steps) == start + 1000
    assert float(stats.avg_pre_clip_norm) - 1 == pytest.approx(
        49_000 / (start + 1000), rel=0.01
    )


@eager_and_jit
def test_reset_keeps_the_threshold(wrap):
    tx = ox.accumulate(
        optax.chain(ox.clip_by_adaptive_norm(), ox.clip_by_adaptive_norm(name="b")), 1
    )
    _, state = run_updates(tx, [1.0, 1.0, 9.0])
    threshold = ox.clipping_stats(state, name="clip").current_threshold
    reset_state = wrap(ox.reset_clipping_stats)(state)
    assert ox.clipping_stats(reset_state, name="clip") == (0, 0, 0, 1, 0, threshold)
    assert ox.clipping_stats(reset_state, name="b").total_steps == 0
    assert (
        run_updates(tx, [9.0], state=reset_state)[0]
        == run_updates(tx, [9.0], state=state)[0]
    )
    partly_reset = ox.reset_clipping_stats(state, name="b")
    assert [ox.clipping_stats(partly_reset, name=n).total_steps for n in ("clip", "b")] == [
        3,
        0,
    ]


def test_reset_accepts_the_state_of_an_nnx_optimizer():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, ox.clip_by_adaptive_norm(), wrt=nnx.Param)
    for _ in range(2):
        optimizer.opt_state = ox.reset_clipping_stats(optimizer.opt_state)
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
        assert ox.clipping_stats(optimizer).total_steps == 1


def test_a_missing_or_ambiguous_name_raises():
    state = optax.chain(
        ox.clip_by_adaptive_norm(name="a"), ox.clip_by_adaptive_norm(name="b")
    ).init(1.0)
    for name in (None, "c"):
        with pytest.raises(ValueError, match=r"\['a', 'b'\]"):
            ox.clipping_stats(state, name=name)
    for reader in (ox.clipping_stats, ox.reset_clipping_stats):
        with pytest.raises(ValueError, match="no state of clip_by_adaptive_norm"):
            reader(optax.adam(0.1).init(1.0))


@pytest.mark.parametrize("compiled", [False, True])
def test_an_nnx_optimizer_is_reset_in_place(compiled):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, ox.clip_by_adaptive_norm(), wrt=nnx.Param)
    optimizer.update(model, nnx.state(model))

    def reset_stats(optimizer):
        ox.reset_clipping_stats(optimizer)

    (nnx.jit(reset_stats) if compiled else reset_stats)(optimizer)
    assert (ox.clipping_stats(optimizer).total_steps, optimizer.step[...]) == (0, 1)
