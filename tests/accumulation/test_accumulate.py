import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optax_ext as ox
from tests.helpers import (
    compile_step,
    create_random_tree,
    eager_and_jit,
    record_extra_args,
    run_updates,
    scan_updates,
)

IDENTITY = optax.identity()


@pytest.mark.parametrize("inner", [optax.sgd(0.1), optax.adamw(0.01)], ids=["sgd", "adamw"])
def test_uneven_micro_batches_match_one_large_batch(inner):
    def loss_fn(params, x):
        return jnp.mean(jnp.tanh(x @ params["layer"]["kernel"] + params["gain"]) ** 2)

    @functools.partial(jax.jit, static_argnums=0)
    def run_step(tx, params, state, x):
        grads = jax.grad(loss_fn)(params, x)
        updates, state = tx.update(grads, state, params, weight=len(x))
        return optax.apply_updates(params, updates), state

    tx = ox.accumulate(inner, 4)
    actual = expected = create_random_tree(0)
    state, reference_state = tx.init(actual), inner.init(expected)
    for batch in np.random.default_rng(0).standard_normal((10, 111, 4), np.float32):
        expected, reference_state = run_step(inner, expected, reference_state, batch)
        for micro_batch in np.split(batch, [1, 11, 100]):
            actual, state = run_step(tx, actual, state, micro_batch)
    chex.assert_trees_all_close(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("wrap", "reduction", "steps"),
    [
        (jax.jit, "mean", 1),
        (jax.jit, "sum", 3),
        (jax.jit, "mean", lambda step: step + 1),
        (lambda fn: fn, "mean", 3),
        (lambda fn: fn, "sum", lambda step: step + 1),
    ],
    ids=["one", "sum", "schedule", "eager", "eager_sum_schedule"],
)
def test_equal_weights_match_multisteps(wrap, reduction, steps):
    grads, inner = [create_random_tree(seed) for seed in range(10)], optax.adamw(0.1)
    actual, _ = run_updates(ox.accumulate(inner, steps, reduction=reduction), grads, wrap)
    expected, _ = run_updates(optax.MultiSteps(inner, steps, reduction == "mean"), grads)
    chex.assert_trees_all_close(actual, expected, atol=2e-6)


_TX_BY_REDUCTION = {
    name: ox.accumulate(IDENTITY, 3, reduction=name) for name in ("mean", "sum")
}
# Generates the gradient, the `weight` and the `flush` argument of one call of `update`.
_CALLS = st.tuples(
    st.sampled_from([1.0, 2.5, 0.0, 1e30, np.nan, np.inf]),
    st.sampled_from([1.0, 7.0, 0.25, 0.0, -1.0, np.nan, np.inf]),
    st.sampled_from([False, False, False, True]),
)


@given(st.lists(_CALLS, min_size=10, max_size=30), st.sampled_from(["mean", "sum"]))
def test_random_calls_match_python_reference(calls, reduction):
    grads, weights, flushes = zip(*calls, strict=True)
    actual, state = run_updates(
        _TX_BY_REDUCTION[reduction], grads, weight=weights, flush=flushes
    )

    expected, window, total_weight, steps, dropped_count = [], [], 0, 0, 0
    for grad, weight, flush in calls:
        is_valid = np.isfinite([grad, weight]).all() and weight > 0
        dropped_count += not is_valid and weight != 0
        total_weight += weight if is_valid else 0
        window.append((grad * weight, weight) if is_valid else (0, 0))
        total, weight_sum = np.sum(window, axis=0)
        has_updated = (flush or len(window) == 3) and weight_sum > 0
        expected.append(
            (total / weight_sum if reduction == "mean" else total) if has_updated else 0
        )
        steps += has_updated
        window = [] if flush or len(window) == 3 else window
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    status = ox.accumulation_status(state)
    assert status[:3] == (steps, len(window), 3)
    assert (status.has_updated, status.total_weight) == (has_updated, total_weight)
    assert status.progress == pytest.approx(len(window) / 3)
    assert ox.metrics(state)["accumulate/nonfinite_steps"] == dropped_count


@eager_and_jit
@pytest.mark.parametrize(
    ("steps", "grads", "extras", "expected"),
    [
        (2, [np.nan, 2.0, 4.0, 6.0], {}, [0, 2, 0, 5]),
        (2, [1.0, 3.0], {"weight": [10, 100]}, [0, 310 / 110]),
        (4, [1.0] * 4 + [2.0, 4.0], {"flush": [False] * 5 + [True]}, [0, 0, 0, 1, 0, 3]),
        (np.int64(2), [1.0, 3.0], {}, [0, 2]),
        (2, [1e35, 3e35], {"weight": [1e9, 1e9]}, [0, 2e35]),
        (2, [1.0, 3.0], {"value": [np.nan, 1.0]}, [0, 2]),
    ],
)
def test_known_sequences_give_expected_updates(wrap, steps, grads, extras, expected):
    actual, _ = run_updates(ox.accumulate(IDENTITY, steps), grads, wrap, **extras)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@eager_and_jit
def test_float16_sum_reaches_inner_without_overflow(wrap):
    tx = ox.accumulate(optax.clip_by_global_norm(1.0), 2, reduction="sum")
    assert run_updates(tx, [jnp.float16(40000)] * 2, wrap)[0] == [0, 1]


def test_resuming_with_smaller_target_closes_window_immediately():
    _, state = run_updates(ox.accumulate(IDENTITY, 8), [1.0] * 5)
    for steps in (2, ox.by_rules(2)):
        (update,), _ = run_updates(ox.accumulate(IDENTITY, steps), [7.0], state=state)
        assert update == pytest.approx(2)


@eager_and_jit
def test_inner_runs_only_when_a_window_with_weight_closes(wrap):
    calls = []
    spy = optax.stateless(lambda g, _: jax.debug.callback(calls.append, g) or g)
    run_updates(
        ox.accumulate(spy, 2), [1.0, 3.0, 5.0, 7.0, 9.0], wrap, weight=[1, 1, 0, 0, 1]
    )
    jax.effects_barrier()
    assert calls == [2]


@eager_and_jit
def test_extra_arguments_reach_inner(wrap):
    tx = ox.accumulate(record_extra_args("weight", "value", "other"), 3)
    extras = {"weight": [1, 0, 3], "value": [2.0, np.nan, 6.0], "other": [7.0, 8.0, 9.0]}
    _, state = run_updates(tx, [1.0] * 3, wrap, **extras)
    assert state["accumulate"].inner_state == {"weight": 4, "value": 5, "other": 9}


def test_nan_update_does_not_leak_into_the_next_window():
    updates, _ = run_updates(
        ox.accumulate(optax.stateless(lambda g, _: jnp.sqrt(g)), 2), [-1.0, -1.0, 4.0, 4.0]
    )
    np.testing.assert_array_equal(updates, [0, np.nan, 0, 2])


def test_low_precision_accumulator_does_not_round_the_update():
    tx = ox.accumulate(optax.scale(1 / 3), 2, accumulator_dtype=jnp.bfloat16)
    updates, state = run_updates(tx, [1.0, 3.0])
    assert state["accumulate"].accumulator.dtype == jnp.bfloat16
    assert updates[1] == pytest.approx(2 / 3, rel=1e-6)


def test_half_precision_parameters_get_float32_moments():
    grads = [jnp.full(2, 1e-3, jnp.float16)] * 20
    updates, _ = run_updates(ox.accumulate(optax.adam(1.0), 1), grads)
    np.testing.assert_allclose(updates[-1], -1, rtol=1e-3)


def test_weight_is_counted_exactly_at_1e14():
    tx = ox.accumulate(IDENTITY, 2)
    weights = np.array([2.0**46, 2.0**45] + [12345.0] * 1000, np.float32)
    _, _, state = scan_updates(tx, np.ones(len(weights)), weight=weights)
    assert sum(map(float, state["accumulate"].weight_before)) == weights.sum(
        dtype=np.float64
    )


@pytest.mark.parametrize(
    "differentiate",
    [
        jax.grad,
        jax.jacfwd,
        lambda f: jax.grad(jax.jit(f)),
        lambda f: jax.jit(jax.grad(jax.grad(jax.checkpoint(f)))),
        lambda f: lambda x: jax.vmap(jax.grad(f))(jnp.array([x, 2 * x])),
        lambda f: jax.grad(lambda x: jax.vmap(f)(jnp.array([x, 2 * x])).sum()),
    ],
)
def test_meta_gradients_match_multisteps(differentiate):
    def compute_final_loss(wrapper, learning_rate):
        tx = wrapper(
            optax.chain(optax.clip_by_global_norm(3.0), optax.sgd(learning_rate, 0.5)), 2
        )

        def run_step(carry, target):
            params, state = carry
            updates, state = tx.update(params - target, state, params)
            return (params + updates, state), None

        start = jnp.array([1.0, -2.0])
        (params, _), _ = jax.lax.scan(run_step, (start, tx.init(start)), jnp.arange(7.0))
        return params @ params

    actual, expected = (
        differentiate(functools.partial(compute_final_loss, wrapper))(0.1)
        for wrapper in (ox.accumulate, optax.MultiSteps)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_vmap_over_windows_that_close_at_different_times():
    def compute_updates(steps):
        return jnp.stack(run_updates(ox.accumulate(IDENTITY, steps), [1.0, 2.0, 6.0])[0])

    expected = [[1, 2, 6], [0, 1.5, 0], [0, 0, 3]]
    np.testing.assert_allclose(
        jax.vmap(compute_updates)(jnp.array([1, 2, 3])), expected, rtol=1e-6
    )


@pytest.mark.optimized
def test_compiled_step_has_no_parameter_sized_copy_or_temporary():
    params = [jnp.ones((256, 256)) for _ in range(8)]
    tx = ox.accumulate(optax.chain(ox.clip_by_adaptive_norm(), optax.adamw(1e-3)), 8)
    compiled = compile_step(tx, params)
    assert compiled.memory_analysis().temp_size_in_bytes < params[0].nbytes
    assert "f32[256,256]{1,0} copy(" not in compiled.as_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 0}, "steps .* 0"),
        ({"steps": 2.5}, "steps .* 2.5"),
        ({"steps": True}, "steps .* True"),
        ({"inner": 4, "steps": IDENTITY}, "inner .* 4"),
        ({"reduction": "avg"}, "reduction .* 'avg'"),
        ({"accumulator_dtype": "int8"}, "accumulator_dtype .* 'int8'"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        ox.accumulate(**{"inner": IDENTITY, "steps": 2, **arguments})


@pytest.mark.parametrize(
    ("grads", "extras", "message"),
    [
        ({"w": jnp.ones(1)}, {}, r"\['w'\] has shape \(1,\)"),
        ({"v": jnp.ones(2)}, {}, "structure of the parameters"),
        ({"w": jnp.ones(2)}, {"weight": jnp.ones(3)}, "weight must be a scalar"),
    ],
)
def test_invalid_update_calls_raise(grads, extras, message):
    tx = ox.accumulate(IDENTITY, 2)
    with pytest.raises(ValueError, match=message):
        tx.update(grads, tx.init({"w": jnp.ones(2)}), **extras)


@pytest.mark.parametrize(("dtype", "grad"), [("float16", 4e4), ("float32", 3e38)])
def test_sum_outside_accumulator_range_is_clamped(dtype, grad):
    tx = ox.accumulate(IDENTITY, 2, reduction="sum", accumulator_dtype=dtype)
    updates, _ = run_updates(tx, [grad, grad, 1.0, 1.0])
    assert updates == [0, float(jnp.finfo(dtype).max), 0, 2]


def test_flush_reaches_nested_accumulate():
    tx = ox.accumulate(ox.accumulate(IDENTITY, 4, name="inner"), 2)
    flush = [False, False, True]
    updates, _ = run_updates(tx, [1.0, 1.0, 4.0], flush=flush, weight=[1, 1, 1])
    assert updates == [0, 0, 2]


@pytest.mark.optimized
def test_statistics_inside_do_not_copy_the_accumulator():
    inner = optax.chain(
        ox.collect_statistics(), ox.clip_by_adaptive_norm(), optax.adamw(0.1)
    )
    params = jax.device_put([jnp.ones((512, 512))] * 3, jax.devices("cpu")[0])
    memory = compile_step(ox.accumulate(inner, 8), params).memory_analysis()
    assert memory.temp_size_in_bytes < params[0].nbytes / 4


@pytest.mark.parametrize("missing", [None, {"kernel": None}, {"kernel": np.ones(1, int)}])
def test_missing_gradient_raises(missing):
    tx, params = ox.accumulate(optax.sgd(1.0), 2), {"head": {"kernel": jnp.ones(1)}}
    with pytest.raises(ValueError, match=r"'head'.*Pass zeros"):
        tx.update({"head": missing}, tx.init(params))
