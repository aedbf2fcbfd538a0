"""Compares `stabilize_optimizer` with equivalent chains and with float32 training."""

import importlib.metadata

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.helpers import record_extra_args

ADAM, SGD = optax.adam(1e-4), optax.sgd(1.0)
UNGUARDED = {"clip_threshold": None, "skip_threshold": None, "statistics": False}


def run_steps(tx, params, gradients, **extra_args):
    """Takes a step of `tx` on each of `gradients`, and returns the parameters and state.

    Each keyword argument in `extra_args` is a sequence with one value for each step.
    """
    step = jax.jit(lambda *args, **kwargs: ox.apply_gradients(tx, *args, **kwargs))
    state = tx.init(params)
    for index, grads in enumerate(gradients):
        kwargs = {name: values[index] for name, values in extra_args.items()}
        params, state = step(grads, state, params, **kwargs)
    return params, state


def count_bytes(tree, shape):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree) if leaf.shape == shape)


def test_version_is_that_of_the_distribution():
    assert ox.__version__ == importlib.metadata.version("optax-ext")


def test_float32_defaults_equal_the_manual_chain_and_need_no_params():
    guarded = ox.skip_spikes(optax.chain(ox.clip_by_adaptive_norm(), ADAM))
    manual = optax.chain(ox.collect_statistics(), guarded)
    tx, grads = ox.stabilize_optimizer(ADAM), jnp.ones(3)
    actual, expected = (
        str(jax.make_jaxpr(x.update)(grads, x.init(grads))) for x in (tx, manual)
    )
    assert actual == expected


def test_statistics_see_unscaled_windows_and_no_frozen_leaf():
    tx = ox.stabilize_optimizer(
        SGD,
        clip_threshold=2.0,
        accumulation_steps=4,
        loss_scale=8,
        freeze_mask={"base": True, "head": False},
    )
    params = {"base": jnp.ones(13), "head": jnp.zeros(1)}
    gradients = [
        {"base": jnp.full(13, np.nan), "head": jnp.array([8.0 * x])} for x in (2, 6)
    ]
    params, state = run_steps(
        tx, params, gradients, weight=[3.0, 1.0], value=[1.0, 5.0], flush=[False, True]
    )
    metrics = ox.fetch_metrics(state)
    assert (
        metrics["grad/norm"] == metrics["skip/norm"] == metrics["clip/pre_clip_norm"] == 3
    )
    assert metrics["accumulate/value"] == 2
    assert metrics["loss_scale/scale"] == 8
    chex.assert_trees_all_close(params, {"base": np.ones(13), "head": np.array([-2.0])})
    assert count_bytes(state, (13,)) == 0
    assert ox.parameters_moved(state)
    assert ox.diagnose(state, params=params) == []


@pytest.mark.parametrize("loss_scale", [False, True])
def test_statistics_locate_a_nonfinite_gradient_that_is_skipped(loss_scale):
    statistics = ox.collect_statistics(per_leaf=True)
    tx = ox.stabilize_optimizer(ADAM, statistics=statistics, loss_scale=loss_scale)
    params = {"a": jnp.ones(2), "b": jnp.ones(2)}
    new_params, state = run_steps(tx, params, [params | {"b": jnp.array([np.inf, 1])}])
    metrics = ox.fetch_metrics(state)
    assert (metrics["grad/a/num_nonfinite"], metrics["grad/b/num_nonfinite"]) == (0, 1)
    chex.assert_trees_all_equal(new_params, params)
    chex.assert_tree_all_finite(optax.tree.get(state, "nu"))
    assert not ox.parameters_moved(state)
    assert metrics.get("loss_scale/scale") == (2**14 if loss_scale else None)


def test_an_overflow_is_skipped_even_if_skipping_is_disabled():
    tx = ox.stabilize_optimizer(SGD, loss_scale=2, **UNGUARDED)
    params, _ = run_steps(tx, jnp.zeros(()), jnp.array([np.inf, 3.0]))
    assert params == -3


def test_none_and_false_disable_stages():
    metrics = ox.metrics(ox.stabilize_optimizer(SGD, **UNGUARDED).init(jnp.ones(1)))
    assert metrics == {"master_weights/copied_elements": 0}


def test_extra_arguments_reach_the_optimizer():
    tx = ox.stabilize_optimizer(record_extra_args("epoch"), **UNGUARDED)
    _, state = run_steps(tx, jnp.zeros(()), [1.0], epoch=[7.0])
    assert optax.tree.get(state, "epoch") == 7


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(jnp.bfloat16, {}), (jnp.float16, {"accumulation_steps": 2, "loss_scale": 1})],
)
def test_half_precision_follows_the_float32_run(dtype, options):
    tx = ox.stabilize_optimizer(ADAM, **options)
    params = jnp.linspace(0.5, 2, 16, dtype=dtype)
    actual, _ = run_steps(tx, params, [params] * 200)
    expected, _ = run_steps(tx, jnp.float32(params), [jnp.float32(params)] * 200)
    assert (actual < params).all()
    np.testing.assert_array_equal(actual, expected.astype(dtype))


ROUNDED_ADAM = optax.chain(ADAM, ox.round_stochastically())


@pytest.mark.parametrize(
    ("optimizer", "bytes_per_param"),
    [
        (ADAM, {"a": 12, "b": 12}),
        (ox.master_weights(ADAM), {"a": 12, "b": 12}),
        (ROUNDED_ADAM, {"a": 8, "b": 8}),
        (
            optax.chain(ox.low_precision_state(ADAM), ox.round_stochastically()),
            {"a": 4, "b": 4},
        ),
        (optax.partition({0: ROUNDED_ADAM, 1: ADAM}, {"a": 0, "b": 1}), {"a": 8, "b": 12}),
        (
            optax.partition(
                {0: ROUNDED_ADAM, 1: ox.master_weights(optax.sgd(1e-4))}, {"a": 0, "b": 1}
            ),
            {"a": 8, "b": 4},
        ),
    ],
    ids=["plain", "master", "rounded", "low precision", "partly rounded", "mixed"],
)
def test_half_precision_is_handled_exactly_once(optimizer, bytes_per_param):
    params = {"a": jnp.ones(4001, jnp.bfloat16), "b": jnp.ones(4002, jnp.bfloat16)}
    tx = ox.stabilize_optimizer(optimizer, **UNGUARDED)
    new_params, state = run_steps(tx, params, [params] * 78)
    for name, param in new_params.items():
        assert count_bytes(state, param.shape) == bytes_per_param[name] * param.size
        assert 1 - np.float64(param).mean() == pytest.approx(78e-4, rel=0.05)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_sparse_gradients_stay_sparse_in_trained_and_frozen_tables(dtype):
    tx = ox.stabilize_optimizer(
        ox.lazy_rows(optax.adam(0.5)),
        loss_scale=1,
        freeze_mask=lambda tree: {name: name == "frozen" for name in tree},
    )
    params = dict.fromkeys(["frozen", "trained"], jnp.zeros((5, 2), dtype))

    @jax.jit
    def run_step(params, state):
        grad = ox.SparseRows([3], jnp.ones((1, 2), dtype), (5, 2))
        updates, _ = tx.update(dict.fromkeys(params, grad), state, params)
        assert all(isinstance(update, ox.SparseRows) for update in updates.values())
        return optax.apply_updates(params, updates)

    params = run_step(params, tx.init(params))
    assert not params["frozen"].any()
    np.testing.assert_allclose(
        np.float32(params["trained"][:, 0]), [0, 0, 0, -0.5, 0], 1e-4
    )


def test_axis_name_reaches_every_stage():
    tx = ox.stabilize_optimizer(SGD, accumulation_steps=1, loss_scale=2, axis_name="x")
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P())
    def compute_metrics(grads):
        return ox.metrics(tx.update(grads, tx.init(grads))[1])

    metrics = compute_metrics(jnp.array([6.0, 8.0]))
    assert (
        metrics["grad/norm"] == metrics["skip/norm"] == metrics["clip/pre_clip_norm"] == 5
    )


def test_nnx_model_with_frozen_and_half_precision_parameters():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(2, 2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    kernel = model.kernel[...]
    mask = {"kernel": True, "bias": False}
    tx = ox.stabilize_optimizer(SGD, freeze_mask=mask, **UNGUARDED)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    np.testing.assert_array_equal(model.kernel[...], kernel)
    assert model.bias[...].tolist() == [-1, -1]
    assert ox.metrics(optimizer) == {"master_weights/copied_elements": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clip_threshold": False}, "clip_threshold must be .* None to disable"),
        ({"skip_threshold": "auto"}, "skip_threshold must be"),
        ({"statistics": "per_leaf"}, "statistics must be"),
        ({"loss_scale": 0}, "initial must be"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        ox.stabilize_optimizer(SGD, **options)


def test_freeze_mask_function_sees_the_parameters_and_not_the_gradients():
    params = {"frozen": jnp.ones(2, "bfloat16"), "trained": jnp.ones(2)}
    tx = ox.stabilize_optimizer(
        optax.sgd(1.0),
        freeze_mask=lambda p: jax.tree.map(lambda x: x.dtype == "bfloat16", p),
    )
    grads = {name: jnp.full(2, 0.5) for name in params}
    params, _ = jax.jit(lambda *x: ox.apply_gradients(tx, *x))(
        grads, tx.init(params), params
    )
    assert (params["frozen"].tolist(), params["trained"].tolist()) == ([1, 1], [0.5, 0.5])
