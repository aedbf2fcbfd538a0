"""Compares `master_weights` and `round_stochastically` with NumPy and float32 training."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optax_ext as ox
from optax_ext._precision.rounding import round_to_dtype
from tests.helpers import eager_and_jit

for_half_dtypes = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
ADAMW = optax.adamw(1e-4)


def run_steps(tx, params, get_gradient, step_count):
    step = jax.jit(lambda p, s, i: ox.apply_gradients(tx, get_gradient(i), s, p))
    state = tx.init(params)
    for i in range(step_count):
        params, state = step(params, state, i)
    return params, state


@for_half_dtypes
@given(seed=st.integers(0, 1000))
def test_rounding_to_nearest_equals_a_cast(dtype, seed):
    rng = np.random.default_rng(seed)
    values = np.float32(rng.uniform(-1, 1, 500) * 2.0 ** rng.integers(-30, 16, 500))
    cast = values.astype(dtype)
    above = np.nextafter(cast, dtype(np.inf))
    ties = (np.float32(cast) + np.float32(above)) / 2
    values = np.concatenate([values, ties, np.float32([0, np.inf, np.nan])])
    actual = jax.jit(round_to_dtype, static_argnums=1)(values, dtype)
    np.testing.assert_array_equal(actual, np.float32(values.astype(dtype)))


WRAPPERS = {
    "alone": lambda tx: tx,
    "accumulate": lambda tx: ox.accumulate(tx, 1),
    "skip": ox.skip_spikes,
    "loss scale": lambda tx: ox.dynamic_loss_scale(ox.accumulate(tx, 1), initial=1),
    "frozen": lambda tx: optax.selective_transform(tx, freeze_mask={"a": False, "b": True}),
}


@pytest.mark.parametrize(
    ("dtype", "wrapper_name"),
    [
        (jnp.bfloat16, "alone"),
        (jnp.float16, "alone"),
        (jnp.bfloat16, "accumulate"),
        (jnp.bfloat16, "skip"),
        (jnp.float16, "skip"),
        (jnp.float16, "loss scale"),
        (jnp.bfloat16, "frozen"),
    ],
)
def test_master_weights_follow_the_float32_run(dtype, wrapper_name):
    wrapper = WRAPPERS[wrapper_name]
    params = {"a": jnp.linspace(0.5, 2, 64, dtype=dtype), "b": jnp.ones(3)}
    float32_params = optax.tree.cast(params, jnp.float32)
    actual, _ = run_steps(wrapper(ox.master_weights(ADAMW)), params, lambda _: params, 100)
    expected, _ = run_steps(wrapper(ADAMW), float32_params, lambda _: float32_params, 100)
    assert (actual["a"] < params["a"]).all()
    chex.assert_trees_all_equal(actual["a"], expected["a"].astype(dtype))
    chex.assert_trees_all_close(actual["b"], expected["b"])


@eager_and_jit
def test_master_copy_is_reset_when_its_parameter_is_changed(wrap):
    tx, params = ox.master_weights(optax.sgd(1e-3)), jnp.ones(2, jnp.bfloat16)
    _, state = tx.update(params, tx.init(params), params)
    updates, state = wrap(tx.update)(params, state, params.at[0].set(5))
    np.testing.assert_allclose(state.master, [4.999, 0.998], rtol=1e-6)
    np.testing.assert_array_equal(updates, [0, -1 / 256])
    assert ox.metrics(state) == {"master_weights/copied_elements": 2}


@for_half_dtypes
@pytest.mark.parametrize("start", [1.0, -3.0, 1e-6, 0.0])
def test_rounding_gives_an_adjacent_value_and_is_unbiased(dtype, start):
    params, tx = jnp.full(200_000, start, dtype), ox.round_stochastically()
    start_value = np.asarray(params[0])
    spacing = (
        np.float64(np.nextafter(start_value, dtype(9))) - np.float64(start_value)
        if start
        else 2.0**-24
    )
    updates, _ = jax.jit(tx.update)(
        jnp.full(200_000, 0.1 * spacing), tx.init(params), params
    )
    changes = np.float64(optax.apply_updates(params, updates)) - np.float64(start_value)
    assert changes.mean() / spacing == pytest.approx(0.1, rel=0.03)
    assert len(np.unique(changes)) == 2


def test_bfloat16_fast_path_equals_the_rounding_formula():
    rng = np.random.default_rng(0)
    values = np.float32(rng.uniform(-1, 1, 5000) * 2.0 ** rng.integers(-60, 60, 5000))
    bits = rng.integers(0, 2**32, 5000, np.uint32)
    spacing = 2.0 ** (np.floor(np.log2(np.abs(np.float64(values)))) - 7)
    floor = np.floor(values / spacing)
    expected = (floor + (bits / 2**32 < values / spacing - floor)) * spacing
    np.testing.assert_array_equal(round_to_dtype(values, jnp.bfloat16, bits), expected)

    # These are the bit patterns of NaN, inf and -inf. The NaN has all mantissa bits set,
    # like the NaN that GPUs produce.
    nonfinite = np.uint32([0x7FFFFFFF, 0x7F800000, 0xFF800000]).view(np.float32)
    actual = round_to_dtype(nonfinite, jnp.bfloat16, bits[:3])
    np.testing.assert_array_equal(actual, [np.nan, np.inf, -np.inf])


def test_steps_stay_as_in_float32_after_the_gradient_shrinks():
    """Compares Adam's last update in bfloat16 and float32 after the gradient drops 16-fold.

    If Adam stored its second moment in bfloat16, the moment could not decay, and the last
    updates would be 10 times too small.
    """

    def compute_last_update(tx, dtype):
        def run_step(state, grad):
            updates, state = tx.update(jnp.full(1000, grad, dtype), state, params)
            return state, updates.mean()

        params = jnp.zeros(1000, dtype)
        grads = jnp.where(jnp.arange(6000) < 1000, 1.0, 1 / 16)
        return float(jax.lax.scan(run_step, tx.init(params), grads)[1][-1])

    rounded = optax.chain(optax.adam(1e-3), ox.round_stochastically())
    options = {"clip_threshold": None, "skip_threshold": None, "statistics": False}
    actual = compute_last_update(ox.stabilize_optimizer(rounded, **options), jnp.bfloat16)
    assert actual == pytest.approx(compute_last_update(optax.adam(1e-3), jnp.float32), 0.01)
    with pytest.raises(ValueError, match="cannot decay"):
        run_steps(
            rounded, jnp.zeros(1, jnp.bfloat16), lambda _: jnp.ones(1, jnp.bfloat16), 1
        )


def test_random_numbers_are_independent_between_elements_steps_leaves_and_seeds():
    params = dict.fromkeys("ab", jnp.ones((128, 128), jnp.bfloat16))
    midpoint_updates, samples = jax.tree.map(lambda x: x / 256, params), []
    for tx in map(ox.round_stochastically, range(3)):
        state = tx.init(params)
        for _ in range(3):
            updates, state = tx.update(midpoint_updates, state, params)
            samples += [np.sign(updates[leaf]) for leaf in "ab"]
    samples += [np.roll(samples[0], 1, axis) for axis in (0, 1)]
    correlations = np.corrcoef(np.reshape(samples, (len(samples), -1))) - np.eye(
        len(samples)
    )
    assert np.abs(correlations).max() < 4 / 128


@for_half_dtypes
def test_zero_updates_leave_parameters_unchanged(dtype):
    params = jax.random.normal(jax.random.key(0), (10_000,), dtype)
    for tx in (ox.round_stochastically(), ox.master_weights(optax.identity())):
        new, _ = run_steps(tx, params, lambda _: jnp.zeros_like(params), 3)
        chex.assert_trees_all_equal(new, params)


SGD = optax.sgd(1e-3, momentum=0.5)
SPARSE_OPTIMIZERS = {
    "rounding": optax.chain(ox.lazy_rows(optax.sgd(1e-3)), ox.round_stochastically()),
    "master outside": ox.master_weights(ox.lazy_rows(SGD)),
    "master inside": ox.lazy_rows(ox.master_weights(SGD)),
    "dense updates": ox.master_weights(ox.accumulate(SGD, 2)),
    "loss scale": ox.dynamic_loss_scale(ox.master_weights(ox.lazy_rows(SGD)), initial=1),
}


@pytest.mark.parametrize("tx", SPARSE_OPTIMIZERS.values(), ids=SPARSE_OPTIMIZERS)
def test_sparse_and_dense_gradients_give_the_same_result(tx):
    table = jnp.ones((9, 4, 2), jnp.bfloat16)

    def get_gradient(step):
        return ox.SparseRows(jnp.array([8, step % 3, -1]), jnp.ones((3, 4, 2)), table.shape)

    sparse, _ = run_steps(tx, table, get_gradient, 40)
    dense, _ = run_steps(tx, table, lambda step: get_gradient(step).todense(), 40)
    chex.assert_trees_all_equal(sparse, dense)
    assert (sparse[8] < 1).all()
    assert (sparse[3:8] == 1).all()


@pytest.mark.parametrize(
    ("axis_type", "spec"),
    [
        ("Auto", jax.P("x", "y")),
        ("Explicit", jax.P("x", "y")),
        ("Explicit", jax.P(None, ("y", "x"))),
    ],
)
def test_result_does_not_depend_on_the_sharding(axis_type, spec):
    tx = optax.chain(optax.sgd(1e-3), ox.round_stochastically(7))
    params = jnp.ones((8, 16), jnp.bfloat16)
    axis_types = (jax.sharding.AxisType[axis_type],) * 2
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types, devices=jax.devices("cpu"))
    for optimizer in (tx, ox.master_weights(optax.sgd(1e-3))):
        expected, _ = run_steps(optimizer, params, lambda _: params, 5)
        with jax.set_mesh(mesh):
            sharded = jax.device_put(params, spec)
            actual, _ = run_steps(optimizer, sharded, lambda _, sharded=sharded: sharded, 5)
        assert actual.sharding.is_equivalent_to(sharded.sharding, 2)
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("inner", [ox.master_weights(ADAMW), ox.round_stochastically()])
def test_nnx_model_with_mixed_precision_parameters(inner):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs, tx = nnx.Rngs(0), ox.accumulate(inner, 1)
    model = nnx.Sequential(
        nnx.Linear(3, 4, param_dtype=jnp.bfloat16, rngs=rngs), nnx.LayerNorm(4, rngs=rngs)
    )
    params = nnx.to_pure_dict(nnx.state(model))
    expected, _ = run_steps(tx, params, lambda _: jax.tree.map(jnp.cos, params), 1)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    nnx.jit(lambda m, o: o.update(m, jax.tree.map(jnp.cos, nnx.state(m))))(model, optimizer)
    chex.assert_trees_all_close(nnx.to_pure_dict(nnx.state(model)), expected, rtol=0.01)
    assert not ox.diagnose(optimizer, params=nnx.state(model))


def test_missing_params_and_wrong_states_raise():
    params, master = jnp.ones(2, jnp.bfloat16), ox.master_weights(ADAMW)
    for tx in (master, ox.round_stochastically()):
        with pytest.raises(ValueError, match="needs the parameters"):
            tx.update(params, tx.init(params))
        with pytest.raises(ValueError, match="the state that its own init returned"):
            tx.update(params, ADAMW.init(params), params)
    with pytest.raises(ValueError, match="initialized for other dtypes"):
        master.update(params, master.init(jnp.ones(2)), params)


def test_diagnose_finds_lost_updates():
    params = {"gain": jnp.ones(8, jnp.bfloat16), "bias": jnp.zeros(8, jnp.bfloat16)}

    def get_findings(tx, **options):
        _, state = run_steps(tx, params, lambda _: optax.tree.ones_like(params), 3)
        return [(x.kind, x.leaves) for x in ox.diagnose(state, **options)]

    both = [("lost_updates", ("bias", "gain"))]
    assert (
        get_findings(ADAMW) == get_findings(ox.accumulate(ADAMW, 1), params=params) == both
    )
    measured = optax.chain(ADAMW, ox.collect_statistics("update", per_leaf=True))
    assert get_findings(measured, params=params) == [("lost_updates", ("gain",))]
    frozen = optax.selective_transform(ADAMW, freeze_mask={"gain": True, "bias": False})
    assert get_findings(frozen, params=params) == [("lost_updates", ("bias",))]
    assert get_findings(ox.master_weights(ADAMW)) == []
    small = ox.low_precision_state(ADAMW)
    assert get_findings(small, params=params) == both
    # Without `params`, `diagnose` infers the parameters' dtype from Adam's moments. That is
    # not possible with `low_precision_state`, which chooses the moments' dtype itself.
    assert get_findings(small) == []
    assert get_findings(optax.chain(small, ox.round_stochastically()), params=params) == []
    for last in (ox.master_weights(ADAMW), ox.round_stochastically()):
        state = optax.chain(last, optax.scale(0.1)).init(params)
        assert [finding.kind for finding in ox.diagnose(state)] == [
            "chained_after_rounding"
        ]
        assert get_findings(optax.chain(last, ox.collect_statistics("update"))) == []
    parts = optax.partition({0: ox.master_weights(ADAMW), 1: ADAMW}, {"gain": 0, "bias": 1})
    assert (
        get_findings(parts)
        == get_findings(parts, params=params)
        == [("lost_updates", ("bias",))]
    )
