"""Tests the memory use and communication of sparse training steps in realistic models."""

import functools
import json
import math
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox

RNG = np.random.default_rng(0)
ADAGRAD = optax.adagrad(0.1)
LAZY = ox.lazy_rows(ADAGRAD)


def create_float_struct(*shape, **options):
    return jax.ShapeDtypeStruct(shape, jnp.float32, **options)


def compile_sparse_step(loss_fn, tx, params, *batch):
    def run_step(params, state, *batch):
        grads = ox.sparse_value_and_grad(loss_fn)(params, *batch)[1]
        return ox.apply_gradients(tx, grads, state, params)

    state = jax.eval_shape(tx.init, params)
    return jax.jit(run_step, donate_argnums=(0, 1)).lower(params, state, *batch).compile()


def measure_collectives(compiled):
    """Returns the size in bytes of the results of each collective in `compiled`."""
    pattern = r"= (.*?) (?:all-\w+|all-to-all|reduce-scatter|collective-permute)\("
    results = (re.findall(r"\[.*?\]", x) for x in re.findall(pattern, compiled.as_text()))
    return [sum(4 * math.prod(json.loads(shape)) for shape in x) for x in results]


@pytest.mark.optimized
@pytest.mark.parametrize("tx", [LAZY, ox.rowwise_adagrad(0.1)], ids=["lazy", "rowwise"])
def test_shards_pool_before_they_communicate(tx):
    def loss_fn(tables, ids):
        return jnp.sin(jnp.concatenate(list(map(ox.embedding_bag, tables, ids)), 1)).sum()

    def measure_step(table_count):
        tables = [create_float_struct(10**5, 64, sharding=jax.P("x"))] * table_count
        ids = [
            jax.ShapeDtypeStruct((512, 20), jnp.int32, sharding=jax.P("x"))
        ] * table_count
        return measure_collectives(compile_sparse_step(loss_fn, tx, tables, ids))

    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))):
        one, three = measure_step(1), measure_step(3)
    assert 0 < sum(one) <= 4 * (512 * 64 * 4)
    assert len(three) == len(one)


@pytest.mark.optimized
@pytest.mark.parametrize(
    "tx",
    [ox.rowwise_adagrad(0.1), LAZY, ox.stabilize_optimizer(ox.lazy_rows(optax.adamw(0.1)))],
    ids=["rowwise", "lazy", "stabilized"],
)
def test_table_axis_limits_communication_on_automatic_axes(tx):
    def loss_fn(table, ids):
        return jnp.sin(ox.embedding_bag(table, ids, table_axis="x")).sum()

    def run_step(table, state, ids):
        grad = ox.sparse_value_and_grad(loss_fn)(table, ids)[1]
        return ox.apply_gradients(tx, grad, state, table)

    mesh = jax.make_mesh(
        (4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
    )
    with jax.set_mesh(mesh):
        table = create_float_struct(400_000, 48, sharding=jax.P("x"))
        ids = jax.ShapeDtypeStruct((2048, 30), jnp.int32, sharding=jax.P("x"))
        state = jax.tree.map(
            lambda x: x.update(
                sharding=jax.P("x") if x.shape[:1] == (400_000,) else jax.P()
            ),
            jax.eval_shape(tx.init, table),
        )
        compiled = (
            jax.jit(run_step, donate_argnums=(0, 1)).lower(table, state, ids).compile()
        )
    pooled_bytes = 2048 * 48 * 4
    assert pooled_bytes <= sum(measure_collectives(compiled)) <= 4 * pooled_bytes


def compute_graph_loss(depth, table, senders, receivers):
    nodes, skips = table, table
    for _ in range(depth):
        nodes = jnp.tanh(jax.ops.segment_sum(nodes[senders], receivers, len(table))) + skips
        skips += nodes
    return jnp.sin(nodes[senders[:100]]).sum()


@pytest.mark.slow
@pytest.mark.optimized
def test_a_deep_graph_network_costs_what_it_does_under_jax_grad():
    arguments = create_float_struct(10_000, 64), *[np.zeros(100_000, np.int32)] * 2

    def lower_sparse(depth):
        gradient = ox.sparse_value_and_grad(functools.partial(compute_graph_loss, depth))
        return jax.jit(lambda *x: ox.densify(gradient(*x)[1])).lower(*arguments)

    dense = jax.jit(jax.grad(functools.partial(compute_graph_loss, 20))).lower(*arguments)
    sparse_memory, dense_memory = (
        x.compile().memory_analysis() for x in (lower_sparse(20), dense)
    )
    assert sparse_memory.temp_size_in_bytes <= 1.5 * dense_memory.temp_size_in_bytes
    small, medium, large = (lower_sparse(x).as_text().count("\n") for x in (5, 10, 20))
    assert large - medium <= 2.1 * (medium - small)


LOOKUPS = {
    "scaled": lambda t, ids: (t * 8)[ids],
    "overwritten": lambda t, ids: t.at[0].set(0)[ids],
    "columns": lambda t, ids: t[ids, :2],
    "scan": lambda t, ids: jax.lax.map(lambda i: t[i], ids),
}


@pytest.mark.optimized
@pytest.mark.parametrize("case", LOOKUPS.values(), ids=LOOKUPS)
def test_lookups_do_not_copy_the_table(case):
    def loss_fn(table, ids):
        return jnp.sin(case(table, ids)).sum()

    run_step = compile_sparse_step(
        loss_fn, LAZY, create_float_struct(10**6, 64), np.zeros((8, 10), np.int32)
    )
    assert run_step.memory_analysis().temp_size_in_bytes < 256e6 / 100


STACK_OPTIMIZERS = {
    "lazy": lambda **stacked: ox.skip_spikes(ox.lazy_rows(optax.adamw(0.1), **stacked)),
    "rowwise": lambda **stacked: ox.accumulate(
        optax.chain(ox.collect_statistics(), ox.rowwise_adagrad(0.1, **stacked)), 2
    ),
}


@pytest.mark.parametrize("make_optimizer", STACK_OPTIMIZERS.values(), ids=STACK_OPTIMIZERS)
def test_stack_trains_like_one_concatenated_table(make_optimizer):
    def train_table(tx, table, lookup_fn):
        @jax.jit
        def run_step(table, state, ids):
            gradient = ox.sparse_value_and_grad(lambda t: jnp.sin(lookup_fn(t, ids)).sum())
            return ox.apply_gradients(tx, gradient(table)[1], state, table)

        state = tx.init(table)
        for ids in batches:
            table, state = run_step(table, state, ids)
        return table.reshape(-1, 4), ox.metrics(state)

    stack, batches = jnp.sin(jnp.arange(240.0)), RNG.integers(0, 20, (4, 3, 5))
    offsets = 20 * np.arange(3)[:, None]
    chex.assert_trees_all_close(
        train_table(
            make_optimizer(stacked=True),
            stack.reshape(3, 20, 4),
            jax.vmap(lambda t, i: t[i]),
        ),
        train_table(
            make_optimizer(), stack.reshape(60, 4), lambda t, ids: t[ids + offsets]
        ),
        rtol=1e-5,
        atol=1e-6,
    )


def test_packed_gradients_work_as_jit_outputs_and_scan_carries():
    def loss_fn(table, ids):
        return jnp.sin(ox.embedding_bag(table, ids)).sum()

    table, ids = jnp.sin(jnp.arange(200.0)).reshape(100, 2), RNG.integers(0, 9, (4, 2, 3))
    expected = jax.grad(loss_fn)(table, ids.reshape(-1, 3))

    def compute_gradient(ids):
        return ox.sparse_value_and_grad(loss_fn)(table, ids)[1]

    def sum_in_scan(size):
        def add_gradient(total, ids):
            return ox.pack_sparse(
                ox.unpack_sparse(total) + compute_gradient(ids), size
            ), None

        return jax.lax.scan(
            add_gradient, ox.pack_sparse(compute_gradient(ids[0]), size), ids[1:]
        )[0]

    stacked = jax.jit(
        lambda: jax.lax.map(lambda x: ox.pack_sparse(compute_gradient(x)), ids)
    )()
    for packed in (stacked, sum_in_scan(9)):
        np.testing.assert_allclose(ox.unpack_sparse(packed).todense(), expected, atol=1e-5)
    assert np.isnan(ox.unpack_sparse(sum_in_scan(3)).todense()).any()


@pytest.mark.optimized
def test_accumulating_a_micro_batch_does_not_traverse_the_table():
    def loss_fn(table, ids):
        return jnp.sin(ox.embedding_bag(table, ids)).sum()

    tx, ids = ox.accumulate(LAZY, 4), np.zeros((8, 10), np.int32)
    text = compile_sparse_step(loss_fn, tx, create_float_struct(10**6, 64), ids).as_text()
    entry_computation = text[text.index("ENTRY") :]
    producers = re.findall(r"%(\S+) = f32\[1000000,64\]\S* ([\w-]+)\(", entry_computation)
    table_writes = [
        name for name, kind in producers if kind not in ("parameter", "get-tuple-element")
    ]
    assert all("scatter" in name for name in table_writes), table_writes


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_accumulation_with_very_uneven_weights(dtype):
    tx = ox.accumulate(ox.lazy_rows(optax.sgd(1.0)), 5, accumulator_dtype=dtype)
    table, weights = jnp.zeros((6, 2)), np.float32([1, 30, 1e3, 3e4, 1e4])

    @jax.jit
    def run_step(table, state, row, weight):
        grad = ox.SparseRows(row[None], jnp.full((1, 2), 100.0), table.shape)
        return ox.apply_gradients(tx, grad, state, table, weight=weight)

    state = tx.init(table)
    for row in [*range(5)] * 2:
        table, state = run_step(table, state, row, weights[row])
    expected = np.pad(-200 * weights / weights.sum(), (0, 1))
    np.testing.assert_allclose(table[:, 0], expected, rtol=1e-5 if "32" in dtype else 5e-3)


def test_accumulate_preserves_stacked_gradients():
    stack = jnp.ones((4, 16, 4))
    grad = ox.sparse_value_and_grad(lambda s: s[jnp.arange(4), 1].sum())(stack)[1]
    tx = ox.accumulate(ox.lazy_rows(optax.adamw(0.1, weight_decay=0.1)), 1)
    moved, _ = ox.apply_gradients(tx, grad, tx.init(stack), stack)
    assert (moved != 1).any(axis=2).sum() == 4
    unmarked = ox.accumulate(ox.rowwise_adagrad(0.1), 1)
    with pytest.raises(ValueError, match="stacked="):
        unmarked.update(grad, unmarked.init(stack), stack)
    for tx in (LAZY, ox.rowwise_adagrad(0.1)):
        with pytest.raises(ValueError, match="unpack_sparse"):
            tx.update(ox.pack_sparse(grad), tx.init(stack), stack)
