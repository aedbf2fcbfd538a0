"""Tests `quantile_threshold` against NumPy."""

import numpy as np
import pytest

import optax_ext as ox
from tests.helpers import sample_lognormal, scan_updates


@pytest.mark.parametrize(
    ("quantile", "window", "include_current"),
    [
        (0, 7, True),
        (0.1, 100, False),
        (0.5, 1, False),
        (0.5, 1, True),
        (0.93, 20, True),
        (1, 5, False),
    ],
)
def test_thresholds_match_numpy(quantile, window, include_current):
    # Rounding to one decimal makes some norms equal to each other, and some zero.
    norms = sample_lognormal(0, 3000, sigma=1).round(1)
    norms[[0, 1, 40]], norms[[2, 50]] = 0, np.nan
    rule = ox.quantile_threshold(
        quantile, window=window, multiplier=1.5, include_current=include_current
    )
    _, stats, _ = scan_updates(ox.clip_by_adaptive_norm(rule), norms, ox.clipping_stats)

    history, expected = [], []
    for norm in norms.astype(np.float64):
        previous_history, history = history, history + [norm] * bool(norm > 0)
        samples = (history if include_current else previous_history)[-window:]
        expected.append(1.5 * np.quantile(samples, quantile) if samples else np.inf)
    finite = np.isfinite(norms)
    np.testing.assert_allclose(
        stats.current_threshold[finite], np.array(expected)[finite], rtol=1e-5
    )


def test_a_changed_window_raises():
    saved = ox.clip_by_adaptive_norm(ox.quantile_threshold(window=10)).init(1.0)
    with pytest.raises(ValueError, match=r"window is 20, .* window of 10"):
        ox.clip_by_adaptive_norm(ox.quantile_threshold(window=20)).update(1.0, saved)


@pytest.mark.parametrize(
    ("name", "value"), [("quantile", 90), ("window", 0), ("window", 2.5), ("multiplier", 0)]
)
def test_invalid_arguments_raise(name, value):
    with pytest.raises(ValueError, match=f"{name} must .* got {value}"):
        ox.quantile_threshold(**{name: value})
