"""Tests the moving and geometric clipping thresholds, and properties of all thresholds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext as ox
from tests.helpers import sample_lognormal, scan_updates

RULES = [
    ox.quantile_threshold,
    ox.zscore_threshold,
    ox.ema_threshold,
    ox.geometric_threshold,
    ox.spike_threshold,
]
every_rule = pytest.mark.parametrize("rule", RULES)


def create_irregular_norms():
    """Returns 4,000 gradient norms that include 100-fold spikes, zeros and NaN.

    The typical norm rises 10-fold at step 1,500, and falls 30-fold at step 3,000.
    """
    norms = sample_lognormal(0, 4000)
    norms[[1, 5, 700, 710, 1503, 2500]] *= 100
    norms[1500:] *= 10
    norms[3000:] /= 30
    norms[[0, 900]], norms[[3, 1000]] = 0, np.nan
    return norms


def collect_thresholds(rule, norms):
    _, stats, _ = scan_updates(ox.clip_by_adaptive_norm(rule), norms, ox.clipping_stats)
    return stats.current_threshold[norms > 0]


def compute_moving_thresholds(norms, threshold_fn, cap_fn, decay, warmup_steps):
    def append_capped(sample, norm):
        if len(sample) == 1:
            sample = [min(sample[0], 4 * norm)]
        if sample:
            norm = min(norm, np.mean(sample) + 3 * max(np.mean(sample), np.std(sample)))
        return [*sample, norm]

    warmup, streak = [], []
    for norm in norms[norms > 0].astype(np.float64):
        if len(warmup) < warmup_steps:
            yield np.inf
            warmup = append_capped(warmup, norm)
            mean, variance = np.mean(warmup), np.var(warmup)
            continue
        threshold = threshold_fn(mean, variance**0.5)
        yield threshold
        deviation = min(norm, cap_fn(mean, threshold)) - mean
        mean, variance = (
            mean + (1 - decay) * deviation,
            decay * (variance + (1 - decay) * deviation**2),
        )
        streak = append_capped(streak, norm) if norm > threshold else []
        if len(streak) == 20:
            mean, variance, streak = np.mean(streak), np.var(streak), []


@pytest.mark.parametrize(
    ("rule", "definition"),
    [
        (
            ox.zscore_threshold(),
            (
                lambda mean, std: mean + 2.5 * std,
                lambda mean, t: max(t, 1.01 * mean),
                0.97,
                25,
            ),
        ),
        (
            ox.ema_threshold(),
            (lambda mean, std: 1.04 * mean, lambda mean, t: 2 * mean, 0.99, 100),
        ),
        (
            ox.ema_threshold(3, decay=0.9, warmup_steps=1),
            (lambda mean, std: 3 * mean, lambda mean, t: t, 0.9, 1),
        ),
    ],
)
def test_moving_rules_match_numpy(rule, definition):
    for scale in [1e-25, 1.0, 1e25]:
        norms = create_irregular_norms() * np.float32(scale)
        expected = list(compute_moving_thresholds(norms, *definition))
        np.testing.assert_allclose(collect_thresholds(rule, norms), expected, rtol=1e-4)


@pytest.mark.parametrize("quantile", [0.5, 0.9])
def test_geometric_matches_numpy(quantile):
    norms, expected = create_irregular_norms(), [3.0]
    for norm in norms[norms > 0]:
        expected.append(expected[-1] * np.exp(-0.2 * ((norm <= expected[-1]) - quantile)))
    actual = collect_thresholds(ox.geometric_threshold(quantile, initial=3), norms)
    np.testing.assert_allclose(actual, expected[:-1], rtol=1e-3)


@every_rule
def test_a_lasting_rise_is_followed(rule):
    # With `stacked=True`, each of the 12 columns of `norms` has its own threshold, so one
    # scan simulates 12 independent runs.
    tx = ox.clip_by_adaptive_norm(rule(), stacked=True)
    for factor in [2, 10]:
        norms = sample_lognormal(1, (1300, 12))
        norms[1000:] *= factor
        clipped = scan_updates(tx, norms)[0] < norms
        assert clipped[1200:].mean() == pytest.approx(clipped[500:1000].mean(), abs=0.05)


@every_rule
def test_one_spike_barely_changes_later_thresholds(rule):
    norms = sample_lognormal(2, 600)
    spiked = norms * np.where(np.arange(600) == 400, np.float32(1e30), 1)
    np.testing.assert_allclose(
        collect_thresholds(rule(), spiked), collect_thresholds(rule(), norms), rtol=0.25
    )


@every_rule
def test_a_leaf_starts_its_history_at_its_first_nonzero_gradient(rule):
    late = np.concatenate([np.zeros(500, np.float32), sample_lognormal(3, 500)])
    tx = ox.clip_by_adaptive_norm(rule(), per_leaf=True)
    (_, output), _, _ = scan_updates(tx, [sample_lognormal(4, 1000), late])
    assert output[500:].mean() > 0.7
    np.testing.assert_allclose(output[500:], scan_updates(tx, late[500:])[0], rtol=1e-5)


@every_rule
def test_the_number_of_state_arrays_is_independent_of_the_leaves(rule):
    tx = ox.clip_by_adaptive_norm(rule(), per_leaf=True)
    assert len(jax.tree.leaves(tx.init([1.0] * 500))) == len(
        jax.tree.leaves(tx.init([1.0]))
    )


@pytest.mark.parametrize("per_leaf", [False, True])
def test_a_custom_rule_ignores_zero_and_nonfinite_norms(per_leaf):
    rule = ox.ThresholdRule(lambda: jnp.inf, lambda norm, previous: (2 * previous, norm))
    output, _, _ = scan_updates(
        ox.clip_by_adaptive_norm(rule, per_leaf=per_leaf), np.array([1, 0, np.nan, 5, 50])
    )
    np.testing.assert_allclose(output, [1, 0, 0, 2, 10], rtol=1e-6)


@pytest.mark.parametrize(
    ("rule", "name", "value"),
    [
        (ox.zscore_threshold, "z", -1),
        (ox.zscore_threshold, "decay", 1),
        (ox.ema_threshold, "multiplier", 0),
        (ox.ema_threshold, "warmup_steps", -1),
        (ox.ema_threshold, "patience", 0),
        (ox.geometric_threshold, "quantile", 1),
        (ox.geometric_threshold, "rate", 0),
        (ox.geometric_threshold, "initial", 0),
        (ox.spike_threshold, "max_removed", 2),
        (ox.spike_threshold, "memory", 3),
    ],
)
def test_invalid_arguments_raise(rule, name, value):
    with pytest.raises(ValueError, match=f"{name} must .* got {value}"):
        rule(**{name: value})


@every_rule
def test_the_threshold_recovers_from_a_spike_on_the_first_step(rule):
    norms = sample_lognormal(5, 110)
    norms[0] = 1e6
    assert collect_thresholds(rule(), norms)[-1] < 3


def test_the_state_of_another_rule_raises():
    for saved in (1.0, ox.zscore_threshold()):
        with pytest.raises(ValueError, match=r"threshold=ema.*migrate_state"):
            ox.clip_by_adaptive_norm(ox.ema_threshold()).update(
                1.0, ox.clip_by_adaptive_norm(saved).init(1.0)
            )


def test_a_state_that_would_be_truncated_raises():
    rule = ox.ThresholdRule(lambda: 0, lambda norm, previous: (jnp.inf, norm))
    with pytest.raises(ValueError, match="have init return a float"):
        ox.clip_by_adaptive_norm(rule).init(1.0)
