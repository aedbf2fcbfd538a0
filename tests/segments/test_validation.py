"""Tests how segment reductions handle padding and invalid arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.helpers import eager_and_jit

TABLE = np.arange(1.0, 301.0, dtype=np.float32)


@pytest.mark.parametrize(
    ("dtype", "x64", "is_jitted"),
    [
        ("int8", False, True),
        ("uint8", True, False),
        ("int16", False, False),
        ("uint32", False, True),
        ("int64", False, False),
        ("int64", True, True),
        ("uint64", False, False),
        ("uint64", True, True),
    ],
)
def test_indices_of_any_integer_dtype(dtype, x64, is_jitted):
    wrap = jax.jit if is_jitted else lambda f: f

    def compute_results(indices, lengths):
        return (
            ox.embedding_bag(TABLE, indices, lengths, padding_index=-1),
            ox.lengths_reduce(TABLE, lengths),
            ox.segment_reduce(TABLE[:200], indices, 300, indices_are_sorted=True)[:3],
        )

    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"):
        actual = wrap(compute_results)(
            np.full(200, 2, dtype), np.array([100, 0, 100], dtype)
        )
    np.testing.assert_array_equal(actual, [[300, 0, 300], [5050, 0, 15050], [0, 0, 20100]])


def test_new_lengths_do_not_recompile():
    traces = []
    bag = jax.jit(lambda *arguments: traces.append(1) or ox.embedding_bag(*arguments))
    compute_results = [
        bag(TABLE, np.arange(3), np.array(x)).tolist() for x in ([1, 2], [3, 0], [0, 1])
    ]
    assert (compute_results, traces) == ([[1, 5], [6, 0], [0, 1]], [1])


def test_out_of_range_ids_and_unused_indices_are_padding():
    assert ox.segment_reduce(
        [1.0, 2.0, 4.0, 8.0], np.array([-1, 1, 2, 2**32 + 1]), 2
    ).tolist() == [0, 2]
    for bag in (ox.embedding_bag, jax.jit(ox.embedding_bag)):
        assert bag(TABLE, np.array([4, -7, 999]), np.array([1])).tolist() == [5]


@pytest.mark.parametrize(
    ("reduction", "indices", "lengths", "invalid_bags", "message"),
    [
        ("sum", [0, 300, 2], [1, 2, 0], [1], r"indices\[1\] is 300"),
        ("max", [0, 300, 2], [1, 2, 0], [1], r"indices\[1\] is 300"),
        ("logsumexp", [0, 1, -1], [1, 0, 2], [2], r"indices\[2\] is -1"),
        ("mean", [2**32 + 1, 1, 2], [2, 0, 1], [0], r"indices\[0\] is 4294967297"),
        ("max", [0, 1, 2], [1, -1, 1], [1, 2], r"lengths\[1\] is -1"),
        ("mean", [0, 1, 2], [-1, 0, 0], [0, 1, 2], r"lengths\[0\] is -1"),
        ("logsumexp", [0, 1, 2], [1, 1, 2], [2], "sum to 4, but there are only 3"),
        ("sum", [0, 1, 2], [1, 2**31 - 1, 2**31 - 1], [1, 2], "sum to 4294967295"),
    ],
)
def test_invalid_input_raises_or_is_nan(reduction, indices, lengths, invalid_bags, message):
    with pytest.raises(ValueError, match=message):
        ox.embedding_bag(TABLE, indices, lengths, reduction)
    bag = jax.jit(ox.embedding_bag, static_argnums=3)
    with jax.enable_x64():
        result, vjp_fn = jax.vjp(
            lambda t: bag(t, np.array(indices), np.array(lengths), reduction), TABLE
        )
        (gradient,) = vjp_fn(np.ones(3, np.float32))
    assert np.flatnonzero(np.isnan(result)).tolist() == invalid_bags
    tx = ox.skip_spikes(optax.identity())
    assert (
        ox.metrics(tx.update(gradient, tx.init(gradient))[1])["skip/nonfinite_steps"] == 1
    )


def test_invalid_lengths_in_lengths_reduce():
    with pytest.raises(ValueError, match="only 300 rows"):
        ox.lengths_reduce(TABLE, jnp.array([301]))
    value, gradient = jax.jit(jax.value_and_grad(lambda x, n: ox.lengths_reduce(x, n)[0]))(
        TABLE, [301]
    )
    assert np.isnan(value)
    assert np.isnan(gradient).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ox.lengths_reduce(TABLE, [1], "avg"), "reduction .* 'avg'"),
        (lambda: ox.lengths_reduce(TABLE, [1.0]), "lengths must hold integers"),
        (lambda: ox.lengths_reduce(TABLE, [[1]]), "lengths must be 1-D"),
        (lambda: ox.lengths_reduce(1.0, [1]), "axis of rows"),
        (lambda: ox.lengths_reduce([1j], [1], "max"), "complex"),
        (lambda: ox.lengths_reduce(TABLE, [1], "max", weights=TABLE), "weights need"),
        (lambda: ox.lengths_reduce(TABLE, [1], weights=[1.0]), r"shape \(300,\)"),
        (lambda: ox.segment_reduce(TABLE, [0], 1), "1 ids for 300 rows"),
        (lambda: ox.segment_reduce([1.0], [0], -1), "num_segments"),
        (
            lambda: jax.jit(ox.segment_reduce)([1.0], [0], 1),
            "num_segments cannot be traced",
        ),
        (lambda: ox.embedding_bag(TABLE, 0), "an axis to hold a bag"),
        (
            lambda: ox.embedding_bag(TABLE, [[0, 1]], [1, 1]),
            r"lengths must have shape \(1,\)",
        ),
        (lambda: ox.embedding_bag(TABLE, [[0, 1]], [3]), r"lengths\[0\] is 3"),
        (
            lambda: ox.lengths_reduce(np.ones((2, 3)), [2], weights=np.ones((2, 1))),
            r"\(2,\) or \(2, 3\)",
        ),
        (lambda: ox.lengths_reduce(np.int64([2**40]), [1]), "do not fit in int32"),
        (lambda: ox.segment_softmax([1j], [0], 1), "must be real"),
        (lambda: ox.lengths_softmax([1.0], [2]), "only 1 rows"),
        (lambda: ox.segment_normalize([1.0], [0], 1, eps=-1), "eps"),
        (lambda: ox.embedding_bag(TABLE, [[0, 1]], "mean"), "reduction='mean'"),
        (lambda: ox.embedding_bag(TABLE, [[0, 1], [2]]), "indices .* differ in length"),
        (lambda: ox.embedding_bag(TABLE, [[0, 400]]), r"indices\[0, 1\] is 400"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "logsumexp"])
def test_invalid_input_is_nan_in_forward_mode_too(reduction):
    def compute_last_bag(table, lengths):
        return ox.embedding_bag(table, np.arange(3), lengths, reduction)[-1]

    assert np.isnan(jax.jit(jax.jacfwd(compute_last_bag))(TABLE, np.array([1, -1]))).all()


@eager_and_jit
def test_nested_lists(wrap):
    assert wrap(ox.embedding_bag)(TABLE, [[0, 1], [2, 3]]).tolist() == [3, 7]


@pytest.mark.parametrize(
    ("dtype", "padding"), [("int64", 2**32 - 1), ("uint64", 2**40), ("int64", -7)]
)
def test_a_padding_index_of_any_size(dtype, padding):
    indices = np.array([[0, padding]], dtype)
    assert ox.embedding_bag(TABLE, indices, padding_index=padding).tolist() == [1]


def test_float32_result_is_not_rounded_to_the_table_dtype():
    table = jnp.full(1, 1000, jnp.float16)
    assert ox.embedding_bag(table, [[0] * 100], dtype=jnp.float32).tolist() == [100_000]


@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "logsumexp"])
@pytest.mark.parametrize("bags", [[[3, 7], [4, 300], [8, 9]], [[4, -1]]])
def test_invalid_index_affects_only_its_bag(reduction, bags):
    bags = np.array(bags)
    is_valid = bags[:, 0] != 4

    @jax.jit
    @jax.grad
    def compute_gradient(table, bags, mask):
        return ox.embedding_bag(table / 100, bags, reduction=reduction).sum(where=mask)

    expected = compute_gradient(TABLE, bags % 300, is_valid)
    np.testing.assert_array_equal(compute_gradient(TABLE, bags, is_valid), expected)
    expected = expected.at[4].set(np.nan)
    np.testing.assert_array_equal(compute_gradient(TABLE, bags, is_valid | True), expected)


@eager_and_jit
@pytest.mark.parametrize("padding", [None, 1])
def test_invalid_indices_can_be_ignored(wrap, padding):
    def sum_bag_means(table, bags):
        options = {"padding_index": padding, "on_invalid": "ignore"}
        return ox.embedding_bag(table, bags, reduction="mean", **options).sum()

    value, gradient = wrap(jax.value_and_grad(sum_bag_means))(
        TABLE, np.array([[0, -5, 4, 300]])
    )
    assert (value, np.flatnonzero(gradient).tolist(), gradient[0]) == (3, [0, 4], 0.5)


def test_sqrtn_takes_weights_of_any_size():
    weights = np.float32([3e30, 4e30, 3e-30, 4e-30])
    actual = ox.lengths_reduce(np.ones(4), [2, 2], "sqrtn", weights=weights)
    np.testing.assert_allclose(actual, [1.4, 1.4], rtol=1e-6)
