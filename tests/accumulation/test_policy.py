import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.helpers import run_updates, scan_updates


def get_window_lengths(steps, call_count, **extras):
    tx = ox.accumulate(optax.identity(), steps)
    _, status, _ = scan_updates(tx, np.ones(call_count), ox.accumulation_status, **extras)
    return np.diff(np.flatnonzero(status.has_updated), prepend=-1).tolist()


def test_first_true_rule_sets_target_and_last_target_persists():
    steps = ox.by_rules(
        2, (lambda s: s == 2, 3), (lambda s: s == 2, 9), (lambda s: s == 4, 1)
    )
    assert get_window_lengths(steps, 12) == [2, 2, 3, 3, 1, 1]


def test_rule_applies_to_first_window():
    state = ox.accumulate(optax.identity(), ox.by_rules(2, (lambda s: s < 1, 5))).init(1.0)
    assert ox.accumulation_status(state).target == 5


def test_scheduled_target_rounds_up_to_at_least_one():
    assert get_window_lengths(optax.linear_schedule(-1.5, 3.0, 3), 10) == [1, 1, 2, 3, 3]
    assert get_window_lengths(lambda step: 3.0000002, 6) == [3, 3]


def test_custom_policy_with_state():
    doubling = ox.WindowPolicy(
        gauge=lambda target, window: (window.contributors, target),
        init=lambda: 1,
        update=lambda target, window, norms: 2 * target,
    )
    weights = np.array([1, 0, 1, 1, 1, 1, 1, 1])
    assert get_window_lengths(doubling, 8, weight=weights) == [1, 3, 4]


def test_policy_state_that_would_be_truncated_raises():
    policy = ox.WindowPolicy(
        lambda k, window: (window.micro_step, k), lambda: 1, lambda k, *_: 1.5 * k
    )
    with pytest.raises(ValueError, match="have init return a float"):
        get_window_lengths(policy, 2)


def test_invalid_rules_raise():
    with pytest.raises(ValueError, match=r"initial .* 0"):
        ox.by_rules(0)
    with pytest.raises(ValueError, match=r"rules\[0\] must be \(condition, steps\)"):
        ox.by_rules(1, (4, lambda s: s > 1))
    with pytest.raises(ValueError, match=r"steps of rules\[0\] .* -1"):
        ox.by_rules(1, (lambda s: s > 1, -1))
    tx = ox.accumulate(optax.identity(), ox.by_rules(1, (lambda s: s > 1 and s < 5, 2)))
    with pytest.raises(ValueError, match=r"rules\[0\] .* Write \(a\) & \(b\)"):
        run_updates(tx, [1.0])


def test_by_weight_closes_when_budget_is_reached():
    weights = np.array([4, 6, 9, 9, 50, 5, np.nan, 0, 5, 3])
    assert get_window_lengths(ox.by_weight(10), len(weights), weight=weights) == [
        2,
        2,
        1,
        4,
    ]
    _, state = run_updates(
        ox.accumulate(optax.identity(), ox.by_weight(10)), [1.0], weight=[4]
    )
    assert ox.accumulation_status(state)[1:4] == pytest.approx((1, 10, 0.4))


def test_by_weight_schedule_receives_total_weight():
    policy = ox.by_weight(ox.linear(1e10, 4e10, 3e10))
    assert get_window_lengths(policy, 11, weight=np.full(11, 1.01e10)) == [1, 2, 4, 4]


def test_invalid_budget_or_missing_weight_raises():
    with pytest.raises(ValueError, match=r"budget .* 0"):
        ox.by_weight(0)
    with pytest.raises(ValueError, match="needs each micro-batch's weight"):
        run_updates(ox.accumulate(optax.identity(), ox.by_weight(10)), [1.0])


def test_saved_target_is_limited_to_maximum_of_new_rules():
    old_tx = ox.accumulate(optax.identity(), ox.by_rules(2, (lambda s: s == 1, 8)))
    _, state = run_updates(old_tx, [1.0] * 13)
    assert ox.accumulation_status(state).target == 8
    new_tx = ox.accumulate(optax.identity(), ox.by_rules(2, (lambda s: s == 50, 4)))
    status = ox.accumulation_status(run_updates(new_tx, [1.0], state=state)[1])
    assert (status.has_updated, status.target) == (True, 4)
