import math
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import optax_ext as ox
from tests.sparse.helpers import (
    ROW_COUNT,
    USED_ROW_COUNT,
    create_batches,
    create_params,
    densify_rows,
    run_training,
)

OPTIMIZERS = {
    "sgd": optax.sgd(0.1),
    "momentum": optax.sgd(0.1, momentum=0.9, nesterov=True),
    "adagrad": optax.adagrad(0.1),
    "adam": optax.adam(optax.linear_schedule(0.1, 0.01, 10)),
    "adamw": optax.inject_hyperparams(optax.adamw)(0.1, weight_decay=0.1),
    "rmsprop": optax.rmsprop(0.1, centered=True, momentum=0.5),
    "lion": optax.lion(0.1),
    "rowwise_adagrad": ox.rowwise_adagrad(0.1),
    "partitioned": optax.partition(
        {"table": optax.adagrad(0.1), "bias": optax.lamb(0.1)},
        {"table": "table", "bias": "bias"},
    ),
}


def assert_close(actual, expected):
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["sgd", "adagrad", "rowwise_adagrad", "partitioned"])
def test_result_matches_dense_optimizer(name):
    tx, data = OPTIMIZERS[name], create_batches(200)
    params, state = run_training(ox.lazy_rows(tx), data)
    assert_close((params, state.inner_state), run_training(tx, data, sparse=False))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_untouched_rows_are_unchanged_and_touched_rows_match_dense_optimizer(name):
    tx = OPTIMIZERS[name]
    data = [(np.array([2, 0, 2, 1, -1, 0]), *rest) for _, *rest in create_batches(4)]
    before = create_params(), tx.init(create_params())
    lazy = run_training(ox.lazy_rows(tx), data)
    for old, new, dense in zip(
        *map(jax.tree.leaves, (before, lazy, run_training(tx, data, False))), strict=True
    ):
        if new.shape[:1] == (ROW_COUNT,):
            assert np.asarray(new)[3:].tobytes() == np.asarray(old)[3:].tobytes()
            new, dense = np.asarray(new)[:3], np.asarray(dense)[:3]
        assert_close(new, dense)


def compute_lazy_adam(table, windows):
    """Returns `table` after Adam steps in float64 that skip rows with a zero gradient.

    Each element of `windows` is a list of batches, whose mean gradient is used for one
    step.
    """
    table, first_moment, second_moment = (
        np.array(table, float),
        *np.zeros((2, *table.shape)),
    )
    for step, window in enumerate(windows, 1):
        grad = np.mean([densify_rows(i, x, len(table)) for i, x, _ in window], 0)
        rows = grad.any(1)
        grad = grad[rows]
        first_moment[rows] = 0.9 * first_moment[rows] + 0.1 * grad
        second_moment[rows] = 0.999 * second_moment[rows] + 0.001 * grad**2
        denominator = np.sqrt(second_moment[rows] / (1 - 0.999**step)) + 1e-3
        table[rows] -= 0.1 * first_moment[rows] / (1 - 0.9**step) / denominator
    return table


LAZY_ADAM = ox.lazy_rows(optax.adam(0.1, eps=1e-3))


@pytest.mark.parametrize(
    ("wrap", "window", "sparse"),
    [
        (jax.jit, None, True),
        (jax.jit, None, False),
        (jax.jit, 3, True),
        (jax.jit, 3, False),
        (lambda fn: fn, None, False),
        (lambda fn: fn, 3, True),
    ],
)
def test_lazy_adam_matches_numpy_reference(wrap, window, sparse):
    data = create_batches(9, size=2)
    # Set the gradient rows of batch 4 to zero. `lazy_rows` must not update such rows.
    data[4][1][:] = -0.0
    tx = ox.accumulate(LAZY_ADAM, window) if window else LAZY_ADAM
    windows = [data[i : i + (window or 1)] for i in range(0, 9, window or 1)]
    assert_close(
        run_training(tx, data, sparse, wrap)[0]["table"],
        compute_lazy_adam(create_params()["table"], windows),
    )


@pytest.mark.parametrize("window", [1, 2])
def test_chunked_lazy_adam_matches_numpy_reference(window):
    params, data = create_params(30_001, 32), create_batches(4, 21_001, 29_000, 32)
    tx = ox.accumulate(LAZY_ADAM, window) if window > 1 else LAZY_ADAM
    windows = [data[i : i + window] for i in range(0, 4, window)]
    result, _ = run_training(tx, data, params=params)
    assert_close(result["table"], compute_lazy_adam(params["table"], windows))
    assert_close(result["bias"], run_training(tx, data, False, params=params)[0]["bias"])


def test_tables_of_different_sizes_are_updated_in_one_chunk_loop():
    params = {"a": jnp.ones((50_000, 16)), "b": jnp.ones(70), "c": jnp.ones((9000, 2, 3))}
    ids = np.random.default_rng(0).integers(0, 10**6, 40_000)

    def loss_fn(p):
        return sum((x[ids[: 2 * len(x)] % len(x)] ** 2).sum() for x in p.values())

    def run_step(differentiate, tx):
        updates, state = tx.update(differentiate(loss_fn)(params)[1], tx.init(params))
        return optax.apply_updates(params, updates), jax.tree.leaves(state)

    step, tx = jax.jit(run_step, static_argnums=(0, 1)), optax.adagrad(0.1)
    assert_close(
        step(ox.sparse_value_and_grad, ox.lazy_rows(tx)), step(jax.value_and_grad, tx)
    )


@pytest.mark.parametrize("scale", [1, 1e-5, 1e-8])
def test_rowwise_adagrad_matches_numpy_reference(scale):
    data = create_batches(20)
    table, sums = np.array(create_params()["table"], float), np.zeros((ROW_COUNT, 1))
    for indices, rows, _ in data:
        rows *= scale
        grad = densify_rows(indices, rows)
        sums += (grad**2).mean(1, keepdims=True)
        table -= 0.1 * grad / (np.sqrt(sums) + 1e-8)
    params, state = run_training(ox.rowwise_adagrad(0.1), data)
    assert_close(params["table"], table)
    assert_close(
        params["bias"], run_training(optax.adagrad(0.1, 0, 0), data, False)[0]["bias"]
    )
    assert sorted(x.shape for x in jax.tree.leaves(state)) == [(3,), (ROW_COUNT,)]


def map_leaves(function):
    return optax.stateless_with_tree_map(lambda grad, _: function(grad))


def scale_by_row_count(factor):
    return map_leaves(lambda x: x * factor(x.shape[0]))


@pytest.mark.parametrize(
    "inner",
    [
        optax.adafactor(0.1),
        optax.adafactor(0.1, min_dim_size_to_factor=2),
        optax.lamb(0.1),
        optax.sm3(0.1),
        optax.novograd(0.1),
        optax.scale_by_lbfgs(),
        optax.contrib.muon(0.1),
        optax.clip_by_global_norm(1.0),
        optax.add_noise(0.1, 0.5, 0),
        optax.MultiSteps(optax.sgd(0.1), 2),
        optax.apply_if_finite(optax.sgd(0.1), 2),
        map_leaves(lambda x: x.cumsum(0)),
        map_leaves(lambda x: x * jnp.einsum("...,...->", x, x)),
        map_leaves(
            lambda x: lax.scan(
                lambda total, row: (total + row,) * 2, jnp.zeros(x.shape[1:]), x
            )[1]
        ),
        map_leaves(
            lambda x: lax.reduce_window(
                x, 0.0, lax.add, (3, 1)[: x.ndim], (1,) * x.ndim, "SAME"
            )
        ),
        map_leaves(lambda x: lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0)][: x.ndim])),
        map_leaves(lambda x: x.T.reshape(x.shape)),
        scale_by_row_count(lambda n: 1 / n),
        scale_by_row_count(math.sqrt),
        optax.adamw(0.1, mask=lambda p: jax.tree.map(lambda x: x.shape[0] != ROW_COUNT, p)),
        optax.adaptive_grad_clip(0.1),
        ox.clip_by_adaptive_norm(),
        ox.collect_statistics(),
        ox.accumulate(optax.sgd(0.1), 2),
    ],
)
def test_optimizer_that_is_not_row_wise_raises(inner):
    with pytest.raises(
        ValueError, match=r"lazy_rows needs .*(each row independently|row-wise)"
    ):
        run_training(ox.lazy_rows(inner), create_batches(1))


def list_element_wise_functions():
    """Yields `(name, function)` for each element-wise `jnp` function.

    Each function is wrapped so that its only argument is one float array.
    """
    names = [
        name
        for name, function in vars(np).items()
        if isinstance(function, np.ufunc) and not function.signature and hasattr(jnp, name)
    ]
    for name in [*names, "angle", "clip", "i0", "nan_to_num", "round", "sinc"]:
        # In NumPy's type codes, "f" is float32 and "i" is int32.
        signatures = getattr(getattr(np, name), "types", [])
        inputs = [signature.partition("->")[0] for signature in signatures]
        candidates = [x for x in ("f", "ff", "fi", "i", "ii") if x in inputs]
        type_codes = (
            candidates[0] if candidates else "f" * getattr(getattr(np, name), "nin", 1)
        )

        def apply_function(x, name=name, type_codes=type_codes):
            outputs = getattr(jnp, name)(*(x.astype(code) for code in type_codes))
            return sum(output.astype(x.dtype) for output in jax.tree.leaves(outputs))

        yield name, apply_function


def trace_lazy_rows(function):
    """Traces an update of `lazy_rows` around a transformation that applies `function`.

    Raises ValueError if `lazy_rows` cannot apply `function` to each row independently.
    """
    tx = ox.lazy_rows(map_leaves(function))
    table = jax.ShapeDtypeStruct((ROW_COUNT, 3), jnp.float32)
    jax.eval_shape(lambda grad: tx.update(grad, tx.init(grad)), table)


@pytest.mark.slow
def test_every_element_wise_jnp_function_is_accepted():
    functions, errors = dict(list_element_wise_functions()), {}
    assert {"log2", "sinc", "ldexp", "bitwise_count"} <= set(functions)
    for name, function in functions.items():
        try:
            trace_lazy_rows(function)
        except ValueError as error:
            errors[name] = str(error)
    # `gcd` and `lcm` loop until all elements have converged. That loop condition depends on
    # all rows, so `lazy_rows` may reject them.
    assert set(errors) <= {"gcd", "lcm"}, errors


@pytest.mark.parametrize("sparse", [True, False])
def test_log2_sinc_and_ldexp_give_numpy_result(sparse):
    def transform_gradient(module, x):
        return module.ldexp(module.log2(1 + x**2) * module.sinc(x), 2)

    tx, data = (
        ox.lazy_rows(map_leaves(lambda x: transform_gradient(jnp, x))),
        create_batches(1),
    )
    expected = create_params()["table"] + transform_gradient(np, densify_rows(*data[0][:2]))
    assert_close(run_training(tx, data, sparse)[0]["table"], expected)


@jax.custom_vjp
def copy_with_custom_vjp(x):
    return x


copy_with_custom_vjp.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))

# `lazy_rows` recognizes primitives by name, so these cases fail if JAX renames one.
ROW_WISE_FUNCTIONS = {
    "checkpoint": jax.checkpoint(lambda x: checkpoint_name(x, "rows")),
    "cond": lambda x: lax.cond(jnp.ones(()) > 0, jnp.sin, jnp.cos, x),
    "loops": lambda x: lax.fori_loop(
        0, jnp.int32(2) + 1, lambda _, y: y * 2, jnp.polyval(jnp.ones(3), x)
    ),
    "custom_derivatives": lambda x: copy_with_custom_vjp(jax.nn.relu(x)),
    "identities": lambda x: lax.stop_gradient(lax.optimization_barrier(jax.device_put(x))),
    "rounding": lambda x: lax.reduce_precision(lax.clamp(0.0, x, 1.0), 5, 10),
    "special": lambda x: (
        lax.erf_inv(lax.erf(x)) + lax.lgamma(x) + lax.digamma(lax.rsqrt(x))
    ),
    "activations": lambda x: (
        jax.nn.gelu(x, approximate=False) + jax.nn.softmax(jax.nn.silu(x))
    ),
    "reductions": lambda x: x + (x.min(1) + x.prod(1) + x.argmax(1) + x.argmin(1))[:, None],
    "predicates": lambda x: x * ((x > 0).any(1) | (x > 0).all(1))[:, None],
    "matmul": lambda x: (jnp.eye(3) @ x.T).T,
    "einsum": lambda x: x * jnp.einsum("rc,rc->r", x, x)[:, None],
    "split": lambda x: (
        jnp.concatenate(jnp.split(x, 3, 1), 1) + lax.slice_in_dim(x, 0, 1, axis=1)
    ),
    "stack": lambda x: jnp.stack(jnp.unstack(x.reshape(-1, 3, 1).squeeze(2), axis=1), 1),
}


@pytest.mark.parametrize("function", ROW_WISE_FUNCTIONS.values(), ids=ROW_WISE_FUNCTIONS)
def test_row_wise_function_is_accepted(function):
    trace_lazy_rows(function)


@pytest.mark.parametrize("sparse", [True, False])
def test_where_selects_the_tables(sparse):
    tx, data = optax.adamw(0.1), create_batches(3)
    for _, _, bias in data:
        bias[0] = 0
    dense, lazy = (
        run_training(tx, data, False)[0],
        run_training(ox.lazy_rows(tx), data, sparse)[0],
    )
    assert lazy["bias"][0] == create_params()["bias"][0] != dense["bias"][0]
    for table, bias in [(lazy, dense), (dense, lazy)]:
        where = {"table": table is lazy, "bias": bias is lazy}
        actual, _ = run_training(ox.lazy_rows(tx, where=where), data, sparse)
        assert_close(actual, {"table": table["table"], "bias": bias["bias"]})


@pytest.mark.parametrize("inner", [optax.lamb(0.1), ox.accumulate(optax.sgd(0.1), 2)])
def test_dense_table_also_needs_row_wise_optimizer(inner):
    with pytest.raises(ValueError, match="where="):
        run_training(ox.lazy_rows(inner), create_batches(1), sparse=False)


def test_state_for_another_table_raises():
    grads = ox.SparseRows([0], jnp.ones(1), (3,))
    with pytest.raises(ValueError, match="made for other parameters"):
        LAZY_ADAM.update(grads, LAZY_ADAM.init(jnp.ones(4)))


def test_bfloat16_and_numpy_parameters_are_supported():
    data, tx = create_batches(3), ox.lazy_rows(optax.adamw(0.1))
    expected, _ = run_training(tx, data)
    numpy_params = jax.device_get(create_params())
    assert_close(run_training(tx, data, wrap=lambda f: f, params=numpy_params)[0], expected)
    low_precision, state = run_training(
        tx, data, params=optax.tree.cast(create_params(), jnp.bfloat16)
    )
    chex.assert_trees_all_equal_dtypes(state, tx.init(low_precision))
    assert low_precision["table"].dtype == jnp.bfloat16
    np.testing.assert_allclose(
        low_precision["table"].astype(float), expected["table"], atol=0.05
    )
    assert (
        expected["table"][USED_ROW_COUNT:] == numpy_params["table"][USED_ROW_COUNT:]
    ).all()


def compute_bag_loss(p, ids):
    return jnp.sin(ox.embedding_bag(p["table"], ids) @ p["head"]).sum()


def compute_cast_table_loss(p, ids):
    """Returns a loss with two lookups in a table that is first cast to bfloat16.

    XLA cannot fuse the two lookups into one kernel, so by default it would store a bfloat16
    copy of the whole table.
    """
    table = p["table"].astype("bfloat16")
    return jnp.sin(table[ids].sum(1) @ table[ids[:4, 0] + 1].T).sum()


GUARDED = ox.skip_spikes(
    optax.chain(
        ox.collect_statistics(), ox.clip_by_adaptive_norm(), ox.lazy_rows(optax.adamw(0.1))
    )
)
STEPS = {
    "adam": (compute_bag_loss, LAZY_ADAM, 8),
    "in_chunks": (compute_bag_loss, GUARDED, 1000),
    "guarded": (compute_bag_loss, GUARDED, 8),
    "accumulated": (compute_bag_loss, ox.accumulate(LAZY_ADAM, 4), 8),
    "linear_loss": (lambda p, ids: p["table"][ids].sum(), ox.rowwise_adagrad(0.1), 8),
    "state_that_is_overwritten": (compute_bag_loss, ox.lazy_rows(optax.adan(0.1)), 8),
    "cast_table": (compute_cast_table_loss, LAZY_ADAM, 8),
    "learned_weights": (
        lambda p, ids: jnp.sin(
            ox.embedding_bag(p["table"], ids, weights=p["head"][:8, :10])
        ).sum(),
        LAZY_ADAM,
        8,
    ),
}


@pytest.mark.optimized
@pytest.mark.parametrize(("loss_fn", "tx", "bag_count"), STEPS.values(), ids=STEPS)
def test_donated_step_has_no_table_sized_copy_or_temporary(loss_fn, tx, bag_count):
    def run_step(params, state, ids):
        value, grads = ox.sparse_value_and_grad(loss_fn)(params, ids)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    params = jax.eval_shape(
        lambda: {"table": jnp.ones((10**6, 64)), "head": jnp.ones((64, 10))}
    )
    arguments = params, jax.eval_shape(tx.init, params), np.zeros((bag_count, 10), np.int32)
    compiled = jax.jit(run_step, donate_argnums=(0, 1)).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 256e6 / 10
    assert not re.search(r"\[1000000,64\]\S* copy\(", compiled.as_text())
