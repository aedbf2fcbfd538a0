"""Compares sparse and dense gradients in clipping, statistics and accumulation."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.sparse.helpers import (
    USED_ROW_COUNT,
    create_batches,
    create_params,
    create_step,
    densify_rows,
    run_training,
)

LAZY = ox.lazy_rows(optax.adagrad(0.1))
CHAINS = {
    "clip": optax.chain(ox.clip_by_adaptive_norm(), LAZY),
    "clip_per_leaf": optax.chain(ox.clip_by_adaptive_norm(per_leaf=True), optax.sgd(0.1)),
    "skip": ox.skip_spikes(LAZY),
    "skip_frozen_table": ox.skip_spikes(
        optax.partition(
            {"table": optax.set_to_zero(), "bias": LAZY}, {"table": "table", "bias": "bias"}
        )
    ),
    "skip_dense_inner": ox.skip_spikes(optax.adam(0.1)),
    "statistics": optax.chain(
        ox.clip_by_adaptive_norm(50.0),
        ox.collect_statistics(per_leaf=True, zero_tolerance=0.1),
        LAZY,
        ox.collect_statistics("update", every=2, stacked={"table": True, "bias": False}),
    ),
    "accumulate_dense_inner": ox.accumulate(optax.adam(0.1), 3, reduction="sum"),
    "everything": ox.accumulate(
        ox.skip_spikes(
            optax.chain(ox.collect_statistics(), ox.clip_by_adaptive_norm(), LAZY)
        ),
        ox.by_noise_scale(2, 3),
    ),
    "partition": ox.accumulate(
        optax.partition(
            {"table": ox.rowwise_adagrad(0.1), "bias": optax.adam(0.1)},
            {"table": "table", "bias": "bias"},
        ),
        2,
    ),
}


@pytest.mark.parametrize("tx", CHAINS.values(), ids=CHAINS)
def test_sparse_gradient_matches_dense_gradient(tx):
    data, weight = create_batches(12), [3.0, 1.0, 0.0, 2.0] * 3
    data[5][1][:] *= 100
    data[7][1][:] = np.nan
    sparse, dense = (
        run_training(tx, data, is_sparse, weight=weight) for is_sparse in (True, False)
    )
    chex.assert_trees_all_close(
        *((params, ox.metrics(state)) for params, state in (sparse, dense)),
        rtol=1e-4,
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("offset", "scale", "row_count"),
    [
        (0, 1, 1000),
        (5, 1e-4, USED_ROW_COUNT),
        (5, 1e-4, 1000),
        (-5, 1e25, USED_ROW_COUNT),
        (-5, 1e25, 1000),
    ],
)
def test_statistics_count_untouched_rows_as_zeros(offset, scale, row_count):
    indices, rows = (
        np.arange(USED_ROW_COUNT),
        (create_batches(1, USED_ROW_COUNT)[0][1] + offset) * np.float32(scale),
    )
    stats = ox.gradient_statistics(ox.SparseRows(indices, rows, (row_count, 4)))
    x = densify_rows(indices, rows, row_count)
    expected = x.mean(), x.std(), x.max(), x.min(), np.linalg.norm(x), (x == 0).sum()
    np.testing.assert_allclose(stats, (*expected, abs(x).mean(), 0, x.size), rtol=1e-5)


def test_window_can_mix_sparse_and_dense_gradients():
    tx, (first, second) = ox.accumulate(LAZY, 2), create_batches(2)
    expected, _ = run_training(tx, [first, second], sparse=False)
    for sparsity in ([True, False], [False, True]):
        carry = create_params(), tx.init(create_params())
        for sparse, (indices, rows, bias) in zip(sparsity, [first, second], strict=True):
            rows = rows if sparse else jnp.asarray(densify_rows(indices, rows))
            carry = jax.jit(create_step(tx, sparse))(*carry, (indices, rows, bias))
        chex.assert_trees_all_close(carry[0], expected, atol=1e-6)


def test_dropped_micro_batch_touches_no_rows():
    tx = ox.accumulate(ox.lazy_rows(optax.adamw(0.1, weight_decay=1.0)), 3)
    data = create_batches(3)
    for row, (indices, _, _) in enumerate(data):
        indices[:] = row
    data[0][1][0] = np.inf
    params, _ = run_training(tx, data, weight=[1, 2, 0])
    assert np.flatnonzero(
        (params["table"] != create_params()["table"]).any(1)
    ).tolist() == [1]


@pytest.mark.parametrize(
    ("wrapper", "dense_tx"),
    [
        # On `SparseRows`, AdamW raises TypeError and Adagrad raises ValueError.
        (ox.skip_spikes, optax.adamw(0.1)),
        (ox.skip_spikes, optax.chain(optax.adagrad(0.1), optax.add_decayed_weights(0.1))),
        (lambda tx: ox.accumulate(tx, 1), optax.adamw(0.1)),
    ],
)
def test_partition_can_use_lazy_rows_for_only_one_table(wrapper, dense_tx):
    adamw, params = optax.adamw(0.1), dict.fromkeys("ab", jnp.ones((5, 2)))
    tx = wrapper(
        optax.partition({"a": ox.lazy_rows(adamw), "b": dense_tx}, {"a": "a", "b": "b"})
    )

    @jax.jit
    def run_step(params):
        grads = {key: ox.SparseRows([3], jnp.ones((1, 2)), (5, 2)) for key in params}
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])

    changed_rows = {key: (x != 1).any(1).sum() for key, x in run_step(params).items()}
    assert changed_rows == {"a": 1, "b": 5}


STACKED = {"stack": True, "kernel": False}
DECAY = optax.adamw(0.1, weight_decay=1.0)


def update_stack_and_kernel(tx):
    """Takes one step of `tx`, and returns the two updated parameters of shape `[2, 5, 3]`.

    "stack" holds two embedding tables and gets a `SparseRows` gradient. "kernel" gets a
    dense gradient.
    """
    params = dict.fromkeys(STACKED, jnp.ones((2, 5, 3)))
    # Only one row of each `[5, 3]` slice of the kernel's gradient is nonzero.
    kernel_grad = jnp.zeros((2, 5, 3)).at[:, 0].set(1.0)

    def run_step(params):
        stack_grad = ox.SparseRows([1, 7], jnp.ones((2, 3)), (2, 5, 3), stacked=True)
        grads = {"stack": stack_grad, "kernel": kernel_grad}
        return ox.apply_gradients(tx, grads, tx.init(params), params)[0]

    return jax.jit(run_step)(params)


@pytest.mark.parametrize(
    "inner",
    [
        ox.lazy_rows(DECAY, stacked=STACKED),
        ox.rowwise_adagrad(0.1, stacked=STACKED),
        optax.partition({True: ox.lazy_rows(DECAY), False: ox.lazy_rows(DECAY)}, STACKED),
    ],
    ids=["lazy_rows", "rowwise_adagrad", "partition"],
)
def test_accumulate_does_not_identify_stacks_by_shape(inner):
    chex.assert_trees_all_close(
        update_stack_and_kernel(ox.accumulate(inner, 1)),
        update_stack_and_kernel(inner),
        rtol=1e-6,
    )


@pytest.mark.parametrize(
    "wrapper",
    [ox.skip_spikes, lambda tx: ox.accumulate(ox.skip_spikes(tx), 1)],
    ids=["skip", "accumulate"],
)
def test_stack_densified_by_wrapper_is_still_updated_by_row(wrapper):
    # `clip_by_global_norm` needs dense gradients, so `wrapper` converts the `SparseRows`
    # gradient of `params["stack"]` to an array before it calls `inner`.
    inner = optax.chain(optax.clip_by_global_norm(9.0), ox.lazy_rows(DECAY))
    params = update_stack_and_kernel(wrapper(inner))
    assert np.flatnonzero((params["stack"] != 1).any(2)).tolist() == [1, 7]
    assert (params["kernel"] != 1).all()
