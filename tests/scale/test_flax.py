import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext as ox
from tests.scale import problem
from tests.scale.problem import BATCHES, PARAMS, SHARDED, TX, make_mesh, shard_tree

linen = pytest.importorskip("flax.linen", exc_type=ImportError)

from flax.training import train_state  # noqa: E402

from optax_ext.linen import TrainState  # noqa: E402


def create_initializers(name, with_partitioning):
    """Returns the `kernel_init` and `bias_init` arguments for the dense layer `name`.

    They produce the values in `PARAMS[name]`, with the partition specs in `SHARDED[name]`.
    """
    return {
        f"{part}_init": with_partitioning(
            lambda *_, value=value: jnp.asarray(value), tuple(SHARDED[name][part])
        )
        for part, value in PARAMS[name].items()
    }


@pytest.mark.slow
def test_partitioned_linen_model_equals_one_device():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            for name, width in [("up", 8), ("down", 2)]:
                options = create_initializers(name, linen.with_partitioning)
                x = jnp.tanh(linen.Dense(width, name=name, **options)(x))
            return x

    def create_state():
        params = Model().init(jax.random.key(0), BATCHES[0][0])["params"]
        return TrainState.create(
            apply_fn=lambda params, x: Model().apply({"params": params}, x),
            params=params,
            tx=TX,
        )

    @problem.jit_unoptimized
    def run_step(state, batch):
        grads, extras = problem.compute_gradients(state.apply_fn, state.params, batch)
        return state.apply_gradients(grads=grads, **extras)

    mesh = make_mesh()
    with jax.set_mesh(mesh):
        state = jax.jit(create_state)()
        state = jax.device_put(state, linen.get_sharding(state, mesh))
        for batch in shard_tree(BATCHES, mesh, jax.P("data")):
            state = jax.block_until_ready(run_step(state, batch))
    assert state.step == len(BATCHES)
    problem.assert_state_sharding(shard_tree(PARAMS, mesh, SHARDED), state)
    problem.assert_equals_one_device(linen.meta.unbox(state.params), state)


@pytest.mark.slow
def test_partitioned_nnx_model_equals_one_device():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def create_dense(name):
        options = create_initializers(name, nnx.with_partitioning)
        return nnx.Linear(*PARAMS[name]["kernel"].shape, rngs=nnx.Rngs(0), **options)

    @nnx.jit
    def run_step(model, optimizer, batch):
        grads, extras = problem.compute_gradients(
            lambda params, x: problem.predict_outputs(nnx.to_pure_dict(params), x),
            nnx.state(model),
            batch,
        )
        optimizer.update(model, grads, **extras)

    mesh = make_mesh()
    with jax.set_mesh(mesh):
        model = nnx.Dict(up=create_dense("up"), down=create_dense("down"))
        optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
        problem.assert_state_sharding(shard_tree(PARAMS, mesh, SHARDED), optimizer)
        for batch in shard_tree(BATCHES, mesh, jax.P("data")):
            run_step(model, optimizer, batch)
            jax.block_until_ready(optimizer)
    assert optimizer.step[...] == len(BATCHES)
    problem.assert_state_sharding(shard_tree(PARAMS, mesh, SHARDED), optimizer)
    problem.assert_equals_one_device(nnx.to_pure_dict(nnx.state(model)), optimizer)


@pytest.mark.parametrize(
    "tx",
    [optax.identity(), optax.MultiSteps(optax.sgd(0.1), 1)],
    ids=["plain", "multisteps"],
)
def test_train_state_matches_flax_train_state(tx):
    def run_one_step(base):
        class WithStats(base):
            batch_stats: float

        params = {
            "params": {"w": 1.0},
            linen.fp8_ops.OVERWRITE_WITH_GRADIENT: {"scale": 2.0},
        }
        params = jax.tree.map(jnp.float32, params)
        state = WithStats.create(apply_fn=None, params=params, tx=tx, batch_stats=0.0)
        new = state.apply_gradients(grads=jax.tree.map(jnp.cos, params), batch_stats=5.0)
        assert jax.tree.structure(new) == jax.tree.structure(state)
        return new.step, new.params, new.opt_state, new.batch_stats

    chex.assert_trees_all_equal(
        run_one_step(TrainState), run_one_step(train_state.TrainState)
    )


def test_train_state_distinguishes_fields_from_extra_arguments():
    params, new_tx = {"w": jnp.ones(1)}, optax.identity()
    state = TrainState.create(apply_fn=None, params=params, tx=ox.accumulate(new_tx, 3))
    state = state.apply_gradients(
        grads=params, weight=7, flush=True, apply_fn=abs, tx=new_tx
    )
    assert (state.apply_fn, state.tx, state.params["w"]) == (abs, new_tx, 2)
    assert ox.accumulation_status(state).total_weight == 7
