"""Tests derivatives that sum so many terms that a float32 running sum is inaccurate."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext as ox
from tests.segments.helpers import reduce_in_float64

pytestmark = [pytest.mark.optimized, pytest.mark.slow]

SIZE = 10**6
# A bag is a run of `LENGTHS[i]` indices whose table rows are reduced together. Bag 0 looks
# up only row 1. Bag 1 looks up row 1, other rows, and the padding index -1.
LENGTHS = np.array([SIZE - 5000, 4000, 0])
INDICES = np.r_[np.ones(SIZE - 5000, int), np.arange(5000) % 7 - 1]
BAGS = np.where(INDICES < 0, 3, np.repeat([0, 1, 3], [SIZE - 5000, 4000, 1000]))


def create_table(row_count):
    return jnp.asarray(np.random.default_rng(0).random((row_count, 2), np.float32))


def compute_entry_derivatives(table, reduction, weights):
    """Returns the float64 derivative of `embedding_bag` for each element of `INDICES`.

    Row `i` of the result is the derivative of the output of bag `BAGS[i]` with respect to
    the looked-up row `table[INDICES[i]]`. It is 0 for padding.
    """
    rows, result = np.asarray(table, np.float64)[INDICES], np.zeros((SIZE, 2))
    for inside in (BAGS == 0, BAGS == 1):
        x = rows[inside]
        fractions = {"max": x == x.max(0), "logsumexp": np.exp(x)}.get(reduction)
        result[inside] = (
            weights[inside, None] if fractions is None else fractions / fractions.sum(0)
        )
    return result


@pytest.mark.parametrize(
    ("reduction", "row_count"), [("sum", 2 * SIZE), ("max", 6), ("logsumexp", 6)]
)
def test_gradient_and_tangent_of_a_bag(reduction, row_count):
    table = create_table(row_count)
    weights = np.full(SIZE, 0.1, np.float32) if reduction == "sum" else None

    @jax.jit
    def compute_derivatives(table, indices, weights):
        def compute_bags(table):
            return ox.embedding_bag(
                table, indices, LENGTHS, reduction, weights=weights, padding_index=-1
            )

        return jax.grad(lambda t: compute_bags(t).sum())(table), jax.jvp(
            compute_bags, [table], [table]
        )[1]

    gradient, tangent = compute_derivatives(table, INDICES, weights)
    derivative, by_row, by_bag = (
        compute_entry_derivatives(table, reduction, weights),
        np.zeros((row_count, 2)),
        np.zeros((4, 2)),
    )
    np.add.at(by_row, INDICES, derivative)
    np.add.at(by_bag, BAGS, derivative * np.asarray(table)[INDICES])
    np.testing.assert_allclose(gradient, by_row, rtol=1e-4)
    np.testing.assert_allclose(tangent, by_bag[:3], rtol=1e-4)


@pytest.mark.parametrize("reduction", ["mean", "var", "argmax"])
def test_reductions_over_several_chunks(reduction):
    rng = np.random.default_rng(0)
    rows, ids = rng.normal(9, 1, (20_011, 4, 8)).astype("float16"), rng.zipf(2, 20_011) - 2
    weights = None if reduction == "argmax" else rng.random((20_011, 4), np.float32)
    actual = ox.segment_reduce(rows, ids, 9, reduction, weights=weights)
    expected = reduce_in_float64(rows, ids, 9, reduction, weights)
    np.testing.assert_allclose(actual, expected, rtol=1e-3 * (weights is not None))


def test_under_vmap_with_one_long_member():
    indices = np.stack([np.zeros(SIZE, int), np.arange(SIZE) % 500 + 1]).reshape(
        2, 1000, -1
    )

    def loss_fn(table, indices):
        return 0.1 * jax.vmap(ox.embedding_bag, (None, 0))(table, indices).sum()

    gradient = jax.jit(jax.grad(loss_fn))(jnp.ones(501), indices)
    np.testing.assert_allclose(gradient, 0.1 * np.bincount(indices.ravel()), rtol=1e-4)


@pytest.mark.parametrize("row_count", [6, 2 * SIZE])
def test_a_sparse_gradient(row_count):
    @jax.jit
    def compute_gradient(table, indices):
        return ox.densify(
            ox.sparse_value_and_grad(lambda t: 0.1 * t[indices].sum())(table)[1]
        )

    counts = np.bincount(INDICES % row_count, minlength=row_count)
    np.testing.assert_allclose(
        compute_gradient(create_table(row_count), INDICES)[:, 0], 0.1 * counts, rtol=1e-4
    )


def test_splitting_frequent_rows_does_not_leak_nan_or_inf():
    indices = np.tile([0] * 8 + [1, 2], (30_000, 1))

    @jax.jit
    def compute_gradients(indices, weights):
        def sum_weighted_bags(weights):
            table = jnp.array([1.0, 2.0, np.nan])
            return ox.embedding_bag(table, indices, weights=weights, padding_index=2).sum()

        def sum_logsumexp(table):
            modified = indices.at[15_000:, 9].set(1)
            return ox.embedding_bag(table, modified, reduction="logsumexp").sum()

        return jax.grad(sum_weighted_bags)(weights), jax.grad(sum_logsumexp)(
            jnp.array([0.0, 0, 100])
        )

    by_weight, by_row = compute_gradients(indices, np.ones(indices.shape, np.float32))
    np.testing.assert_array_equal(by_weight, np.array([1, 2, 0])[indices])
    # The gradient of row 1 is a sum of 45,000 terms, too few for `embedding_bag` to split
    # it into partial sums. Each term adds a relative error of 1.5e-8, hence `rtol`.
    np.testing.assert_allclose(by_row, [12_000, 3000, 15_000], rtol=7e-4)


REMAT3 = """
import jax, jax.numpy as jnp, optax_ext as ox
for count in (4, 2**18 + 2):
    ids, table = jnp.arange(count) % 2, jnp.ones(2)
    bag = lambda table: ox.embedding_bag(table, ids[None], reduction="mean").sum()
    print(*jax.jit(jax.grad(bag))(table).round(3))
print(*jax.grad(lambda x: ox.segment_reduce(x, [0, 0], 1, "logsumexp").sum())(table))
"""


def test_gradients_with_jax_remat3():
    environment = {**os.environ, "JAX_REMAT3": "1"}
    printed = subprocess.check_output([sys.executable, "-c", REMAT3], env=environment)
    assert list(map(float, printed.split())) == pytest.approx([0.5] * 6)


@pytest.mark.parametrize("case", ["sparse", "tied", "unmarked", "inside_cond"])
def test_bag_gradient_is_accurate_in_sparse_value_and_grad(case):
    """Checks the accuracy of the gradient of a table row that is looked up a million times.

    For a dense gradient, `embedding_bag` must split the long sum into partial sums to keep
    it accurate. Only in the "sparse" case, where the gradient is a `SparseRows`, may it
    omit that split.
    """

    def loss_fn(tables, indices):
        def sum_bags():
            return 0.1 * ox.embedding_bag(tables[0], indices).sum()

        if case == "inside_cond":
            loss = jax.lax.cond(indices[0, 0] == 0, sum_bags, lambda: 0.0)
        else:
            loss = sum_bags() + (tables[0].sum() if case == "tied" else 0)
        return loss + tables[1][indices[0]].sum()

    @jax.jit
    def compute_gradient(tables, indices):
        where = [False, True] if case == "unmarked" else None
        gradient = ox.sparse_value_and_grad(loss_fn, where=where)(tables, indices)[1][0]
        assert isinstance(gradient, ox.SparseRows) == (case == "sparse")
        return ox.densify(gradient)

    gradient = compute_gradient([jnp.ones(2 * SIZE)] * 2, np.zeros((1000, 1000), int))
    np.testing.assert_allclose(gradient[0], 0.1 * SIZE + (case == "tied"), rtol=1e-4)
