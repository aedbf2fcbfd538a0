import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optax_ext as ox
from tests.helpers import eager_and_jit
from tests.sparse.helpers import create_batches, create_params, densify_rows, run_training


@pytest.mark.parametrize("row_count", [5, 60, 2**31 - 1])
def test_duplicates_are_summed(row_count):
    @jax.jit
    def coalesce_rows(indices, rows):
        sparse = ox.SparseRows(indices, rows, (row_count,))
        return sparse.indices, sparse.rows

    values = st.integers(-2, 70) | st.integers(0, 15).map(lambda x: x << 27)

    @given(st.lists(values, min_size=12, max_size=12))
    def check_sums(indices):
        indices, rows = np.array(indices), 2.0 ** np.arange(12)
        distinct, sums = jax.device_get(coalesce_rows(indices, rows))
        expected = [
            (i, rows[indices == i].sum()) for i in np.unique(indices) if 0 <= i < row_count
        ]
        assert (
            sorted(
                zip(distinct[distinct < row_count], sums[distinct < row_count], strict=True)
            )
            == expected
        )
        assert not sums[distinct == row_count].any()

    check_sums()


def test_nan_in_padding_rows_is_ignored():
    (indices, rows, _), shape = *create_batches(1, 20_000, 9000, 64), (10**5, 64)
    rows[indices < 0] = np.nan
    sparse = ox.SparseRows(indices, rows, shape)
    np.testing.assert_allclose(
        sparse.todense(), densify_rows(indices, rows, 10**5), atol=1e-5
    )
    assert not np.asarray(sparse.rows)[sparse.indices == 10**5].any()


def test_64_bit_index_does_not_wrap():
    assert not ox.SparseRows(np.array([2**32 + 1]), jnp.ones(1), (3,)).todense().any()


def test_addition_and_scaling_work_and_other_operations_raise():
    a, b = ox.SparseRows([1, 1], jnp.ones(2), (3,)), ox.SparseRows([2], jnp.ones(1), (3,))
    assert sum([a * 2, 3 * b, -a / 4, a - b]).todense().tolist() == [0, 5.5, 2]
    for ones in (jnp.ones(3), np.ones(3, np.float32), jnp.ones(3, jnp.bfloat16)):
        assert (ones - a).tolist() == [1, -1, 1]
        assert (ones + a).dtype == ones.dtype
    for operation in (
        lambda: a + 1,
        lambda: a * jnp.ones(3),
        lambda: a == 0,
        lambda: np.asarray(a),
    ):
        with pytest.raises(TypeError, match="densify"):
            operation()


@pytest.mark.parametrize(
    ("indices", "rows", "message"),
    [([0.5], [[1.0]], "integer indices"), ([0], [[1]], "floating"), ([0], [1.0], "shape")],
)
def test_invalid_arguments_raise(indices, rows, message):
    with pytest.raises(ValueError, match=message):
        ox.SparseRows(indices, np.array(rows), (3, 1))


def list_optax_factories():
    """Yields the name of each optax transformation, and a function that creates it."""
    samples = {
        "GradientTransformation": optax.sgd(0.5),
        "Callable": lambda count: 0.5,
        "int": 2,
        "": 0.5,
    }
    for module in (optax, optax.contrib):
        for name, factory in inspect.getmembers(module, inspect.isfunction):
            signature = inspect.signature(factory)
            return_type = str(signature.return_annotation)
            if "GradientTransformation" not in return_type or "Callable" in return_type:
                continue
            arguments = {
                p.name: next(v for k, v in samples.items() if k in str(p.annotation))
                for p in signature.parameters.values()
                if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            }
            if "learning_rate" in signature.parameters:
                arguments["learning_rate"] = 0.5
            yield name, functools.partial(factory, **arguments)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Specifying a key")
def test_optax_transformations_match_dense_result_or_reject_sparse_rows():
    data, accepted, rejected = create_batches(3), set(), set()
    for name, create_tx in list_optax_factories():
        try:
            actual, _ = run_training(create_tx(), data)
        except (TypeError, ValueError, AttributeError) as error:
            if "SparseRows" in str(error):
                rejected.add(name)
                continue
            # This error does not mention `SparseRows`, so it should be caused by the
            # arbitrary arguments in `create_tx`. Confirm that it also occurs with dense
            # gradients.
            with pytest.raises(type(error)):
                run_training(create_tx(), data, sparse=False)
        else:
            expected, _ = run_training(create_tx(), data, sparse=False)
            chex.assert_trees_all_close(actual, expected, atol=1e-5)
            accepted.add(name)
    assert {"sgd", "scale", "scale_by_schedule", "trace", "add_decayed_weights"} <= accepted
    assert {"adam", "adagrad", "clip_by_global_norm", "lion", "zero_nans"} <= rejected
    assert len(accepted | rejected) > 80


def create_packed_gradient(indices):
    return ox.pack_sparse(ox.SparseRows(indices, jnp.ones((2, 3)), (100, 3)))


def update_once(tx, grads):
    table = jnp.zeros((100, 3))
    return tx.update(grads, tx.init(table), table)


@eager_and_jit
@pytest.mark.parametrize(
    "operation",
    [
        lambda grads: optax.tree.add(grads, create_packed_gradient([1, 2])),
        lambda grads: optax.tree.scale(2, grads),
        lambda grads: update_once(optax.sgd(0.1), grads),
        lambda grads: update_once(optax.sgd(optax.linear_schedule(0.1, 0, 9)), grads),
        lambda grads: update_once(optax.clip(1), grads),
        lambda grads: update_once(ox.clip_by_adaptive_norm(), grads),
        lambda grads: update_once(ox.accumulate(optax.sgd(0.1), 2), grads),
    ],
    ids=["add", "scale", "sgd", "sgd_schedule", "clip", "adaptive_clip", "accumulate"],
)
def test_arithmetic_on_packed_gradient_raises(wrap, operation):
    with pytest.raises((TypeError, ValueError), match="unpack_sparse"):
        wrap(operation)(create_packed_gradient([40, 60]))


def test_packed_gradient_survives_selection_and_transfer_to_host():
    first, second = create_packed_gradient([40, 60]), create_packed_gradient([1, 2])
    selected = jax.device_get(jax.jit(optax.tree.where)(True, first, second))
    assert sorted(ox.unpack_sparse(selected).indices.tolist()) == [40, 60]


def test_tree_functions_cannot_mistake_indices_for_values():
    grads = {"table": ox.SparseRows([7], jnp.ones((1, 4)), create_params()["table"].shape)}
    with pytest.raises(TypeError):
        optax.tree.norm(grads)
    with pytest.raises(TypeError):
        jax.vmap(lambda _: jax.lax.psum(grads, "i"), axis_name="i")(jnp.ones(2))
    with pytest.raises(TypeError, match="lazy_rows"):
        run_training(optax.adam(0.1), create_batches(1))
