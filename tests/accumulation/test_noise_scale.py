import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.helpers import scan_updates

PARAMETER_COUNT = 400


def sample_gradients(noise_scale, call_count, seed=0):
    """Returns `call_count` noisy micro-batch gradients, and the weight of each.

    The mean gradient has norm 1. The noise of each gradient has a total variance of
    `noise_scale` divided by the gradient's weight.
    """
    rng = np.random.default_rng(seed)
    weights = rng.integers(1, 40, call_count).astype(np.float32)
    noise = rng.standard_normal((call_count, PARAMETER_COUNT)) * np.sqrt(
        noise_scale / weights[:, None]
    )
    return (1 + noise) / PARAMETER_COUNT**0.5, weights


def run_policy(policy, grads, weights, **options):
    """Accumulates `grads` with `policy`, which decides when the optimizer updates.

    Returns two arrays with one element for each optimizer update: the estimated gradient
    noise scale, and the number of micro-batches that were accumulated for the update.
    """
    tx = ox.accumulate(optax.identity(), policy, **options)
    history = scan_updates(tx, grads, ox.metrics, weight=weights)[1]
    closed = history["accumulate/has_updated"]
    lengths = np.diff(np.flatnonzero(closed), prepend=-1)
    return history["accumulate/noise_scale"][closed], lengths


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_estimate_matches_numpy_reference(reduction):
    grads, weights = sample_gradients(100, 300)
    grads[4], weights[9] = np.nan, 0
    policy = ox.by_noise_scale(3, 3, decay=0.9)
    actual, _ = run_policy(policy, grads, weights, reduction=reduction)

    averages, expected = np.zeros(2), []
    for step, window in enumerate(np.split(np.arange(300), 100)):
        window = window[np.isfinite(grads[window, 0]) & (weights[window] > 0)]
        g, n = grads[window], weights[window].astype(float)
        square_of_mean = np.sum((n @ g / n.sum()) ** 2)
        noise = (n @ np.sum(g**2, 1) - n.sum() * square_of_mean) / (len(n) - 1)
        signal = square_of_mean - noise / n.sum()
        averages += max(0.1, 1 / (step + 1)) * (np.array([noise, signal]) - averages)
        expected.append(averages[0] / averages[1])
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize(("noise_scale", "seed"), [(10, 0), (200, 1), (1000, 0)])
def test_estimate_and_window_length_match_known_noise_scale(noise_scale, seed):
    estimates, lengths = run_policy(
        ox.by_noise_scale(2, 100), *sample_gradients(noise_scale, 4000, seed)
    )
    assert estimates[-1] == pytest.approx(noise_scale, rel=0.1)
    assert lengths[0] == 2
    assert lengths[-40:].mean() == pytest.approx(max(noise_scale / 20 + 0.7, 2), rel=0.1)


def test_windows_stay_within_bounds():
    grads, weights = sample_gradients(1e9, 200)
    assert set(run_policy(ox.by_noise_scale(3, 5), grads, weights)[1]) == {3, 5}
    estimates, lengths = run_policy(ox.by_noise_scale(3, 5), np.ones((30, 2)), weights[:30])
    assert set(lengths) == {3}
    assert estimates.max() < 1e-3


def test_estimate_keeps_updating_with_min_steps_of_one():
    low_noise, high_noise = sample_gradients(0.1, 100), sample_gradients(100, 3000)
    _, lengths = run_policy(
        ox.by_noise_scale(1, 20),
        *map(np.concatenate, zip(low_noise, high_noise, strict=True)),
    )
    assert lengths[:9].tolist() == [2, 1, 1, 1, 1, 1, 1, 1, 2]
    assert lengths[-20:].mean() > 4


@pytest.mark.parametrize(
    ("factor", "index"), [(1e15, 0), (1e15, 2000), (1e30, 0), (1e30, 2000)]
)
def test_spike_does_not_dominate_estimate(factor, index):
    grads, weights = sample_gradients(100, 4000)
    grads[index] *= factor
    estimates, _ = run_policy(ox.by_noise_scale(2, 50), grads, weights)
    assert estimates[-1] == pytest.approx(100, rel=0.1)


@pytest.mark.parametrize(
    ("bounds", "message"), [((0, 4), "min_steps .* 0"), ((4, 2), "max_steps .* 2")]
)
def test_invalid_bounds_raise(bounds, message):
    with pytest.raises(ValueError, match=message):
        ox.by_noise_scale(*bounds)
