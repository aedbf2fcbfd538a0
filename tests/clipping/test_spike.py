"""Tests which gradient norms the default `spike_threshold` clips or skips."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from optax_ext._clipping.spike import create_spike_state
from tests.helpers import run_updates, sample_lognormal, scan_updates

GUARDS = {"clip": ox.clip_by_adaptive_norm(), "skip": ox.skip_spikes(optax.identity())}
both_guards = pytest.mark.parametrize("guard", GUARDS)
MEMORY = 4000
STEP_COUNT = 3 * MEMORY
STEPS = np.arange(STEP_COUNT)


@functools.partial(jax.jit, static_argnums=0)
def _scan_guard(guard, norms, values):
    tx = GUARDS[guard]

    def run_step(state, inputs):
        return tx.update(inputs[0], state, value=inputs[1])[::-1]

    return jax.lax.scan(run_step, tx.init(0.0), (norms, values))[1]


def apply_guard(guard, norms, values=None):
    """Runs the transformation `GUARDS[guard]` on the scalar gradients `norms`.

    `guard` is "clip" or "skip". `values` are the losses of the steps, and default to
    `norms`. Returns the output of each step, which is 0 if the step was skipped.
    """
    norms = np.float32(norms)
    return np.asarray(_scan_guard(guard, norms, norms if values is None else values))


def create_class_mask(pattern, seed):
    """Returns a boolean array that selects some of the `STEP_COUNT` training steps.

    The selected steps simulate a class of batches that have unusually large gradients. If
    `pattern` is a float, each step is selected with that probability. If `pattern` is
    `(length, period)`, `length` consecutive steps are selected in every `period` steps, at
    an offset that depends on `seed`.
    """
    if isinstance(pattern, float):
        return np.random.default_rng(seed).random(STEP_COUNT) < pattern
    length, period = pattern
    return (STEPS + 37 * seed) % period < length


def count_in_worst_window(flags):
    return np.convolve(flags, np.ones(MEMORY), "valid").max()


PERIODIC = [(1, 2), (1, 3), (1, 50), (1, 700), (1, 1500)]
BLOCKS = [(5, 200), (40, 200), (40, 1500), (300, 1000), (40, MEMORY - 1), (40, 5500)]
RANDOM = [0.002, 0.02, 0.3, 0.5]


@pytest.mark.parametrize("pattern", PERIODIC + BLOCKS + RANDOM, ids=str)
def test_skip_loses_at_most_six_batches_of_a_class_in_any_window(pattern):
    cases = [(10, 0.25), (100, 0.25), (10, 0), (30, 0.4), (100, 0.1), ("10 to 100", 0.1)]
    for seed, (factor, sigma) in enumerate(cases):
        is_member = create_class_mask(pattern, seed)
        norms = sample_lognormal(seed, STEP_COUNT, sigma)
        if factor == "10 to 100":
            class_norms = 10 ** np.random.default_rng(seed).uniform(1, 2, STEP_COUNT)
        else:
            class_norms = factor * norms
        is_skipped = apply_guard("skip", np.where(is_member, class_norms, norms)) == 0
        assert count_in_worst_window(is_skipped & is_member) <= 6, (factor, sigma)


@pytest.mark.parametrize(("pattern", "factor"), [((1, 3), 100), ((40, 1500), 10)])
def test_skip_does_not_lose_an_established_class_again(pattern, factor):
    norms = np.where(create_class_mask(pattern, seed=2), 0.01 * factor, 0.01)
    assert (apply_guard("skip", norms) == 0).sum() == 6


def test_skip_accepts_a_class_whose_norm_stays_while_the_median_falls():
    norms = np.where(STEPS % 1500 >= 1460, 10, np.exp(-STEPS / 1000))
    assert (apply_guard("skip", norms) == 0).sum() == 6


def test_skip_threshold_matches_numpy():
    rng = np.random.default_rng(0)
    norms = np.float32(rng.lognormal(0, 1.2, 1500) * np.exp(-np.arange(1500) / 100))
    rule = ox.spike_threshold(4, max_removed=0, window=21, memory=200, initial=np.inf)
    _, stats, _ = scan_updates(ox.clip_by_adaptive_norm(rule), norms, ox.clipping_stats)

    outliers, expected = [], [np.inf]
    for step, norm in list(enumerate(np.float64(norms)))[1:]:
        median = np.median(norms[max(step - 21, 0) : step])
        remembered = [x[1:] for x in outliers if x[0] >= step // 50 * 50 - 200]
        sixth_norm, sixth_ratio = np.sort([(0, 0)] * 6 + remembered, axis=0)[-6]
        level = min(sixth_norm, sixth_ratio**2 / 4 * median)
        expected.append(max(4 * median, 10 * level))
        if norm > 4 * median:
            outliers.append((step, norm, norm / median))
    np.testing.assert_allclose(stats.current_threshold, expected, rtol=1e-5)


@pytest.mark.parametrize("pattern", [0.01, 0.3, (1, 100), (1, 10), (3, 10)], ids=str)
def test_clip_keeps_three_quarters_of_the_summed_norms(pattern):
    for seed, (factor, sigma) in enumerate([(2.5, 0.5), (3.5, 0), (6, 0.25), (50, 0.5)]):
        factors = np.where(create_class_mask(pattern, seed), factor, 1)
        norms = sample_lognormal(seed, STEP_COUNT, sigma) * factors
        assert apply_guard("clip", norms)[1000:].sum() >= 0.74 * norms[1000:].sum()


@both_guards
@pytest.mark.parametrize(("scale", "factor"), [(1e-20, 100), (1, 100), (1e20, 1e8)])
def test_five_consecutive_spikes_and_a_later_one_are_stopped(guard, scale, factor):
    for start in [50, 497, 1000, 3998, 7013]:
        spikes = start + np.r_[0:5, 205]
        norms = sample_lognormal(start, STEP_COUNT) * np.float32(scale)
        norms[spikes] *= factor
        output = apply_guard(guard, norms)
        assert output[spikes].max() <= (2.5 * scale if guard == "clip" else 0)
        assert (output != norms).mean() < (0.03 if guard == "clip" else 0.001)


@pytest.mark.parametrize(("guard", "sigma"), [("clip", 0.7), ("skip", 0.5)])
def test_spikes_are_stopped_in_a_noisy_run(guard, sigma):
    spikes = np.r_[1000:1005, 1205]
    for seed in range(10):
        norms = sample_lognormal(seed, STEP_COUNT, sigma)
        norms[spikes] = 100
        assert apply_guard(guard, norms)[spikes].max() <= 5


def test_skip_stops_a_spike_far_above_a_recurring_class():
    norms = sample_lognormal(0, STEP_COUNT) * np.where(STEPS % 10 == 9, 10, 1)
    norms[2000] = 1000
    assert apply_guard("skip", norms)[2000] == 0


@both_guards
def test_outliers_expire(guard):
    norms = sample_lognormal(0, STEP_COUNT)
    norms[:2000:10] *= 100
    norms[6000] *= 100
    assert apply_guard(guard, norms)[6000] <= 2


@both_guards
@pytest.mark.parametrize("factor", [0.01, 10, 1000])
def test_a_lasting_change_is_followed_and_later_spikes_are_stopped(guard, factor):
    norms = sample_lognormal(1, STEP_COUNT)
    norms[3000:] *= factor
    norms[3300] *= 100
    output = apply_guard(guard, norms)
    assert (output == norms)[3100:3300].mean() > 0.95
    assert output[3300] <= 3 * factor


@both_guards
def test_noise_from_when_norms_were_larger_does_not_admit_a_spike(guard):
    trend = np.exp(-STEPS / 400)
    norms = sample_lognormal(0, STEP_COUNT, 0.5) * trend
    norms[3000] = 100 * trend[3000]
    assert apply_guard(guard, norms)[3000] <= 3 * trend[3000]


def test_the_loss_scale_affects_only_the_first_step():
    norms = sample_lognormal(2, STEP_COUNT, 1)
    small, large = (apply_guard("clip", norms * x) / x for x in np.float32([2**-20, 2**20]))
    np.testing.assert_allclose(small[1:], large[1:], rtol=1e-5)
    assert large[0] == pytest.approx(2**-20)


def test_skip_ignores_the_loss_and_zero_gradients_by_default():
    ones, is_member = np.ones(STEP_COUNT, np.float32), STEPS % 50 == 49
    values = np.where(is_member, 1.2, ones)
    values[:3] = np.inf, 2.0, 2.1
    assert apply_guard("skip", ones, values).all()
    mostly_zero = is_member * sample_lognormal(0, STEP_COUNT)
    np.testing.assert_array_equal(apply_guard("skip", mostly_zero), mostly_zero)


def test_a_spike_on_the_first_step_does_not_shrink_later_adam_updates():
    norms = sample_lognormal(0, 300)
    expected, _, _ = scan_updates(optax.adam(1.0), norms)
    norms[0] *= 1e4
    actual, _, _ = scan_updates(optax.chain(GUARDS["clip"], optax.adam(1.0)), norms)
    assert actual[200:].mean() == pytest.approx(expected[200:].mean(), rel=0.02)


def test_a_state_created_from_norms_has_their_median_and_no_recurring_level():
    state = GUARDS["skip"].init(0.0)["skip"]
    state = state._replace(rule_state=create_spike_state(np.ones(30), 100))
    assert run_updates(GUARDS["skip"], [60.0, 3.0], state={"skip": state})[0] == [0, 3]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_window_of_a_different_length_is_not_a_spike(reduction):
    guard = ox.skip_spikes(ox.clip_by_adaptive_norm(per_leaf=True))
    tx = ox.accumulate(guard, 99, reduction=reduction)

    @jax.jit
    def collect_metrics(grads, flushes):
        def run_step(state, inputs):
            _, state = tx.update(inputs[0], state, jnp.zeros(64), flush=inputs[1])
            return state, ox.metrics(state)

        return jax.lax.scan(run_step, tx.init(jnp.zeros(64)), (grads, flushes))[1]

    for lengths in [([32] * 60 + [1]) * 2, [2] * 120 + [16] * 120, [32] * 100 + [1] * 200]:
        for mean in (0, 3):
            ends = np.cumsum([*lengths, lengths[-2], lengths[-2]]) - 1
            grads = np.random.default_rng(0).normal(mean, 1, (4000, 64)) / 1000
            # Only the micro-batches of the last optimizer update are scaled into a spike.
            grads[ends[-2] + 1 :] *= 100
            metrics = collect_metrics(np.float32(grads), np.isin(range(4000), ends))
            assert metrics["skip/skipped_steps"][ends[-2:]].tolist() == [0, 1]
            assert metrics["clip/clipped_steps"][ends[-1]] == 0
