"""Tests that `sparse_value_and_grad` matches `jax.value_and_grad` for all table lookups."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optax_ext as ox
from tests.helpers import eager_and_jit

ROW_COUNT, WIDTH = 11, 3
IDS = jnp.array([[3, 0, 3], [10, 5, 3]])
TABLE = jax.random.normal(jax.random.key(0), (ROW_COUNT, WIDTH))


def make_bag_fn(reduction, weighted=False):
    def lookup_fn(table, ids):
        weights = 1.5 + jnp.cos(jnp.arange(6.0)) if weighted else None
        return ox.embedding_bag(
            table,
            ids.ravel() % ROW_COUNT,
            [2, 3],
            reduction,
            weights=weights,
            padding_index=5,
        )

    return lookup_fn


def lookup_in_bfloat16(table, ids):
    rows = [jnp.take(table.astype(jnp.bfloat16), x, 0, mode="clip") for x in ids]
    return jnp.stack(rows).astype(jnp.float32)


SPARSE = {
    **{
        name: make_bag_fn(name)
        for name in ("max", "min", "prod", "logsumexp", "logmeanexp")
    },
    **{name: make_bag_fn(name, weighted=True) for name in ("sum", "mean", "std", "sqrtn")},
    "grid": lambda t, ids: ox.embedding_bag(t, ids % ROW_COUNT),
    "heads": lambda t, ids: ox.embedding_bag(
        t, ids[None] % ROW_COUNT, [[3, 1]], "mean", weights=2 + jnp.sin(TABLE[ids[None]])
    ),
    "index": lambda t, ids: t[ids],
    "scalar": lambda t, ids: t[ids[0, 0]] * t[ids[1, 1]],
    "small_integers": lambda t, ids: t[ids.astype(jnp.uint8)],
    "take": lambda t, ids: jnp.take(t, ids, 0, fill_value=0),
    "take_clip": lambda t, ids: jnp.take(t, ids, 0, mode="clip"),
    "take_wrap": lambda t, ids: jnp.take(t, ids, 0, mode="wrap"),
    "twice": lambda t, ids: t[ids[0]] * t[ids[1]],
    "jit": jax.jit(lambda t, ids: jax.jit(lambda: t[ids])() ** 2),
    "checkpoint": jax.checkpoint(lambda t, ids: jnp.sin(t[ids]) * t[ids[::-1]]),
    "vmap": jax.vmap(jax.vmap(lambda t, i: t[i], (None, 0)), (None, 1), 2),
    "bfloat16": lookup_in_bfloat16,
    "bfloat16_checkpoint": jax.checkpoint(lookup_in_bfloat16),
    "fixed_rows_too": lambda t, ids: t[ids[0]] * t[2:5] + t[0][None],
    "device_put": lambda t, ids: jax.device_put(t)[ids],
    "no_indices": lambda t, ids: ox.embedding_bag(t, ids[:, :0]),
    "scan": lambda t, ids: jax.lax.scan(lambda c, i: (c * t[i], c), t[ids[0]], ids)[0],
    "long_scan": lambda t, ids: jax.lax.map(lambda i: t[i], jnp.tile(ids, (3, 1))),
    "scan_in_scan": lambda t, ids: jax.lax.map(
        lambda x: jax.lax.map(lambda i: t[i], x), ids
    ),
    "bags_in_scan": lambda t, ids: jax.lax.map(
        jax.checkpoint(
            lambda i: ox.embedding_bag(t, i[None] % ROW_COUNT, weights=0.5 + i[None])
        ),
        ids,
    ),
    "elements": lambda t, ids: t[ids, ids % WIDTH],
    "part_of_a_row": lambda t, ids: t[ids, :2],
    "part_of_one_row": lambda t, ids: t[ids[0, 0], 1:],
    "scaled": lambda t, ids: (t * 8)[ids],
    "divided": lambda t, ids: ox.embedding_bag(
        -t / jnp.arange(1.0, 4)[None], ids % ROW_COUNT
    ),
    "tanh": lambda t, ids: jnp.tanh(t)[ids[0]],
    "overwritten": lambda t, ids: t.at[3].set(1.0)[ids],
    "masked": lambda t, ids: t.at[ids[0]].set(0.0)[ids],
    "pooled": lambda t, ids: (t[ids] * ids[..., None]).mean(1),
    "more_indices_than_rows": lambda t, ids: (
        t[jnp.tile(ids, 3)] + (2 * t)[jnp.tile(ids, 3)]
    ),
}
DENSE = {
    "tied": lambda t, ids: t[ids] @ t.T,
    "penalty": lambda t, ids: t[ids] + (t**2).sum(),
    "carried": lambda t, ids: jax.lax.scan(lambda t, i: (t * t[i[0]][None], t[i]), t, ids)[
        1
    ],
    "tied_in_scan": lambda t, ids: jax.lax.map(lambda i: t[i] @ t.T, ids),
    "tied_after_scan": lambda t, ids: jax.lax.map(lambda i: t[i], ids) @ t.T,
    "cond": lambda t, ids: jax.lax.cond(ids[0, 0] > 2, lambda: t[ids], lambda: -t[ids]),
    "columns": lambda t, ids: t[:, ids],
    "slice": lambda t, ids: jax.lax.dynamic_slice_in_dim(t, ids[0, 0], 2),
    "sliced_first": lambda t, ids: t[2:][ids],
    "fixed_rows_alone": lambda t, ids: t[2:5],
    "strided": lambda t, ids: t[ids[0]] * t[:6:2],
    "along_axis": lambda t, ids: jnp.take_along_axis(t, ids, 0),
    "unused": lambda t, ids: jnp.ones(2),
}


def make_loss_fn(lookup_fn):
    return lambda params, ids: jnp.sin(
        lookup_fn(params["table"], ids) * params["gain"]
    ).sum()


@pytest.mark.parametrize("case", [*SPARSE, *DENSE])
def test_gradient_equals_dense_gradient(case):
    loss_fn = make_loss_fn((SPARSE | DENSE)[case])

    @jax.jit
    def compute_both(params, ids):
        value, grads = ox.sparse_value_and_grad(loss_fn)(params, ids)
        assert isinstance(grads["table"], ox.SparseRows) == (case in SPARSE)
        return (value, ox.densify(grads)), jax.value_and_grad(loss_fn)(params, ids)

    @given(
        st.lists(st.integers(-ROW_COUNT - 2, ROW_COUNT + 2), min_size=6, max_size=6),
        st.integers(0, 99),
    )
    def check_gradients(ids, seed):
        table = np.random.default_rng(seed).standard_normal((ROW_COUNT, WIDTH), np.float32)
        results = compute_both({"table": table, "gain": 0.7}, np.reshape(ids, (2, 3)))
        chex.assert_trees_all_close(*results, atol=0.03 if "bfloat16" in case else 1e-5)

    check_gradients()


STACKED = {
    "fixed": lambda s, ids: s[0][ids[0]] * s[1, ids[1]],
    "traced": lambda s, ids: (
        s[ids[0, 0] % 2][ids] + s[ids[0, 1] % 2, ids[0, 2]][None, None]
    ),
    "both_axes": lambda s, ids: s[jnp.arange(2)[:, None], ids],
    "same_rows": lambda s, ids: s[:, ids],
    "iterated": lambda s, ids: sum(t[i] for t, i in zip(s, ids, strict=True)),
    "unstacked": lambda s, ids: sum(t[ids] for t in jnp.unstack(s)),
    "mapped": jax.vmap(lambda t, i: t[i]),
    "mapped_bags": jax.vmap(lambda t, i: ox.embedding_bag(t, i[None] % ROW_COUNT)),
    "scanned": lambda s, ids: jax.lax.map(lambda x: x[0][x[1]], (s, ids)),
}


@pytest.mark.parametrize("case", STACKED)
def test_stack_of_tables_gets_sparse_gradient(case):
    loss_fn = make_loss_fn(STACKED[case])

    @jax.jit
    def compute_both(params, ids):
        grads = ox.sparse_value_and_grad(loss_fn)(params, ids)[1]
        assert grads["table"].stacked
        assert len(grads["table"].rows) <= 12
        return ox.densify(grads), jax.grad(loss_fn)(params, ids)

    for ids in (IDS, IDS - 4, IDS + 4):
        results = compute_both({"table": jnp.stack([TABLE, 2 * TABLE]), "gain": 0.7}, ids)
        chex.assert_trees_all_close(*results, atol=1e-5)


@pytest.mark.slow
@settings(max_examples=5)
@given(
    st.lists(
        st.tuples(st.sampled_from("abc"), st.sampled_from(list(SPARSE))),
        min_size=2,
        max_size=4,
    )
)
def test_random_programs(program):
    program = [(name, case) for name, case in program if "bfloat16" not in case]

    def loss_fn(tables, ids):
        value = 0.0
        for shift, (name, case) in enumerate(program):
            value = jnp.sin(value + SPARSE[case](tables[name], ids + shift)).sum() / 9
        return value + tables["c"][ids].sum()

    @jax.jit
    def compute_both(tables, ids):
        grads = ox.sparse_value_and_grad(loss_fn)(tables, ids)[1]
        assert all(isinstance(grads[name], ox.SparseRows) for name, _ in program)
        return ox.densify(grads), jax.grad(loss_fn)(tables, ids)

    tables = {"a": TABLE, "b": jnp.tile(TABLE, (9, 1)), "c": jnp.tile(TABLE, (5, 1))}
    chex.assert_trees_all_close(*compute_both(tables, IDS), atol=1e-5)


@pytest.mark.parametrize("case", ["sum", "checkpoint", "scalar", "tied", "scan"])
def test_eagerly_with_numpy_parameters(case):
    loss_fn = make_loss_fn((SPARSE | DENSE)[case])
    params = {"table": np.asarray(TABLE), "gain": np.float32(0.7)}
    _, grads = ox.sparse_value_and_grad(loss_fn)(jax.tree.map(jnp.asarray, params), IDS)
    assert isinstance(grads["table"], ox.SparseRows) == (case in SPARSE)
    _, numpy_grads = ox.sparse_value_and_grad(loss_fn)(params, IDS)
    expected = jax.jit(jax.grad(loss_fn))(params, IDS)
    chex.assert_trees_all_close(*ox.densify([grads, numpy_grads]), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(ROW_COUNT,), (ROW_COUNT, 2, 3), (1, 2), (ROW_COUNT, 0)])
def test_rows_of_any_shape(shape):
    table = jax.random.normal(jax.random.key(0), shape)

    def loss_fn(table):
        return (table[IDS] ** 2).sum()

    grad = jax.jit(lambda t: ox.densify(ox.sparse_value_and_grad(loss_fn)(t)[1]))(table)
    np.testing.assert_allclose(grad, jax.grad(loss_fn)(table), rtol=1e-6)


def test_a_bfloat16_row_used_5000_times():
    loss_fn = ox.sparse_value_and_grad(lambda t: t[jnp.zeros(5000, int)].sum(dtype=float))
    _, grad = loss_fn(jnp.ones((9, 2), jnp.bfloat16))
    assert grad.dtype == jnp.bfloat16
    np.testing.assert_allclose(ox.densify(grad)[0].astype(float), 5000, rtol=0.01)


def test_invalid_index_under_jit_gives_nan_gradient():
    loss_fn = ox.sparse_value_and_grad(lambda t, ids: ox.embedding_bag(t, ids).sum())
    assert jnp.isnan(jax.jit(lambda ids: loss_fn(TABLE, ids)[1].rows)(IDS + 1)).any()


@eager_and_jit
def test_aux_and_keyword_arguments(wrap):
    def loss_fn(table, *, ids):
        return table[ids].sum(), {"rows": table[ids], "label": "text"}

    def run_step(table):
        (value, aux), _ = ox.sparse_value_and_grad(loss_fn, has_aux=True)(table, ids=IDS)
        assert aux["label"] == "text"
        return value, aux["rows"]

    chex.assert_trees_all_close(
        wrap(run_step)(TABLE), (TABLE[IDS].sum(), TABLE[IDS]), atol=1e-6
    )


def test_eager_python_control_flow_sees_values():
    _, grad = ox.sparse_value_and_grad(
        lambda t: t[IDS].sum() * (2 if t[IDS].sum() < 99 else 3)
    )(TABLE)
    assert ox.densify(grad)[3, 0] == 6


def test_where_selects_the_sparse_leaves():
    def loss_fn(p):
        return p["a"][IDS].sum() + p["b"][IDS].sum() + p["tied"]["w"].sum()

    params = {"a": TABLE, "b": TABLE, "tied": {"w": TABLE}}
    mask = {"a": True, "b": False, "tied": False}
    for where in (mask, lambda params: mask):
        _, grads = ox.sparse_value_and_grad(loss_fn, where=where)(params)
        assert [isinstance(grads[k], ox.SparseRows) for k in "ab"] == [True, False]
        chex.assert_trees_all_equal(ox.densify(grads), jax.grad(loss_fn)(params))
    with pytest.raises(ValueError, match="'tied/w', but its gradient cannot be sparse"):
        ox.sparse_value_and_grad(loss_fn, where=mask | {"tied": True})(params)


@pytest.mark.parametrize(
    ("loss_fn", "params", "has_aux", "message"),
    [
        (jnp.sin, TABLE, False, "real scalar loss"),
        (jnp.sum, TABLE, True, r"must return \(loss, aux\)"),
        (jnp.sum, {"ids": IDS}, False, "'ids' is int32"),
    ],
)
def test_invalid_loss_or_parameters_raise(loss_fn, params, has_aux, message):
    with pytest.raises(TypeError, match=message):
        ox.sparse_value_and_grad(loss_fn, has_aux=has_aux)(params)
