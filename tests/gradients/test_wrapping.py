"""Tests how `accumulate`, `skip_spikes` and `lazy_rows` call their inner optimizer."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.helpers import eager_and_jit, record_extra_args, run_updates

CONDITIONAL = {"accumulate": lambda tx: ox.accumulate(tx, 1), "skip": ox.skip_spikes}
WRAPPERS = {**CONDITIONAL, "lazy_rows": ox.lazy_rows}
conditional_wrappers = pytest.mark.parametrize(
    "wrapper", CONDITIONAL.values(), ids=CONDITIONAL
)
all_wrappers = pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)

SAM = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01))


@all_wrappers
@pytest.mark.parametrize("params", [jnp.ones(2), None], ids=["params", "no_params"])
def test_update_from_float16_gradient_does_not_underflow(wrapper, params):
    tx = wrapper(optax.sgd(1e-4))
    updates, _ = tx.update(jnp.full(2, 1e-4, jnp.float16), tx.init(jnp.ones(2)), params)
    np.testing.assert_allclose(updates, -1e-8, rtol=1e-3)


@all_wrappers
def test_float8_parameter_gets_float8_update(wrapper):
    grad = jnp.array([2, 4], jnp.float8_e4m3fn)
    (update,), _ = run_updates(wrapper(optax.sgd(0.5)), [grad])
    assert (update.dtype, update.tolist()) == (grad.dtype, [-1, -2])


@all_wrappers
def test_state_that_would_be_truncated_raises(wrapper):
    mean = optax.GradientTransformation(
        lambda _: 0, lambda grad, mean, _: (grad, 0.9 * mean + 0.1)
    )
    with pytest.raises(ValueError, match=r"inner turned an integer .* such as 0\.0"):
        run_updates(wrapper(mean), [jnp.ones(2)])


@pytest.mark.parametrize(
    "tx",
    [
        ox.accumulate(SAM, 1),
        ox.skip_spikes(SAM),
        # `optax.chain` hides the `update` signature of the SAM optimizer, so `accumulate`
        # must recognize SAM by its state.
        ox.accumulate(optax.chain(optax.identity(), SAM), 1),
        ox.skip_spikes(optax.chain(ox.accumulate(optax.chain(SAM), 1))),
    ],
    ids=["accumulate", "skip", "chain", "nested"],
)
def test_sam_does_not_receive_library_arguments(tx):
    grads = [1.0, 2.0, 1.5]
    actual, _ = run_updates(tx, grads, weight=[3] * 3, value=[1.0] * 3, flush=[True] * 3)
    np.testing.assert_allclose(actual, run_updates(SAM, grads)[0])


@all_wrappers
def test_inner_receives_only_library_arguments_in_its_signature(wrapper):
    def update(grads, state, params=None, *, value):
        return grads * value, state

    tx = wrapper(optax.GradientTransformationExtraArgs(optax.identity().init, update))
    grads = jnp.ones(2)
    updates, _ = tx.update(grads, tx.init(grads), weight=2, value=3.0)
    assert updates.tolist() == [3, 3]


def test_type_error_in_inner_is_not_retried_without_weight():
    def update(grads, state, params=None, **extra_args):
        if "weight" in extra_args:
            raise TypeError("'weight' has the wrong dtype")
        return grads, state

    inner = optax.GradientTransformationExtraArgs(optax.identity().init, update)
    with pytest.raises(TypeError, match="wrong dtype"):
        run_updates(ox.accumulate(inner, 1), [1.0], weight=[3])


@pytest.mark.parametrize(
    "reader",
    [
        ox.accumulate(optax.sgd(1), 1),
        optax.inject_hyperparams(optax.sgd)(ox.on_weight(ox.linear(1.0, 0.0, 10))),
    ],
    ids=["accumulate", "on_weight"],
)
def test_weight_rejected_by_one_part_and_needed_by_another_raises(reader):
    with pytest.raises(ValueError, match=r"weight=.* skip_spikes\(part, jnp.inf\)"):
        run_updates(ox.skip_spikes(optax.chain(reader, SAM)), [1.0], weight=[3])


def test_wrapping_sam_lets_weight_reach_the_other_parts():
    sam = ox.skip_spikes(SAM, jnp.inf, name="sam")
    tx = ox.skip_spikes(optax.chain(ox.accumulate(optax.sgd(1), 1), sam))
    _, state = run_updates(tx, [1.0], weight=[3])
    assert ox.accumulation_status(state).total_weight == 3


def test_line_search_receives_weight_if_value_fn_takes_it():
    def loss_fn(params, weight):
        return weight * params**2

    line_search = optax.scale_by_backtracking_linesearch(5, store_grad=True)
    tx = ox.accumulate(optax.chain(optax.sgd(0.1), line_search), 1)
    params = jnp.float32(1)
    extra_args = {
        "value": 3.0,
        "grad": 6.0,
        "value_fn": loss_fn,
        "weight": 3,
        "flush": True,
    }
    _, state = jax.jit(lambda x: tx.update(6 * x, tx.init(x), x, **extra_args))(params)
    assert optax.tree.get(state, "value") == pytest.approx(3 * 0.4**2)


def test_optax_tree_get_finds_fields_of_inner_state():
    inner = optax.chain(
        ox.collect_statistics(),
        ox.clip_by_adaptive_norm(),
        optax.inject_hyperparams(optax.adam)(0.1),
        optax.contrib.reduce_on_plateau(),
    )
    state = ox.accumulate(ox.skip_spikes(inner), 2).init(jnp.ones(2))
    for name in ("scale", "best_value", "avg_value", "learning_rate", "mu"):
        assert optax.tree.get(state, name) is not None


@pytest.mark.parametrize(
    "wrapper", [*CONDITIONAL.values(), None], ids=[*CONDITIONAL, "chain"]
)
def test_lbfgs_converges_after_statistics(wrapper):
    def loss_fn(params):
        return jnp.sum(jnp.array([1.0, 3.0]) * (params - 1) ** 2)

    tx = optax.chain(ox.collect_statistics(), optax.lbfgs())
    tx, extras = (wrapper(tx), {"weight": 5}) if wrapper else (tx, {})

    def run_step(carry, _):
        params, state = carry
        value, grad = optax.value_and_grad_from_state(loss_fn)(params, state=state)
        updates, state = tx.update(
            grad, state, params, value=value, grad=grad, value_fn=loss_fn, **extras
        )
        return (params + updates, state), ox.metrics(state)["grad/norm"]

    (params, _), norms = jax.lax.scan(
        run_step, (jnp.zeros(2), tx.init(jnp.zeros(2))), length=6
    )
    np.testing.assert_allclose([*params, norms[0]], [1, 1, 40**0.5], rtol=1e-3)


@conditional_wrappers
def test_nonfinite_value_does_not_skip_step_by_default(wrapper):
    tx = optax.chain(optax.sgd(1.0), optax.contrib.reduce_on_plateau(patience=99))
    values = [np.inf] * 3 + [2.0] * 40 + [2.1] * 7
    assert run_updates(wrapper(tx), [1.0] * 50, value=values)[0] == [-1] * 50


@eager_and_jit
@pytest.mark.parametrize(("reduction", "factor"), [("mean", 1), ("sum", 8)])
def test_value_and_gradient_use_same_reduction(wrap, reduction, factor):
    tx = ox.accumulate(record_extra_args("value", "grad"), 3, reduction=reduction)
    grads, values = [1.0, 2.0, 4.0], [2.0, np.nan, 6.0]
    _, state = run_updates(tx, grads, wrap, value=values, grad=grads, weight=[1, 4, 3])
    chex.assert_trees_all_close(
        state["accumulate"].inner_state, {"value": 5 * factor, "grad": 21 / 8 * factor}
    )
    assert ox.metrics(state)["accumulate/value"] == 5


def test_value_threshold_skips_window_without_finite_value():
    tx = ox.accumulate(ox.skip_spikes(optax.identity(), value_threshold=np.inf), 2)
    updates, _ = run_updates(tx, [1.0] * 4, value=[np.nan, np.inf, 1.0, np.nan])
    assert updates == [0, 0, 0, 1]


def test_map_params_accepts_specs_for_integer_and_empty_parameters():
    params = {"w": jnp.ones(2), "index": jnp.arange(2), "empty": jnp.ones((0, 2))}
    specs = {"w": jax.P("x"), "index": jax.P(), "empty": jax.P(None, "x")}
    tx = ox.accumulate(optax.adam(0.1), 2)
    mapped = optax.tree.map_params(tx, lambda _, spec: spec, tx.init(params), specs)
    assert mapped["accumulate"].accumulator == specs


def test_parameter_class_needs_no_equality_method():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(eq=False)
    class Layer:
        kernel: jax.Array

    tx, params = ox.accumulate(optax.sgd(1.0), 1), Layer(jnp.ones(2))
    updates, _ = tx.update(params, tx.init(params), params)
    assert updates.kernel.tolist() == [-1, -1]
