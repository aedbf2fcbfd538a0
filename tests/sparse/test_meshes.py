"""Tests that segment reductions and sparse training agree on a mesh and on one device."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox

P = jax.P
RNG = np.random.default_rng(0)
TABLE, IDS = RNG.standard_normal((16, 4), np.float32), RNG.integers(0, 12, (8, 3))
OPTIMIZERS = {
    "adam": ox.skip_spikes(
        optax.chain(
            ox.collect_statistics(),
            ox.clip_by_adaptive_norm(),
            ox.lazy_rows(optax.adamw(0.1)),
        )
    ),
    "rowwise": ox.accumulate(ox.rowwise_adagrad(0.1), 2),
}
axis_types = pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])


def create_mesh(axis_type):
    types = (jax.sharding.AxisType[axis_type],) * 2
    return jax.make_mesh((2, 2), ("data", "model"), types, devices=jax.devices("cpu"))


def assert_close(actual, expected):
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@axis_types
def test_reductions_and_their_gradients(axis_type):
    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def compute_reductions(table, ids, lengths):
        results = (
            ox.embedding_bag(table, ids, reduction="mean", weights=1.0 + ids),
            ox.embedding_bag(table, ids.ravel(), lengths, "max"),
            ox.lengths_reduce(table, lengths, "logsumexp"),
            ox.segment_reduce(table, ids[:, :2].ravel(), 5),
            ox.embedding_bag(table, ids[:, None], ids[:, :1] % 4, "std"),
            *(ox.embedding_bag(table, ids, None, x) for x in ("prod", "count", "argmax")),
            ox.lengths_softmax(table, lengths),
            ox.segment_normalize(table, ids[:, :2].ravel(), 5),
        )
        return sum(jnp.sin(x).sum() for x in results), results

    inputs, mesh = (TABLE, IDS, np.array([5, 1, 7, 2])), create_mesh(axis_type)
    specs = P("data", "model"), P("data"), P("data")
    sharded = jax.device_put(inputs, tuple(jax.NamedSharding(mesh, spec) for spec in specs))
    expected = compute_reductions(*inputs)
    with jax.set_mesh(mesh):
        assert_close(compute_reductions(*sharded), expected)
    bags = ox.embedding_bag(*sharded[:2])
    assert_close(bags, TABLE[IDS].sum(1))
    assert axis_type == "Auto" or bags.sharding.spec == P("data", "model")


def run_sparse_step(tx, table, state, ids):
    def loss_fn(table):
        return jnp.sin(ox.embedding_bag(table, ids)).sum()

    _, grad = ox.sparse_value_and_grad(loss_fn, where=True)(table)
    updates, state = tx.update(grad, state, table)
    return optax.apply_updates(table, updates), state


def train_table(name, table, ids):
    carry, step_fn = (
        (table, OPTIMIZERS[name].init(table)),
        jax.jit(run_sparse_step, static_argnums=0),
    )
    for shift in range(2):
        carry = step_fn(OPTIMIZERS[name], *carry, ids + shift)
    return carry


@functools.cache
def train_on_one_device(name):
    return train_table(name, jnp.asarray(TABLE), IDS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axis_type", "spec", "name"),
    [
        ("Auto", P("model", None), "adam"),
        ("Auto", P(None, "model"), "rowwise"),
        ("Explicit", P("model", None), "adam"),
        ("Explicit", P("model", None), "rowwise"),
        ("Explicit", P(None, "model"), "adam"),
        ("Explicit", P(None, "model"), "rowwise"),
    ],
    ids=str,
)
def test_sparse_training(axis_type, spec, name):
    expected, mesh = train_on_one_device(name), create_mesh(axis_type)
    with jax.set_mesh(mesh):
        table = jax.device_put(TABLE, spec)
        initial_state, result = (
            OPTIMIZERS[name].init(table),
            train_table(name, table, jax.device_put(IDS, P("data"))),
        )
        jitted_state = jax.jit(OPTIMIZERS[name].init)(table)
    assert_close(result, expected)
    for leaf in jax.tree.leaves([initial_state, jitted_state, result]):
        if leaf.shape[:1] == (16,):
            expected_sharding = jax.NamedSharding(mesh, P(*spec[: leaf.ndim]))
            assert leaf.sharding.is_equivalent_to(expected_sharding, leaf.ndim)


@pytest.mark.slow
@pytest.mark.parametrize("specs", [(P(), P("data")), (P(None, "model"), P())], ids=str)
def test_bags_inside_shard_map_where_only_some_inputs_vary(specs):
    @functools.partial(jax.jit, static_argnums=0)
    @functools.partial(jax.value_and_grad, argnums=1)
    def loss_fn(wrap, table, ids):
        def compute_bags(table, ids):
            means = ox.embedding_bag(table, ids, None, "mean", padding_index=0)
            segment_ids = jnp.repeat(jnp.arange(len(ids)), 3)
            probabilities = ox.segment_softmax(
                table[ids[:, :3].ravel()], segment_ids, len(ids)
            )
            means += probabilities[::3] + ox.embedding_bag(table, ids[:, :3], None, "prod")
            means += ox.embedding_bag(table, ids, None, "var")
            return means + ox.embedding_bag(table, ids, None, "sqrtn", weights=1.0 + ids)

        return jnp.sin(wrap(compute_bags)(table, ids)).sum()

    result = P("data") if specs[1] else P(None, "model")
    on_shards = jax.shard_map(mesh=create_mesh("Auto"), in_specs=specs, out_specs=result)
    ids = np.tile(IDS, 4)
    assert_close(loss_fn(on_shards, TABLE, ids), loss_fn(lambda f: f, TABLE, ids))


def test_columns_inside_shard_map():
    tx, spec = ox.rowwise_adagrad(0.1, axis_name="model"), P(None, "model")

    @jax.jit
    @jax.shard_map(
        mesh=create_mesh("Auto"),
        in_specs=(spec, P()),
        out_specs=(spec, P()),
        check_vma=False,
    )
    def run_on_shards(table, ids):
        return run_sparse_step(tx, table, tx.init(table), ids)

    unsharded_tx = ox.rowwise_adagrad(0.1)
    expected = jax.jit(
        lambda table: run_sparse_step(unsharded_tx, table, unsharded_tx.init(table), IDS)
    )(TABLE)
    assert_close(run_on_shards(TABLE, IDS), expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_large_step_lowers_for_every_platform(name):
    table = jax.ShapeDtypeStruct((10**6, 64), jnp.float32)
    export = jax.export.export(
        jax.jit(functools.partial(run_sparse_step, OPTIMIZERS[name])),
        platforms=["cpu", "cuda", "tpu"],
    )
    exported = export(
        table, jax.eval_shape(OPTIMIZERS[name].init, table), np.zeros((4000, 9), int)
    )
    assert exported.platforms == ("cpu", "cuda", "tpu")


def test_indexing_with_many_rows_on_explicit_axes():
    tx, ids = ox.lazy_rows(optax.adagrad(0.1)), RNG.integers(0, 30_000, (400, 50))

    @functools.partial(jax.jit, static_argnums=2)
    def run_step(table, ids, spec):
        def loss_fn(table):
            return jnp.sin(table.at[ids].get(out_sharding=spec)).sum()

        _, grad = ox.sparse_value_and_grad(loss_fn, where=True)(table)
        return table + tx.update(grad, tx.init(table))[0], ox.densify(grad)

    table = RNG.standard_normal((30_000, 32), np.float32)
    expected = run_step(table, ids, None)
    with jax.set_mesh(create_mesh("Explicit")):
        sharded = jax.device_put((table, ids), (P("data", "model"), P("data")))
        results = run_step(*sharded, P("data", None, "model"))
    assert_close(results, expected)
    assert results[1].sharding.spec == P("data", "model")


@pytest.mark.parametrize("sparse", [True, False])
def test_row_is_updated_on_a_column_shard_where_its_gradient_is_zero(sparse):
    def train_on_rows(rows, axis_name=None):
        inner = optax.chain(ox.rowwise_adagrad(1.0, axis_name=axis_name), optax.trace(0.5))
        tx = ox.lazy_rows(inner, axis_name=axis_name)
        table = jnp.zeros((3, rows.shape[-1]))
        state = tx.init(table)
        for row in rows:
            grad = ox.SparseRows([1], row[None], table.shape)
            updates, state = tx.update(grad if sparse else grad.todense(), state, table)
            table += updates
        return table

    rows, spec = jnp.array([[1.0, 1, 1, 1], [9, 9, 0, 0], [1, 1, 1, 1]]), P(None, "model")
    on_shards = jax.shard_map(
        lambda rows: train_on_rows(rows, "model"),
        mesh=create_mesh("Auto"),
        in_specs=spec,
        out_specs=spec,
        check_vma=False,
    )
    np.testing.assert_allclose(
        jax.jit(on_shards)(rows), jax.jit(train_on_rows)(rows), rtol=1e-5
    )


@pytest.mark.parametrize("reduction", ["mean", "max"])
def test_table_axis_does_not_change_values_or_gradients(reduction):
    @jax.jit
    def compute_gradients(table, ids):
        def loss_fn(table):
            bags = ox.embedding_bag(table, ids, None, reduction, table_axis="model")
            return jnp.sin(bags).sum()

        sparse = ox.sparse_value_and_grad(loss_fn, where=True)(table)
        return ox.densify(sparse), jax.grad(loss_fn)(table)

    mesh = create_mesh("Auto")
    shardings = jax.NamedSharding(mesh, P("model")), jax.NamedSharding(mesh, P("data"))
    actual = compute_gradients(*jax.device_put((TABLE, IDS), shardings))
    assert_close(actual, compute_gradients(TABLE, IDS))


@pytest.mark.parametrize(
    ("row_count", "table_axis", "message"),
    [(16, "expert", "must name automatic axes"), (15, "model", "does not divide")],
)
def test_invalid_table_axis_raises(row_count, table_axis, message):
    with jax.set_mesh(create_mesh("Auto")), pytest.raises(ValueError, match=message):
        ox.embedding_bag(TABLE[:row_count], IDS, table_axis=table_axis)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_sparse_training_with_table_axis(name):
    tx, table = OPTIMIZERS[name], np.tile(TABLE, (8, 1))

    @jax.jit
    def train_twice(table, ids):
        def loss_fn(table):
            return jnp.sin(ox.embedding_bag(table, ids, table_axis="model")).sum()

        state = tx.init(table)
        for _ in range(2):
            grad = ox.sparse_value_and_grad(loss_fn)(table)[1]
            table, state = ox.apply_gradients(tx, grad, state, table)
        return table, table + grad + grad, ox.densify(grad + grad)

    expected = train_twice(table, IDS * 11)
    with jax.set_mesh(create_mesh("Auto")):
        actual = train_twice(*jax.device_put((table, IDS * 11), (P("model"), P("data"))))
    assert_close(actual, expected)
