import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.helpers import compile_step, create_random_tree, run_updates

SGD = optax.sgd(1.0)
ADAMW = optax.adamw(0.1)
ACCUMULATE = ox.accumulate(ADAMW, 2)
OPTIMIZERS = {
    "optax": ADAMW,
    "MultiSteps": optax.MultiSteps(ADAMW, 2),
    "accumulate": ACCUMULATE,
    "scaled_after": optax.chain(ACCUMULATE, optax.scale(0.5)),
    "nested": ox.accumulate(ACCUMULATE, 2, name="outer"),
    "inside_skip": ox.skip_spikes(ACCUMULATE),
    "frozen": optax.selective_transform(
        ACCUMULATE, freeze_mask={"layer": False, "gain": True}
    ),
    "injected": optax.inject_hyperparams(lambda x: ox.accumulate(optax.sgd(x), 2))(0.1),
    "jitted": optax.GradientTransformationExtraArgs(
        ACCUMULATE.init, jax.jit(ACCUMULATE.update)
    ),
    "rejects_unknown_keywords": optax.chain(
        optax.GradientTransformationExtraArgs(SGD.init, lambda *args: SGD.update(*args)),
        ACCUMULATE,
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_result_matches_update_and_apply_updates(name):
    tx, dtypes = OPTIMIZERS[name], ("float32", "float32", "bfloat16")

    def run_reference_step(grads, state, params):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    results = []
    for step in (
        jax.jit(run_reference_step),
        jax.jit(lambda *x: ox.apply_gradients(tx, *x)),
    ):
        params = create_random_tree(0, dtypes)
        state = tx.init(params)
        for seed in range(1, 6):
            params, state = step(create_random_tree(seed, dtypes), state, params)
        results.append((params, state))
    chex.assert_trees_all_equal_dtypes(*results)
    chex.assert_trees_all_close(*results, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("wrap", "tx"),
    [
        (lambda fn: fn, ACCUMULATE),
        (jax.jit, ACCUMULATE),
        (jax.jit, optax.chain(ACCUMULATE, ox.collect_statistics("update"))),
        (
            jax.jit,
            ox.stabilize_optimizer(
                ADAMW,
                accumulation_steps=2,
                loss_scale=1.0,
                freeze_mask=False,
                statistics=False,
            ),
        ),
    ],
    ids=["eager", "jit", "chain", "stabilized"],
)
def test_idle_call_does_not_add_zeros_to_parameters(wrap, tx):
    params = {"w": jnp.array([-0.0]), "count": jnp.array(3), "absent": None}
    grads = {"w": jnp.ones(1), "count": jnp.array(0), "absent": None}
    step = wrap(lambda *x: ox.apply_gradients(tx, *x, weight=2))
    params, state = step(grads, tx.init(params), params)
    assert np.signbit(params["w"])  # Adding 0.0 would turn -0.0 into 0.0.
    params, state = step(grads, state, params)
    assert params == {"w": pytest.approx(-0.1, rel=1e-4), "count": 3, "absent": None}


def test_type_error_in_optimizer_is_raised():
    tx = ox.accumulate(optax.contrib.reduce_on_plateau(), 1)
    with pytest.raises(TypeError, match="value"):
        ox.apply_gradients(tx, 1.0, tx.init(1.0), 1.0)


def test_lazy_rows_result_matches_update_and_apply_updates():
    tx, table = ox.lazy_rows(ADAMW), jnp.ones((5, 2))

    @jax.jit
    def run_both_steps(table):
        grads, state = ox.SparseRows([3, -1], jnp.ones((2, 2)), (5, 2)), tx.init(table)
        updates, _ = tx.update(grads, state, table)
        return ox.apply_gradients(tx, grads, state, table)[0], table + updates

    chex.assert_trees_all_close(*run_both_steps(table))


def test_step_is_differentiable():
    def train_one_window(rate):
        tx = ox.accumulate(optax.sgd(rate), 2)
        params, state = 1.0, tx.init(1.0)
        for grad in (1.0, 3.0):
            params, state = ox.apply_gradients(tx, grad, state, params)
        return params

    assert jax.jit(jax.grad(train_one_window))(0.1) == -2


@pytest.mark.parametrize(
    "tx",
    [
        ox.accumulate(optax.chain(ox.skip_spikes(SGD, 10.0)), 2),
        ox.skip_spikes(ox.accumulate(SGD, 2), 10.0),
        optax.MultiSteps(ox.skip_spikes(SGD, 10.0), 2),
        optax.apply_if_finite(ox.accumulate(SGD, 2), 5),
    ],
)
def test_parameters_moved_matches_actual_change(tx):
    params, state = jnp.zeros(()), tx.init(jnp.zeros(()))
    assert not ox.parameters_moved(state, max_consecutive_errors=5)
    step = jax.jit(lambda *x: ox.apply_gradients(tx, *x))
    for grad in [1.0, 1.0, 99.0, 99.0, 1.0, 1.0, 1.0, np.nan]:
        old, (params, state) = params, step(jnp.float32(grad), state, params)
        assert ox.parameters_moved(state, max_consecutive_errors=5) == (params != old)


def test_parameters_moved_is_true_without_wrapper():
    assert ox.parameters_moved(ADAMW.init(1.0))


@pytest.mark.parametrize(
    ("tx", "has_finding"),
    [
        (optax.chain(ox.accumulate(optax.identity(), 2), ADAMW), True),
        (optax.masked(optax.chain(optax.chain(ACCUMULATE), optax.ema(0.9)), True), True),
        (
            optax.chain(optax.scale_by_adam(), ACCUMULATE, ox.collect_statistics("update")),
            False,
        ),
    ],
)
def test_diagnose_finds_an_optimizer_after_accumulate(tx, has_finding):
    findings = ox.diagnose(run_updates(tx, [1.0])[1])
    assert [x.kind for x in findings] == ["chained_after_accumulate"] * has_finding


def test_only_misspelled_keywords_raise():
    state = ACCUMULATE.init(1.0)
    ACCUMULATE.update(1.0, state, 1.0, weight_decay=0.1, value_fn=abs, **{"height": 2})
    for misspelling in ("wieght", "Weight", "flushed"):
        with pytest.raises(ValueError, match=f"got {misspelling}=, but its argument is"):
            ACCUMULATE.update(1.0, state, 1.0, **{misspelling: 1})


@pytest.mark.optimized
def test_parameters_are_not_copied_when_the_update_changes_after_accumulate():
    tx, params = optax.chain(ACCUMULATE, optax.scale(0.5)), jnp.ones(2**16)
    step = jax.jit(lambda p, s, g: ox.apply_gradients(tx, g, s, p), donate_argnums=(0, 1))
    compiled = step.lower(params, tx.init(params), params).compile()
    actual, reference = (x.memory_analysis() for x in (compiled, compile_step(tx, params)))
    assert actual.temp_size_in_bytes <= reference.temp_size_in_bytes


@pytest.mark.optimized
def test_accumulate_needs_no_parameter_sized_temporary():
    tx = ox.accumulate(optax.chain(ox.clip_by_adaptive_norm(1.0), ADAMW), 2)
    params = jnp.ones(2**18)
    step = jax.jit(lambda p, s, g: ox.apply_gradients(tx, g, s, p), donate_argnums=(0, 1))
    compiled = step.lower(params, tx.init(params), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < params.nbytes / 4
