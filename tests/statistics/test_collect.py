"""Tests the metrics that `collect_statistics` reports, and its options."""

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.helpers import create_random_tree, eager_and_jit, run_updates


def assert_metrics_describe(metrics, prefix, tree):
    """Asserts that the `metrics` under `prefix` are the statistics of `tree`."""
    for field, value in ox.gradient_statistics(tree)._asdict().items():
        np.testing.assert_allclose(
            metrics[f"{prefix}/{field}"], value, rtol=1e-5, err_msg=field
        )


@eager_and_jit
def test_measures_gradients_updates_and_parameters(wrap):
    grads, params = create_random_tree(0), create_random_tree(1)
    tx = optax.chain(
        ox.collect_statistics(),
        optax.sgd(0.5),
        ox.collect_statistics("update"),
        ox.collect_statistics("param", of="params"),
    )
    (updates,), state = run_updates(tx, [grads], wrap, params)
    chex.assert_trees_all_equal(updates, optax.tree.scale(-0.5, grads))
    for prefix, tree in {"grad": grads, "update": updates, "param": params}.items():
        assert_metrics_describe(ox.metrics(state), prefix, tree)


def test_per_leaf_metrics_are_keyed_by_leaf_path():
    grads = {"blocks": [create_random_tree(seed, scale=10.0**-seed) for seed in range(12)]}
    metrics = ox.metrics(run_updates(ox.collect_statistics(per_leaf=True), [grads])[1])
    assert_metrics_describe(metrics, "grad", grads)
    for index, block in enumerate(grads["blocks"]):
        assert_metrics_describe(
            metrics, f"grad/blocks/{index}/layer/kernel", block["layer"]["kernel"]
        )
        assert_metrics_describe(metrics, f"grad/blocks/{index}/gain", block["gain"])


@pytest.mark.parametrize(
    "stacked",
    [
        {"layer": True, "gain": False},
        lambda tree: {"layer": {"kernel": True, "bias": True}, "gain": False},
    ],
)
def test_stacked_leaves_are_reported_layer_by_layer(stacked):
    grads = create_random_tree(0)
    metrics = ox.metrics(run_updates(ox.collect_statistics(stacked=stacked), [grads])[1])
    assert_metrics_describe(metrics, "grad", grads)
    assert_metrics_describe(metrics, "grad/gain", grads["gain"])
    for name, stack in grads["layer"].items():
        for layer, values in enumerate(stack):
            assert_metrics_describe(metrics, f"grad/layer/{name}/{layer}", values)


def test_stacked_matches_nnx_variables_by_path():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    tx = ox.collect_statistics(stacked={"kernel": True, "bias": False})
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    row = model.kernel[1]
    optimizer.update(model, nnx.state(model))
    assert_metrics_describe(ox.metrics(optimizer), "grad/kernel/1", row)


@eager_and_jit
def test_every_measures_only_on_multiples_of_the_interval(wrap):
    tx, state, history = ox.collect_statistics(every=3), None, []
    for step in range(7):
        _, state = run_updates(tx, [float(step)], wrap, state=state)
        history.append(
            (ox.metrics(state)["grad/max"], ox.metrics(state)["grad/measured_at"])
        )
    assert history == [(step, step) for step in (0, 0, 0, 3, 3, 3, 6)]


def test_nonfinite_gradient_is_passed_through_and_attributed_to_its_leaf():
    grads = {"good": jnp.ones(2), "bad": jnp.array([1, np.nan])}
    (updates,), state = run_updates(ox.collect_statistics(per_leaf=True), [grads])
    np.testing.assert_array_equal(updates["bad"], grads["bad"])
    assert ox.metrics(state)["grad/bad/num_nonfinite"] == 1
    assert_metrics_describe(ox.metrics(state), "grad/good", grads["good"])


@pytest.mark.parametrize(
    ("arguments", "tree", "message"),
    [
        ({"every": 0}, 1.0, "every .* 0"),
        ({"of": "grads"}, 1.0, "of .* 'grads'"),
        ({"of": "params"}, 1.0, "measures params"),
        ({"stacked": True}, {"a": 1.0}, r"axis 0 of 'a', which has shape \(\)"),
        ({"stacked": 2}, {"a": np.ones((2, 3), "f")}, "axis 2 of 'a'"),
        ({"stacked": 0.5}, {"a": np.ones(2, "f")}, "stacked at 'a' must be a whole number"),
        ({"stacked": {"b": True}}, {"a": 1.0}, "no entry for 'a'"),
        ({"per_leaf": True}, {"a/b": 1.0, "a": {"b": 1.0}}, "path 'a/b'"),
    ],
)
def test_invalid_arguments_raise(arguments, tree, message):
    def run_update(tx):
        return tx.update(tree, tx.init(tree))

    with pytest.raises(ValueError, match=message):
        run_update(ox.collect_statistics(**arguments))
