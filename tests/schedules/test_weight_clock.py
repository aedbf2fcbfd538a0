import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.helpers import eager_and_jit, run_updates, scan_updates


def create_weighted_sgd(schedule):
    return optax.inject_hyperparams(optax.sgd)(ox.on_weight(schedule))


@eager_and_jit
@pytest.mark.parametrize(
    "schedule", [ox.linear(0, 100, 100), optax.linear_schedule(0, 100, 100)]
)
def test_follows_the_weight_of_earlier_steps(wrap, schedule):
    updates, _ = run_updates(
        create_weighted_sgd(schedule), [-1.0] * 6, wrap, weight=[10, 30, np.nan, -5, 90, 1]
    )
    np.testing.assert_allclose(updates, [0, 10, 40, 40, 40, 100], rtol=1e-6)


def test_advances_by_a_window_under_accumulate():
    tx = ox.accumulate(create_weighted_sgd(ox.linear(1, 101, 100)), 2)
    updates, _ = run_updates(
        tx, [-1.0, -1.0, np.nan, -1.0, -1.0, -1.0], weight=[3, 4, 50, 6, 1, 1]
    )
    np.testing.assert_allclose(updates, [0, 1, 0, 8, 0, 14], rtol=1e-6)


def test_small_steps_still_count_at_1e14():
    # 2e6 is less than half the float32 spacing at 1e14, so a plain float32 sum would ignore
    # it.
    weights = np.array([1e14] + [2e6] * 20_000, np.float32)
    schedule = ox.linear(0, 1, 2 * 10**14)
    updates, _, _ = scan_updates(
        create_weighted_sgd(schedule), -np.ones(len(weights)), weight=weights
    )
    assert updates[-1] == pytest.approx(weights[:-1].sum(dtype=float) / 2e14, rel=1e-6)


def test_missing_weight_or_inject_hyperparams_raises():
    with pytest.raises(ValueError, match="needs each step's weight"):
        run_updates(ox.accumulate(create_weighted_sgd(1.0), 2), [1.0])
    with pytest.raises(ValueError, match="inject_hyperparams"):
        run_updates(optax.sgd(ox.on_weight(1.0)), [1.0])
