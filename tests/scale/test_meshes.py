import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.helpers import run_updates
from tests.scale import problem
from tests.scale.problem import (
    BATCHES,
    PARAMS,
    REPLICATED,
    SHARDED,
    TX,
    make_mesh,
    shard_tree,
)


@contextlib.contextmanager
def assert_no_compilation():
    events = []

    def record_event(event, duration, **details):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert not [event for event in events if "backend_compile" in event]


def predict_with_gathered_params(params, x):
    """Replicates `params` on all devices, and returns the model's predictions for `x`.

    On a mesh with explicit axes, the model's matrix products require replicated parameters.
    """
    replicated = jax.typeof(x).sharding.update(spec=jax.P())
    return problem.predict_outputs(jax.sharding.reshard(params, replicated), x)


@pytest.mark.parametrize(
    ("axis_type", "specs"),
    [("Auto", REPLICATED), ("Auto", SHARDED), ("Explicit", SHARDED)],
    ids=["data_parallel", "sharded_auto", "sharded_explicit"],
)
def test_full_chain_equals_one_device(axis_type, specs):
    mesh = make_mesh(axis_type)
    params, batches = (
        shard_tree(PARAMS, mesh, specs),
        shard_tree(BATCHES, mesh, jax.P("data")),
    )
    apply = (
        predict_with_gathered_params if axis_type == "Explicit" else problem.predict_outputs
    )
    step = problem.jit_unoptimized(
        functools.partial(problem.run_step, apply=apply), donate_argnums=1
    )
    with jax.set_mesh(mesh if axis_type == "Explicit" else None):
        state = jax.jit(TX.init)(params)
        problem.assert_state_sharding(params, state)
        trained = problem.train_model(step, params, state, batches[:1])
        with assert_no_compilation():
            trained = problem.train_model(step, *trained, batches[1:])
    problem.assert_state_sharding(params, trained)
    problem.assert_equals_one_device(*trained)


def test_full_chain_inside_shard_map_equals_one_device():
    mesh, tx = make_mesh(), problem.create_full_chain(axis_name=("data", "model"))
    params = shard_tree(PARAMS, mesh, SHARDED)
    state = jax.jit(tx.init)(params)
    specs = optax.tree.map_params(
        tx, lambda _, spec: spec, state, SHARDED, transform_non_params=lambda _: jax.P()
    )

    def update(*arguments, **extras):
        return jax.shard_map(
            lambda extras, *arguments: tx.update(*arguments, **extras),
            mesh=mesh,
            in_specs=(jax.P(), SHARDED, specs, SHARDED),
            out_specs=(SHARDED, specs),
        )(extras, *arguments)

    step = problem.jit_unoptimized(functools.partial(problem.run_step, update=update))
    problem.assert_equals_one_device(*problem.train_model(step, params, state))


@pytest.mark.parametrize(
    ("axis_type", "set_mesh", "use_jit"),
    [
        ("Auto", True, True),
        ("Auto", False, True),
        ("Auto", False, False),
        ("Explicit", True, True),
        ("Explicit", False, True),
        ("Explicit", True, False),
        ("Explicit", False, False),
    ],
)
def test_initial_state_has_the_sharding_of_an_updated_state(axis_type, set_mesh, use_jit):
    mesh, tx = make_mesh(axis_type), ox.accumulate(optax.sgd(0.1, momentum=0.9), 2)
    # The three parameters have the same shape but different shardings. XLA merges their
    # zero-initialized state arrays into one constant, yet each must keep its own sharding.
    specs = [jax.P("data", "model"), jax.P("model", None), jax.P(None, None)]
    params = shard_tree([np.ones((4, 4), np.float32)] * 3, mesh, specs)
    with jax.set_mesh(mesh if set_mesh else None):
        first = (jax.jit(tx.init) if use_jit else tx.init)(params)
        update = jax.jit(lambda state, grads: tx.update(grads, state)[1])
        second = update(first, params)
        with assert_no_compilation():
            update(second, params)
    for state in (first, second):
        copies = [leaf for leaf in jax.tree.leaves(state) if leaf.ndim]
        for copy, param in zip(copies, params * 2, strict=True):
            assert copy.sharding.is_equivalent_to(param.sharding, 2)


@pytest.mark.parametrize(
    "tx",
    [ox.clip_by_adaptive_norm(), ox.collect_statistics(), ox.skip_spikes(optax.adam(0.1))],
    ids=["clip", "statistics", "skip"],
)
def test_eager_init_finds_the_mesh_of_its_parameters(tx):
    params = shard_tree(PARAMS, make_mesh(), SHARDED)
    problem.assert_state_sharding(params, tx.init(params))


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_stack_sharded_by_layer_is_reported_in_order(axis_type):
    tx = ox.collect_statistics(stacked=True)
    for scale in (1, 1e30):
        grads = scale * np.arange(12.0).reshape(4, 3) ** 2
        _, state = run_updates(
            tx, [shard_tree(grads, make_mesh(axis_type), jax.P("data", None))]
        )
        metrics = ox.metrics(state)
        actual = [
            [metrics[f"grad/{i}/{key}"] for i in range(4)] for key in ("max", "std_dev")
        ]
        np.testing.assert_allclose(actual, [grads.max(1), grads.std(1)], rtol=1e-5)


def test_periodic_statistics_are_per_shard_without_axis_name():
    tx = ox.collect_statistics(every=2)

    @jax.jit
    @jax.shard_map(mesh=make_mesh(), in_specs=jax.P("data"), out_specs=jax.P("data"))
    def compute_maxima(grad):
        _, state = run_updates(tx, [grad, 10 * grad, 100 * grad, 1000 * grad])
        return ox.metrics(state)["grad/max"][None]

    assert compute_maxima(jnp.arange(4.0)).tolist() == [100, 300]
