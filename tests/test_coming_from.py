"""Checks the equivalences in `docs/coming-from.md` against the other tools' results.

`record_pytorch.py` records PyTorch's results. Individual schedules of optax and PyTorch are
tested in `schedules/`, and `accumulation/` has more comparisons with `optax.MultiSteps`.
"""

import json
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.helpers import run_updates, scan_updates
from tests.record_pytorch import (
    CLIPPING_CASES,
    COTANGENTS,
    IDS,
    LEARNING_RATE,
    SCALES,
    TABLE_SHAPE,
)
from tests.test_docs import run_page

TESTS = Path(__file__).parent
PYTORCH = json.loads((TESTS / "data/pytorch_values.json").read_text())
GRADS = np.float32(2 + np.cos(np.arange(48)).reshape(12, 4)) * SCALES


def assert_close(actual, expected, rtol=1e-5):
    """Asserts that `actual` is within the relative tolerance `rtol` of `expected`.

    There is no absolute tolerance, because it would accept any value for a tiny gradient.
    """
    np.testing.assert_allclose(actual, expected, rtol=rtol)


@pytest.fixture(scope="module")
def page_namespace():
    return run_page(TESTS.parent / "docs/coming-from.md")


def make_nonfinite_grads(*steps):
    """Returns a copy of `GRADS` with alternating NaN and inf at the indices `steps`."""
    grads = GRADS.copy()
    grads[steps, 0] = np.resize([np.nan, np.inf], len(steps))
    return grads


def test_stabilize_optimizer_matches_documented_optax_chain(page_namespace):
    expected, *_ = scan_updates(page_namespace["optax_tx"], GRADS)
    actual, *_ = scan_updates(page_namespace["tx"], GRADS)
    assert_close(actual, expected)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_accumulate_matches_multisteps_and_its_counters(reduction):
    multi_steps = optax.MultiSteps(
        optax.adam(LEARNING_RATE), 3, use_grad_mean=reduction == "mean"
    )
    expected, counters, _ = scan_updates(
        multi_steps,
        GRADS,
        lambda s: (s.gradient_step, s.mini_step, multi_steps.has_updated(s)),
    )
    tx = ox.accumulate(optax.adam(LEARNING_RATE), 3, reduction=reduction)
    actual, status, _ = scan_updates(tx, GRADS, ox.accumulation_status)
    assert_close(actual, expected)
    chex.assert_trees_all_equal(
        (status.step_count, status.micro_step, status.has_updated), counters
    )


def test_dropped_micro_batch_counts_as_a_call_unlike_in_multisteps():
    multi_steps = optax.MultiSteps(
        optax.sgd(LEARNING_RATE), 3, should_skip_update_fn=optax.skip_not_finite
    )
    optax_updates, *_ = scan_updates(multi_steps, make_nonfinite_grads(1))
    updates, *_ = scan_updates(
        ox.accumulate(optax.sgd(LEARNING_RATE), 3), make_nonfinite_grads(1)
    )
    assert_close(optax_updates[3], -LEARNING_RATE * GRADS[[0, 2, 3]].mean(axis=0))
    assert_close(updates[2], -LEARNING_RATE * GRADS[[0, 2]].mean(axis=0))


@pytest.mark.parametrize("scale", SCALES.tolist())
def test_clipping_matches_optax_except_for_nonfinite_gradients(scale):
    grads = make_nonfinite_grads(10, 11) * np.float32(scale)
    optax_updates, *_ = scan_updates(optax.clip_by_global_norm(2 * scale), grads)
    updates, _, state = scan_updates(ox.clip_by_adaptive_norm(2 * scale), grads)
    assert_close(updates[:10], optax_updates[:10])
    assert np.isnan(optax_updates[10:, 0]).all()
    assert not updates[10:].any()
    assert ox.metrics(state)["clip/nonfinite_steps"] == 2


def test_skipping_matches_apply_if_finite_until_its_error_limit():
    # The learning rate is constant because a schedule would make the results differ: on a
    # skipped step, `skip_spikes` advances a schedule and `apply_if_finite` does not.
    grads = make_nonfinite_grads(2, 5, 6, 9, 10, 11)
    optax_updates, *_ = scan_updates(
        optax.apply_if_finite(optax.adam(LEARNING_RATE), 2), grads
    )
    updates, *_ = scan_updates(ox.skip_spikes(optax.adam(LEARNING_RATE), jnp.inf), grads)
    assert_close(updates[:11], optax_updates[:11])
    assert np.isnan(optax_updates[11, 0])
    assert not updates[11].any()


def test_linear_schedule_of_zero_steps_returns_final_value_unlike_optax():
    assert (optax.linear_schedule(1.0, 2.0, 0)(5), ox.linear(1.0, 2.0, 0)(5)) == (1, 2)


def test_sequence_matches_join_schedules():
    parts, counts = [ox.linear(0.0, 1e-8, 4), ox.constant(0.3), ox.noam(1.0)], np.arange(12)
    expected = jax.vmap(optax.join_schedules(parts, [3, 7]))(counts)
    assert_close(ox.sequence(parts, [3, 7])(counts), expected)


@pytest.mark.parametrize("case", range(len(CLIPPING_CASES)))
def test_clipping_matches_pytorch_except_for_its_epsilon(case):
    (grad, max_norm), (norm, *pytorch_grad) = (
        CLIPPING_CASES[case],
        PYTORCH["clip_grad_norm_"][case],
    )
    (updates,), state = run_updates(ox.clip_by_adaptive_norm(max_norm), [list(grad)])
    assert_close(ox.metrics(state)["clip/pre_clip_norm"], norm)
    assert_close(updates, grad * min(1, max_norm / norm))
    assert_close(pytorch_grad, grad * min(1, max_norm / (norm + 1e-6)))


def compute_table_gradient(table, ids, cotangents):
    def compute_loss(table):
        bags = ox.embedding_bag(table, ids.ravel(), jnp.array([2, 2]), reduction="mean")
        return (bags * cotangents).sum()

    _, grad = ox.sparse_value_and_grad(compute_loss)(table)
    assert isinstance(grad, ox.SparseRows)
    return grad


def train_table(tx):
    """Trains an embedding table with `tx`, and returns the table after each batch."""

    def run_step(carry, batch):
        table, state = carry
        updates, state = tx.update(compute_table_gradient(table, *batch), state, table)
        table = optax.apply_updates(table, updates)
        return (table, state), table

    table = jnp.zeros(TABLE_SHAPE)
    return np.asarray(jax.lax.scan(run_step, (table, tx.init(table)), (IDS, COTANGENTS))[1])


def test_embedding_bag_gradient_matches_pytorch():
    compute_dense_gradient = jax.jit(
        lambda table: ox.densify(compute_table_gradient(table, IDS[0], COTANGENTS[0]))
    )
    assert_close(compute_dense_gradient(jnp.zeros(TABLE_SHAPE)), PYTORCH["EmbeddingBag"])


def test_accumulation_matches_pytorch():
    assert_close(
        train_table(ox.accumulate(optax.sgd(LEARNING_RATE), 2)), PYTORCH["SGD every 2"]
    )


@pytest.mark.parametrize(
    ("name", "recipe", "optax_optimizer"),
    [
        ("Adagrad", "torch_adagrad", optax.adagrad(LEARNING_RATE, 0.0)),
        ("SparseAdam", "torch_sparse_adam", optax.adam(LEARNING_RATE)),
    ],
)
def test_documented_sparse_optimizers_match_pytorch(
    name, recipe, optax_optimizer, page_namespace
):
    expected = np.array(PYTORCH[name])
    # `rtol` is larger than usual because optax computes Adam's bias correction in float32,
    # and PyTorch in float64.
    assert_close(
        train_table(ox.lazy_rows(page_namespace[recipe](LEARNING_RATE))),
        expected,
        rtol=1e-4,
    )
    # The unmodified `optax_optimizer` matches PyTorch in column 0, whose gradients are near
    # 1, but not in column 2, whose gradients are near 1e-8.
    optax_tables = train_table(ox.lazy_rows(optax_optimizer))
    assert_close(optax_tables[..., 0], expected[..., 0], rtol=1e-3)
    assert not np.allclose(optax_tables[..., 2], expected[..., 2], rtol=0.5, atol=0)


def test_sequence_and_record_match_pytorch_sequential_lr():
    parts = [
        ox.linear(LEARNING_RATE * 0.2, LEARNING_RATE * 0.8, 3),
        ox.exponential(LEARNING_RATE, 0.5),
        ox.cosine(LEARNING_RATE, 0.1, 4),
    ]
    schedule = ox.sequence(parts, [3, 7])
    assert_close(schedule(np.arange(12)), PYTORCH["SequentialLR"])
    text = ox.ScheduleRecord(schedule, PYTORCH["last_epoch"]).to_json()
    record = ox.ScheduleRecord.from_json(text)
    assert_close(record.schedule(record.step + np.arange(7)), PYTORCH["resumed"])


COUNTS = np.arange(12)
LINEAR, LINEAR_RATES = ox.linear(0.9, 0.5, 4), np.array([0.9, 0.8, 0.7, 0.6, 0.5])
EXPONENTIAL, EXPONENTIAL_RATES = (
    ox.exponential(0.8, 0.1),
    np.array([0.8, 0.08, 8e-3, 8e-4, 8e-5]),
)
BURN = {
    # The following learning rates are the expected values in the tests of Burn, a Rust
    # library.
    "linear": (LINEAR, [*LINEAR_RATES, 0.5]),
    "exponential": (EXPONENTIAL, EXPONENTIAL_RATES),
    "step": (ox.step_decay(0.5, 3, 0.1), np.repeat([0.5, 0.05, 0.005], 3)),
    "cosine 0.21": (ox.repeat(ox.cosine(0.5, 0.1, 2), 2 + 1), [0.5, 0.3, 0.1, 0.5]),
    "sequential": (
        ox.sequence(
            [ox.linear(0.1, 0.3, 2), ox.exponential(0.5, 0.5), ox.cosine(0.8, 0.0, 2)],
            [2, 5],
        ),
        [0.1, 0.2, 0.5, 0.25, 0.125, 0.8, 0.4, 0.0],
    ),
    # These learning rates are computed with NumPy from Burn's formulas.
    "constant": (ox.constant(0.3), [0.3] * 3),
    "cosine 0.22": (
        ox.repeat(ox.cosine(0.5, 0.1, 4), 4, mirror=True),
        0.3 + 0.2 * np.cos(np.pi * COUNTS / 4),
    ),
    "noam": (
        ox.noam(2.0, 5, 64),
        2 / np.sqrt(64 * 5) * np.minimum((COUNTS + 1) / 5, np.sqrt(5 / (COUNTS + 1))),
    ),
    "Prod": (
        ox.compose(LINEAR, EXPONENTIAL, reduction="prod"),
        LINEAR_RATES * EXPONENTIAL_RATES,
    ),
    "Sum": (
        ox.compose(LINEAR, EXPONENTIAL, reduction="sum"),
        LINEAR_RATES + EXPONENTIAL_RATES,
    ),
    "Avg": (
        ox.compose(LINEAR, EXPONENTIAL, reduction="mean"),
        (LINEAR_RATES + EXPONENTIAL_RATES) / 2,
    ),
}


@pytest.mark.parametrize("name", BURN)
def test_schedules_and_records_match_burn(name):
    schedule, rates = BURN[name]
    assert_close(schedule(np.arange(len(rates))), rates, rtol=1e-9)
    record = ox.ScheduleRecord.from_json(ox.ScheduleRecord(schedule, 2).to_json())
    assert record.schedule(record.step) == pytest.approx(rates[2])


@pytest.mark.parametrize(("reduction", "reduce"), [("sum", np.sum), ("mean", np.mean)])
def test_by_rules_matches_optirs_variable_accumulator(reduction, reduce):
    """Compares `by_rules` with a NumPy port of the Rust library OptiRS's accumulator."""
    rules = [(lambda step: step == 1, 3), (lambda step: step == 1, 9), (lambda s: s > 2, 1)]
    expected, ready = np.zeros_like(GRADS), np.zeros(len(GRADS), bool)
    start, target = 0, 2
    while start < len(GRADS):
        target = next(
            (steps for condition, steps in rules if condition(ready.sum())), target
        )
        window, start = GRADS[start : start + target], start + target
        expected[start - 1], ready[start - 1] = reduce(window, axis=0), True

    tx = ox.accumulate(optax.identity(), ox.by_rules(2, *rules), reduction=reduction)
    actual, status, _ = scan_updates(tx, GRADS, ox.accumulation_status)
    assert_close(actual, expected)
    np.testing.assert_array_equal(status.has_updated, ready)
    np.testing.assert_array_equal(status.step_count, ready.cumsum())
