import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from benchmarks.h100.counts import count_operations
from tests.training.problem import (
    AUX_REDUCTION,
    FSDP,
    PARAMS,
    STACKED_EXAMPLES,
    TOKENS,
    assert_close,
    compute_mean_loss,
    differentiate_one_batch,
    set_mesh,
)

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")

create_value_and_grad = functools.partial(
    ox.accumulated_value_and_grad,
    compute_mean_loss,
    weight=jnp.count_nonzero,
    has_aux=True,
    aux_reduction=AUX_REDUCTION,
)


@pytest.mark.parametrize(
    ("kind", "specs", "data_axis"),
    [
        ("Auto", jax.P(), None),
        ("Auto", jax.P(), "data"),
        ("Auto", FSDP, None),
        ("Auto", FSDP, "data"),
        ("Explicit", jax.P(), None),
        ("Explicit", FSDP, "data"),
    ],
)
def test_equals_one_big_batch(kind, specs, data_axis):
    expected = (
        differentiate_one_batch(PARAMS, TOKENS),
        differentiate_one_batch(PARAMS, TOKENS[:2]),
    )
    with set_mesh(kind):
        params, tokens = jax.device_put((PARAMS, TOKENS), (specs, STACKED_EXAMPLES))
        step = jax.jit(create_value_and_grad(data_axis=data_axis))
        results = step(params, tokens, steps=4), step(params, tokens, steps=2)
    assert_close(results, expected)
    if kind == "Explicit":
        assert jax.tree.map(jax.typeof, results[0][1]) == jax.tree.map(jax.typeof, params)


def test_explicit_fsdp_with_a_model_that_gathers_its_parameters():
    def compute_loss(params, tokens):
        return compute_mean_loss(jax.sharding.reshard(params, jax.P()), tokens)

    step = ox.accumulated_value_and_grad(
        compute_loss, weight=jnp.count_nonzero, has_aux=True, aux_reduction=AUX_REDUCTION
    )
    with set_mesh("Explicit"):
        result = jax.jit(step)(*jax.device_put((PARAMS, TOKENS), (FSDP, STACKED_EXAMPLES)))
    assert_close(result, differentiate_one_batch(PARAMS, TOKENS))


@pytest.mark.parametrize("sparse", [False, True])
def test_with_a_model_axis(sparse):
    specs = {"table": jax.P(), "scale": jax.P(), "head": jax.P(None, "model")}
    step = jax.jit(
        lambda *x: ox.densify(create_value_and_grad(data_axis="data", sparse=sparse)(*x))
    )
    with set_mesh(data=2, model=2):
        result = step(*jax.device_put((PARAMS, TOKENS), (specs, STACKED_EXAMPLES)))
    assert_close(result, differentiate_one_batch(PARAMS, TOKENS))


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(check_vma):
    specs = {
        "in_specs": (jax.P(), STACKED_EXAMPLES),
        "out_specs": jax.P(),
        "check_vma": check_vma,
    }
    with set_mesh():
        result = jax.jit(jax.shard_map(create_value_and_grad(data_axis="data"), **specs))(
            PARAMS, TOKENS
        )
    assert_close(result, differentiate_one_batch(PARAMS, TOKENS))


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map_a_missing_data_axis_raises(check_vma):
    mapped = jax.shard_map(
        create_value_and_grad(),
        in_specs=(jax.P(), STACKED_EXAMPLES),
        out_specs=jax.P(),
        check_vma=check_vma,
    )
    with set_mesh(), pytest.raises(ValueError, match="as data_axis"):
        jax.jit(mapped)(PARAMS, TOKENS)


@pytest.mark.optimized
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_communicates_one_gradient_and_no_batch(kind):
    value_and_grad = ox.accumulated_value_and_grad(
        lambda p, x: jnp.mean(jnp.tanh(x @ p)), weight=jnp.count_nonzero, data_axis="data"
    )
    with set_mesh(kind):
        batch, params = (
            jax.device_put(jnp.ones((64, 64)), jax.P("data")),
            jnp.ones((64, 64)),
        )
        step = jax.jit(lambda p, x: value_and_grad(p, ox.split_batch(x, 8)))
        program = step.lower(params, batch).compile().as_text()
    assert (
        1
        <= count_operations(program, iteration_count=8).communicated_bytes / params.nbytes
        < 1.01
    )


def test_replicas_draw_different_numbers():
    def draw_number(params, key):
        draws = jax.nn.one_hot(jax.lax.axis_index("data"), 4) * jax.random.uniform(key)
        return params, draws

    step = ox.accumulated_value_and_grad(
        draw_number, has_aux=True, aux_reduction="sum", data_axis="data"
    )
    with set_mesh():
        (_, draws), _ = step(1.0, jax.random.split(jax.random.key(0), 2))
    assert len(set(draws.tolist())) == 4


@pytest.mark.parametrize(
    "tx",
    [
        ox.accumulate(optax.sgd(1.0), 2),
        ox.clip_by_adaptive_norm(),
        ox.skip_spikes(optax.sgd(1.0)),
        ox.collect_statistics(),
        ox.lazy_rows(optax.sgd(1.0)),
    ],
)
def test_unreduced_gradients_raise(tx):
    @jax.jit
    def run_update(x, params):
        grads = jnp.matmul(x.T, x, out_sharding=jax.P(unreduced={"data"}))
        return tx.update(grads, tx.init(params), params)

    with set_mesh("Explicit"), pytest.raises(ValueError, match="still unreduced over"):
        run_update(jax.device_put(np.ones((4, 2)), jax.P("data")), jnp.ones((2, 2)))


def test_an_empty_data_axis_gives_local_gradients_inside_shard_map():
    value_and_grad = ox.accumulated_value_and_grad(lambda p, x: (p * x).sum(), data_axis=())
    specs = {"in_specs": (jax.P(), STACKED_EXAMPLES), "out_specs": jax.P("data")}
    mapped = jax.shard_map(lambda *x: value_and_grad(*x)[1], **specs, check_vma=False)
    with set_mesh():
        assert jax.jit(mapped)(jnp.ones((1, 1))[0], jnp.arange(4.0)[None]).tolist() == [
            0,
            1,
            2,
            3,
        ]


def run_with_state(update_fn, state, state_reduction, values):
    value_and_grad = ox.accumulated_value_and_grad(
        lambda scale, x, state: (scale * x.sum(), update_fn(x, state)),
        weight=jnp.count_nonzero,
        has_state=True,
        state_reduction=state_reduction,
        data_axis="data",
    )
    with set_mesh():
        return jax.device_get(jax.jit(value_and_grad)(1.0, values, state)[0][1])


def test_each_state_reduction_leaves_out_a_replica_with_only_padding():
    def update_fn(x, state):
        return {
            "counts": state["counts"] + jnp.bincount(x, length=4),
            "mean": jnp.maximum(state["mean"], x.max()),
            "max": -jnp.float32(x.max()),
            "min": jnp.minimum(state["min"], x.min()),
            "frozen": state["frozen"],
        }

    state = {"counts": jnp.full(4, 10), "mean": -jnp.inf, "max": 0.0, "min": 9, "frozen": 7}
    reductions = {"counts": "sum", "mean": "mean", "max": "max", "min": "min"}
    state = run_with_state(
        update_fn, state, reductions, np.array([[0, 1, 2, 3], [0, 1, 3, 3]])
    )
    np.testing.assert_array_equal(state.pop("counts"), [10, 12, 11, 13])
    assert_close(state, {"mean": 7 / 3, "max": -1.0, "min": 1, "frozen": 7})


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_a_changed_state_without_a_reduction_raises(dtype):
    with pytest.raises(ValueError, match=r"'counts'.*state_reduction"):
        run_with_state(
            lambda x, state: {"counts": state["counts"] + len(x)},
            {"counts": jnp.zeros((), dtype)},
            None,
            np.ones((2, 4)),
        )


def test_linen_batch_statistics_are_averaged_by_default():
    state = run_with_state(
        lambda x, _: {"batch_stats": x.mean()},
        {"batch_stats": 0.0},
        None,
        np.arange(1.0, 5)[None],
    )
    assert state == {"batch_stats": 2.5}


def test_a_key_in_the_state_advances():
    value_and_grad = ox.accumulated_value_and_grad(
        lambda scale, x, key: (scale * jax.random.uniform(key), jax.random.split(key)[0]),
        has_state=True,
        data_axis="data",
    )
    key, values = jax.random.key(0), set()
    with set_mesh():
        for _ in range(3):
            (value, key), _ = jax.jit(value_and_grad)(1.0, np.ones((2, 4)), key)
            values.add(float(value))
    assert len(values) == 3


def test_raw_keys_raise():
    key = jax.random.PRNGKey(0)
    with pytest.raises(ValueError, match=r"state.*jax.random.key"):
        run_with_state(lambda x, state: state, key, None, np.ones((2, 4)))
    with pytest.raises(ValueError, match=r"micro_batches.*jax.random.key"):
        run_with_state(lambda x, state: state, 0, None, jax.random.split(key, 3))


@pytest.mark.parametrize("has_mesh_argument", [False, True])
def test_a_sharding_constraint_on_the_data_axis_says_to_omit_data_axis(has_mesh_argument):
    def compute_loss(scale, x):
        return jax.lax.with_sharding_constraint(scale * x, sharding).sum()

    step = jax.jit(ox.accumulated_value_and_grad(compute_loss, data_axis="data"))
    with set_mesh():
        sharding = jax.P("data")
        if has_mesh_argument:
            sharding = jax.NamedSharding(jax.sharding.get_mesh(), sharding)
        with pytest.raises(ValueError, match="Omit data_axis"):
            step(1.0, np.ones((2, 16)))
