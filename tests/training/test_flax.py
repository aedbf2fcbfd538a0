import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.training.problem import (
    AUX_REDUCTION,
    PARAMS,
    STACKED_EXAMPLES,
    TOKENS,
    assert_close,
    compute_coupled_loss,
    compute_mean_loss,
    differentiate_one_batch,
    differentiate_padded,
    run_attention_model,
    set_mesh,
)

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
linen = pytest.importorskip("flax.linen")
ox_nnx = pytest.importorskip("optax_ext.nnx")
ox_linen = pytest.importorskip("optax_ext.linen")

X = np.random.default_rng(0).normal(1, 2, (3, 8, 4)).astype(np.float32)


@pytest.mark.parametrize("data_axis", [None, "data"])
def test_nnx_equals_one_big_batch(data_axis):
    value_and_grad = ox_nnx.accumulated_value_and_grad(
        lambda model, tokens: compute_mean_loss({k: model[k][...] for k in PARAMS}, tokens),
        weight=jnp.count_nonzero,
        has_aux=True,
        aux_reduction=AUX_REDUCTION,
        data_axis=data_axis,
    )
    chex.clear_trace_counter()
    step_fn = nnx.jit(chex.assert_max_traces(value_and_grad, 1))
    for steps in (1, 4):
        with set_mesh(data=min(4, jax.device_count())):
            model = nnx.Dict({k: nnx.Param(jnp.asarray(x)) for k, x in PARAMS.items()})
            result, grads = step_fn(
                model, jax.device_put(TOKENS, STACKED_EXAMPLES), steps=steps
            )
        assert_close(
            (result, nnx.to_pure_dict(grads)),
            differentiate_one_batch(PARAMS, TOKENS[:steps]),
        )


def make_model():
    rngs = nnx.Rngs(0)
    layers = nnx.BatchNorm(4, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    return nnx.Sequential(*layers, nnx.Linear(4, 1, rngs=rngs))


def compute_noisy_loss(model, x, rngs):
    return jnp.mean((model(x) - jax.random.normal(rngs())) ** 2)


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_nnx_carries_keys_and_statistics_as_a_python_loop_does(wrap):
    actual, expected = (make_model(), nnx.Rngs(1)), (make_model(), nnx.Rngs(1))
    result = wrap(ox_nnx.accumulated_value_and_grad(compute_noisy_loss))(
        actual[0], X, actual[1]
    )
    each = [nnx.value_and_grad(compute_noisy_loss)(expected[0], x, expected[1]) for x in X]
    assert_close(result, jax.tree.map(lambda *x: sum(x) / 3, *each))
    assert_close(*(nnx.state(x, nnx.Not(nnx.RngKey)) for x in (actual, expected)))


def test_batch_statistics_are_computed_per_replica_and_averaged():
    model, rngs, replicas = make_model(), nnx.Rngs(1), min(4, jax.device_count())
    step_fn = nnx.jit(
        ox_nnx.accumulated_value_and_grad(compute_noisy_loss, data_axis="data")
    )
    with set_mesh(data=replicas):
        step_fn(model, X, rngs)
    variance = np.ones(4)
    for x in X:
        variance = (variance + x.reshape(replicas, -1, 4).var(1).mean(0)) / 2
    np.testing.assert_allclose(model.layers[0].var[...], variance, rtol=1e-4)
    assert rngs.default.count[...] == 3


def test_nnx_names_a_variable_that_the_loop_cannot_carry():
    def sow_input(model, x):
        model.seen = nnx.Intermediate(x)
        return model(x).sum()

    with pytest.raises(ValueError, match=r"seen.*as aux"):
        ox_nnx.accumulated_value_and_grad(sow_input)(make_model(), X)


def test_linen_carries_its_mutable_collections():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, tokens):
            calls = self.variable("counts", "calls", jnp.zeros, (), int)
            calls.value += 1
            params = {k: self.param(k, lambda _, x=x: x) for k, x in PARAMS.items()}
            return compute_mean_loss(params, tokens)

    def compute_loss(params, tokens, state):
        result, state = Model().apply({"params": params, **state}, tokens, mutable="counts")
        return *result, state

    step_fn = ox.accumulated_value_and_grad(
        compute_loss,
        weight=jnp.count_nonzero,
        has_aux=True,
        aux_reduction=AUX_REDUCTION,
        has_state=True,
    )
    (value, aux, state), grads = jax.jit(step_fn)(PARAMS, TOKENS, {"counts": {"calls": 0}})
    assert_close(((value, aux), grads), differentiate_one_batch(PARAMS, TOKENS))
    assert state == {"counts": {"calls": 3}}


def test_optimizer_equals_nnx_optimizer():
    tx, results = ox.accumulate(optax.adamw(0.1), 2), []
    for kind in (ox_nnx.Optimizer, nnx.Optimizer):
        model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
        optimizer = kind(model, tx, wrt=nnx.Param)

        @nnx.jit
        def step_fn(model, optimizer, x):
            grads = nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model)
            return optimizer.update(model, grads, weight=jnp.abs(x).sum())

        updates = [step_fn(model, optimizer, x) for x in X]
        results.append((updates, nnx.state((model, optimizer))))
    assert_close(*results)


def test_nnx_variables_are_reduced_by_their_filter():
    class Counts(nnx.Variable):
        pass

    def compute_loss(model, x, *, is_train):
        assert is_train is True
        model.counts[...] += jnp.bincount(x[:, 0].astype(int), length=3)
        return model(x).sum()

    model = make_model()
    model.counts = Counts(jnp.zeros(3))
    x = np.broadcast_to(np.float32([0, 0, 1, 2] * 4).reshape(2, 8, 1), (2, 8, 4))

    @nnx.jit(static_argnums=1)
    def step_fn(model, has_reduction):
        ox_nnx.accumulated_value_and_grad(
            compute_loss,
            data_axis="data",
            state_reduction={Counts: "sum"} if has_reduction else None,
        )(model, x, is_train=True)

    with set_mesh():
        with pytest.raises(ValueError, match=r"counts.*state_reduction"):
            step_fn(model, False)
        step_fn(model, True)
    assert model.counts[...].tolist() == [8, 4, 4]


@pytest.mark.parametrize("data_axis", [None, "data"])
def test_nnx_forward_repeats_dropout_masks_and_updates_state_once(data_axis):
    def compute_loss(model, outputs, x):
        return jnp.mean(outputs**2), outputs

    model = nnx.Sequential(make_model().layers[0], nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    value_and_grad = ox_nnx.accumulated_value_and_grad(
        compute_loss, forward=lambda model, x: model(x), has_aux=True, data_axis=data_axis
    )
    with set_mesh():
        (value, outputs), grads = nnx.jit(value_and_grad)(model, X)
    # The loss is quadratic in the parameter `scale`, which is 1, so its gradient sums to
    # twice the loss. This holds only if the forward pass and its recomputation for the
    # gradient use the same dropout mask.
    assert_close(grads["layers"][0]["scale"][...].sum(), 2 * value)
    assert 0 < np.mean(outputs == 0) < 1
    assert model.layers[1].rngs.count[...] == 3
    mean = (X[0].mean(0) / 4 + X[1].mean(0) / 2 + X[2].mean(0)) / 2
    assert_close(model.layers[0].mean[...], mean)


@pytest.mark.parametrize("split_fn", [ox.split_by_length, ox.pack_by_length])
def test_nnx_by_length_equals_the_padded_batch(split_fn):
    def call_on_arrays(function):
        return lambda model, *args: function({k: model[k][...] for k in PARAMS}, *args)

    tokens = TOKENS.reshape(16, 6)
    model = nnx.Dict({k: nnx.Param(jnp.asarray(x)) for k, x in PARAMS.items()})
    value_and_grad = ox_nnx.accumulated_value_and_grad(
        call_on_arrays(compute_coupled_loss),
        forward=call_on_arrays(run_attention_model),
        has_aux=True,
    )
    result, grads = nnx.jit(value_and_grad)(
        model, split_fn(tokens, tokens > 0, max_tokens=12)
    )
    expected = jax.jit(differentiate_padded, static_argnums=(0, 1))(
        compute_coupled_loss, run_attention_model, PARAMS, tokens
    )
    assert_close((result, nnx.to_pure_dict(grads)), expected)


@pytest.mark.parametrize(
    "transform",
    [
        nnx.remat,
        nnx.jit,
        lambda f: nnx.scan(nnx.remat(f), in_axes=(0, nnx.Carry), out_axes=nnx.Carry),
    ],
    ids=["remat", "jit", "scan"],
)
def test_nnx_model_with_an_inner_transform_and_frozen_variables(transform):
    def compute_loss(model, x):
        return transform(
            lambda layer, x: jnp.tanh(x @ layer.kernel[...] + layer.bias[...].sum())
        )(model, x).mean()

    model = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0))
    )
    wrt = nnx.PathContains("kernel")
    value_and_grad = ox_nnx.accumulated_value_and_grad(
        compute_loss, wrt=wrt, data_axis="data"
    )
    expected = nnx.value_and_grad(compute_loss, argnums=nnx.DiffState(0, wrt))(
        model, X.reshape(-1, 4)
    )
    with set_mesh():
        assert_close(nnx.jit(value_and_grad)(model, X), expected)


def test_nnx_raises_if_an_inner_transform_changes_a_parameter():
    @nnx.jit
    def compute_loss(model, x):
        model.bias[...] += 1
        return model(x).sum()

    with pytest.raises(ValueError, match=r"wrt selects: \['bias'\]"):
        ox_nnx.accumulated_value_and_grad(compute_loss)(
            nnx.Linear(4, 1, rngs=nnx.Rngs(0)), X
        )


def test_with_forward_an_nnx_loss_may_not_change_variables():
    value_and_grad = ox_nnx.accumulated_value_and_grad(
        lambda model, outputs, x: model(x).sum(), forward=lambda model, x: model(x)
    )
    with pytest.raises(ValueError, match="into forward"):
        nnx.jit(value_and_grad)(make_model(), X)


FLOAT8_COLLECTION = linen.fp8_ops.OVERWRITE_WITH_GRADIENT


def test_float8_statistics_are_the_maximum_over_micro_batches():
    layer = linen.Dense(2, dot_general_cls=linen.fp8_ops.Fp8DirectDotGeneralOp)
    x = jnp.array([100.0, 1, 1, 1])[:, None, None] * jnp.ones((4, 2, 2))
    variables = jax.jit(layer.init)(jax.random.key(0), x[0])
    value_and_grad = jax.jit(
        ox.accumulated_value_and_grad(lambda v, x: layer.apply(v, x).mean(), weight=jnp.sum)
    )
    (statistics,) = value_and_grad(variables, x)[1][FLOAT8_COLLECTION].values()
    assert (statistics["input_amax_history"].max(), statistics["input_scale"]) == (100, 1)
    unchanged = value_and_grad(variables, 0 * x)[1][FLOAT8_COLLECTION]
    assert_close(unchanged, variables[FLOAT8_COLLECTION])


@pytest.mark.parametrize(("amax", "expected"), [(5.0, 5), (np.nan, 1), (np.inf, 1)])
def test_train_state_overwrites_float8_statistics_with_finite_values(amax, expected):
    state = ox_linen.TrainState.create(
        apply_fn=None, params={"params": 1.0, FLOAT8_COLLECTION: 1.0}, tx=optax.sgd(1.0)
    )
    state = state.apply_gradients(grads={"params": 3.0, FLOAT8_COLLECTION: amax})
    assert state.params == {"params": -2, FLOAT8_COLLECTION: expected}
