import functools
import re

import chex
import hypothesis
import hypothesis.extra.numpy as arrays
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.helpers import eager_and_jit
from tests.training.problem import (
    AUX_REDUCTION,
    PARAMS,
    TOKENS,
    assert_close,
    compute_mean_loss,
    create_tokens,
    differentiate_one_batch,
    set_mesh,
)

create_value_and_grad = functools.partial(
    ox.accumulated_value_and_grad,
    compute_mean_loss,
    weight=jnp.count_nonzero,
    has_aux=True,
    aux_reduction=AUX_REDUCTION,
)
compiled = jax.jit(create_value_and_grad())


@hypothesis.given(arrays.arrays(int, (4, 4), elements=st.integers(0, 6)).filter(np.any))
def test_equals_one_big_batch(lengths):
    assert_close(
        compiled(PARAMS, create_tokens(lengths)),
        differentiate_one_batch(PARAMS, create_tokens(lengths)),
    )


def test_equals_one_big_batch_without_jit():
    assert_close(
        create_value_and_grad()(PARAMS, TOKENS), differentiate_one_batch(PARAMS, TOKENS)
    )


def test_traced_steps_does_not_retrace():
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(create_value_and_grad(), 1))
    for steps in range(1, 6):
        first = np.where(np.arange(4)[:, None, None] < steps, TOKENS, 0)
        assert_close(
            step(PARAMS, TOKENS, steps=steps), differentiate_one_batch(PARAMS, first)
        )
    assert not any(map(np.any, jax.tree.leaves(step(PARAMS, TOKENS, steps=0))))


def test_padding_and_unused_micro_batches_are_not_computed():
    indices = []

    def record_index(x, index):
        jax.debug.callback(indices.append, index)
        return x

    value_and_grad = ox.accumulated_value_and_grad(record_index, weight=lambda x: x % 2)
    jax.jit(value_and_grad)(1.0, jnp.arange(8), steps=6)
    jax.effects_barrier()
    assert sorted(indices) == [1, 3, 5]


def test_default_weights_are_equal_and_shared_arguments_are_passed():
    value_and_grad = ox.accumulated_value_and_grad(
        lambda p, x, k, _, *, sign: sign * k * p * x.sum()
    )
    assert value_and_grad(2.0, jnp.array([[1, 1], [4, 0]]), 10, "static", sign=-1) == (
        -60,
        -30,
    )


def test_half_precision_is_summed_in_float32():
    value_and_grad = ox.accumulated_value_and_grad(lambda p, x: (p * x).sum())
    value, grad = jax.jit(value_and_grad)(
        jnp.ones((), "bfloat16"), jnp.ones(600, "bfloat16")
    )
    # A bfloat16 sum of the 600 ones would stop at 256, because 256 + 1 rounds to 256.
    assert (value, grad, grad.dtype) == (1, 1, jnp.float32)


def test_many_tokens_do_not_overflow_float16():
    value_and_grad = ox.accumulated_value_and_grad(jnp.multiply, weight=lambda x: 1e6)
    assert value_and_grad(jnp.float16(1), jnp.full(4, 60_000, "float16"))[1] == 60_000


@pytest.mark.parametrize(("x", "weight"), [(np.nan, 1), (np.inf, 1), (1, -1), (1, np.nan)])
def test_nonfinite_gradient_or_weight_is_skipped_by_the_optimizer(x, weight):
    value_and_grad = ox.accumulated_value_and_grad(
        lambda p, b: p * b[0], weight=lambda b: b[1]
    )
    _, grad = value_and_grad(1.0, jnp.array([[1.0, 1.0], [x, weight]]))
    tx = ox.skip_spikes(optax.sgd(1.0))
    params, state = ox.apply_gradients(tx, grad, tx.init(1.0), 1.0)
    assert (params, ox.metrics(state)["skip/nonfinite_steps"]) == (1, 1)


@eager_and_jit
def test_sparse_stays_sparse_through_the_window(wrap):
    def compute_gradient(params):
        result, grads = create_value_and_grad(sparse=True)(params, TOKENS)
        assert isinstance(grads["table"], ox.SparseRows)
        return result, ox.densify(grads)

    assert_close(wrap(compute_gradient)(PARAMS), differentiate_one_batch(PARAMS, TOKENS))


def test_nests_inside_accumulate_with_a_token_budget():
    tx = ox.accumulate(optax.sgd(1.0), ox.by_weight(20))
    params, state = PARAMS, tx.init(PARAMS)
    # The first half of `TOKENS` has 16 tokens and the second half has 10. `by_weight(20)`
    # therefore updates the parameters only once, after the second half.
    for half in np.split(TOKENS, 2):
        (value, aux), grads = compiled(params, half)
        extras = {"weight": aux["tokens"], "value": value}
        params, state = ox.apply_gradients(tx, grads, state, params, **extras)
    (value, _), grads = differentiate_one_batch(PARAMS, TOKENS)
    assert_close(params, optax.tree.sub(PARAMS, grads))
    assert_close(ox.metrics(state)["accumulate/value"], value)


def test_works_under_vmap():
    both = np.stack([TOKENS, create_tokens(np.full((4, 4), 3))])
    expected = jax.vmap(differentiate_one_batch, (None, 0))(PARAMS, both)
    assert_close(jax.vmap(compiled, (None, 0))(PARAMS, both), expected)


def test_split_batch_interleaves_examples():
    batch = {"x": np.arange(12).reshape(6, 2), "y": np.arange(6)}
    for index in range(3):
        part = jax.tree.map(lambda x: x[index], ox.split_batch(batch, 3))  # noqa: B023
        np.testing.assert_equal(
            jax.device_get(part), {k: x[index::3] for k, x in batch.items()}
        )


@eager_and_jit
@pytest.mark.parametrize("data_axis", [None, "data"])
def test_each_aux_reduction_equals_the_batch_result(wrap, data_axis):
    def compute_loss(scale, x):
        aux = {
            "sum": (jnp.float32(x).sum(), (x > 0).sum(), (x > 8).any()),
            "max": (jnp.float32(x).max(), x.max(), (x > 8).any()),
            "min": (jnp.bfloat16(x).min(), x.min(), (x < 9).all()),
            "mean": jnp.int32(x.sum()) * 2 // len(x),
            "concat": x,
        }
        return scale * x.mean(), aux

    values = jnp.array([2, 1, 9, 2, 1, 3, 1, 1])
    value_and_grad = ox.accumulated_value_and_grad(
        compute_loss,
        has_aux=True,
        aux_reduction={name: name for name in ["sum", "max", "min", "mean", "concat"]},
        data_axis=data_axis,
    )
    with set_mesh(data=min(2, jax.device_count())):
        (_, aux), _ = wrap(value_and_grad)(1.0, ox.split_batch(values, 4))
    expected = {"sum": (20, 8, 1), "max": (9, 9, True), "min": (1, 1, False), "mean": 5}
    np.testing.assert_equal(jax.device_get(aux), {**expected, "concat": np.array(values)})


def test_a_micro_batch_of_weight_zero_is_left_out_of_a_maximum():
    value_and_grad = ox.accumulated_value_and_grad(
        lambda scale, x: (scale * x, x), weight=jnp.abs, has_aux=True, aux_reduction="max"
    )
    assert value_and_grad(1.0, jnp.array([-3.0, 0.0, -2.0]))[0][1] == -2


def run_with_state(function):
    return ox.accumulated_value_and_grad(function, has_state=True)(1.0, jnp.ones(2), 0)


MISTAKES = {
    "count must divide the batch's 6": lambda: ox.split_batch(jnp.ones(6), 4),
    "a leading axis of one size": lambda: ox.split_batch([jnp.ones(4), jnp.ones(2)], 2),
    "only 4 micro-batches": lambda: create_value_and_grad()(PARAMS, TOKENS, steps=5),
    "weight must be a function": lambda: create_value_and_grad(weight=3),
    "weight must be a scalar": lambda: create_value_and_grad(weight=jnp.sign)(
        PARAMS, TOKENS
    ),
    "has_aux=True": lambda: create_value_and_grad(has_aux=False)(PARAMS, TOKENS),
    "needs aux_reduction": lambda: create_value_and_grad(aux_reduction=None),
    "aux_reduction must be one of": lambda: create_value_and_grad(aux_reduction="median"),
    "aux_reduction has no entry for 'tokens'": lambda: create_value_and_grad(
        aux_reduction={"mean_logit": "mean"}
    )(PARAMS, TOKENS),
    "jax.set_mesh": lambda: create_value_and_grad(data_axis="data")(PARAMS, TOKENS),
    "must return (loss, state)": lambda: run_with_state(lambda p, x, state: p),
    "keep the structure": lambda: run_with_state(lambda p, x, state: (p, [state])),
    "an integer in its state into a float": lambda: run_with_state(
        lambda p, x, n: (p, n + x)
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_invalid_arguments_raise(message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        MISTAKES[message]()
