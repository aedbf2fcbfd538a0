"""Tests that every transformation meets the guarantees in docs/guarantees.md.

Add every new transformation to `FACTORIES`. A test with a parameter called `name`,
`factory` or `tx` runs for all of `FACTORIES`, unless a decorator selects some of them.
"""

import functools
import inspect
import re
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.helpers import DATA_DIRECTORY, create_random_tree, run_updates

MOMENTUM = optax.sgd(0.1, momentum=0.9)

# Maps a name to a function that creates a transformation. Each function takes a numeric
# hyperparameter `x`, which `test_inject_hyperparams` replaces by a JAX tracer.
FACTORIES = {
    "clip": lambda x=2, **kw: ox.clip_by_adaptive_norm(max_norm=10 * x, **kw),
    "clip_fixed": lambda x=2, **kw: ox.clip_by_adaptive_norm(x, **kw),
    "clip_per_leaf": lambda x=2, **kw: ox.clip_by_adaptive_norm(
        ox.quantile_threshold(1 / x, window=3, multiplier=x / 2), per_leaf=True, **kw
    ),
    "statistics": lambda x=2, **kw: ox.collect_statistics(zero_tolerance=x, **kw),
    "statistics_per_leaf": lambda x=2, **kw: ox.collect_statistics(
        per_leaf=True, every=x, **kw
    ),
    "accumulate": lambda x=2, **kw: ox.accumulate(MOMENTUM, x, **kw),
    "clip_zscore": lambda x=2, **kw: ox.clip_by_adaptive_norm(
        ox.zscore_threshold(x, decay=1 / (1 + x), warmup_steps=x, patience=x),
        per_leaf=True,
        **kw,
    ),
    "clip_stacked": lambda x=2, **kw: ox.clip_by_adaptive_norm(
        max_norm=x, stacked=lambda tree: jax.tree.map(lambda g: g.ndim == 2, tree), **kw
    ),
    "clip_geometric": lambda x=2, **kw: ox.clip_by_adaptive_norm(
        ox.geometric_threshold(1 / (1 + x), rate=x / 10, initial=x), **kw
    ),
    "skip": lambda x=2, **kw: ox.skip_spikes(
        MOMENTUM, ox.ema_threshold(x, warmup_steps=x), **kw
    ),
    "accumulate_weight": lambda x=2, **kw: ox.accumulate(
        MOMENTUM, ox.by_weight(2 * x), reduction="sum", **kw
    ),
    "accumulate_noise": lambda x=2, **kw: ox.accumulate(
        MOMENTUM, ox.by_noise_scale(x, 3), **kw
    ),
    "accumulate_rules": lambda x=2, **kw: ox.accumulate(
        optax.chain(
            ox.clip_by_adaptive_norm(name="inner", axis_name=kw.get("axis_name")),
            MOMENTUM,
        ),
        ox.by_rules(1, (lambda step: step >= 1, x)),
        **kw,
    ),
    # The shared tests require a `name` argument and metrics, which the next five
    # transformations lack. Each is therefore chained after `clip_by_adaptive_norm`, which
    # provides both.
    "lazy_rows": lambda x=2, **kw: optax.chain(
        ox.clip_by_adaptive_norm(100.0, **kw), ox.lazy_rows(optax.sgd(0.1, 1 / (1 + x)))
    ),
    "rowwise_adagrad": lambda x=2, **kw: optax.chain(
        ox.clip_by_adaptive_norm(100.0, **kw),
        ox.rowwise_adagrad(x / 10, x, axis_name=kw.get("axis_name", ())[1:]),
    ),
    "master_weights": lambda x=2, **kw: optax.chain(
        ox.clip_by_adaptive_norm(100.0, **kw),
        ox.master_weights(optax.sgd(0.1, 1 / (1 + x))),
    ),
    "round_stochastically": lambda x=2, **kw: optax.chain(
        ox.clip_by_adaptive_norm(1.0, **kw), ox.round_stochastically(x)
    ),
    "low_precision_state": lambda x=2, **kw: optax.chain(
        ox.clip_by_adaptive_norm(100.0, **kw),
        ox.low_precision_state(optax.sgd(0.1, 1 / (1 + x)), seed=x),
    ),
    "stabilize": lambda x=2, **kw: ox.stabilize_optimizer(
        MOMENTUM,
        clip_threshold=10 * x,
        statistics=ox.collect_statistics(**kw),
        axis_name=kw.get("axis_name"),
    ),
    "loss_scale": lambda x=2, **kw: ox.dynamic_loss_scale(
        MOMENTUM, initial=2 * x, growth_interval=x, **kw
    ),
}
# These transformations return float32 updates for half-precision gradients.
FLOAT32_UPDATES = [
    "master_weights",
    "round_stochastically",
    "low_precision_state",
    "stabilize",
    "loss_scale",
]
# The names in `FACTORIES` that differ from another factory only in a threshold rule, an
# accumulation policy or an option.
VARIANTS = [
    "clip_fixed",
    "clip_zscore",
    "clip_stacked",
    "clip_geometric",
    "statistics",
    "accumulate",
    "accumulate_rules",
]
# The names in `FACTORIES` that are tested on device meshes and in special JAX modes. Those
# tests exercise code that all transformations share, so a subset is sufficient.
REPRESENTATIVES = [
    "clip_per_leaf",
    "statistics_per_leaf",
    "skip",
    "accumulate_rules",
    "rowwise_adagrad",
    "loss_scale",
]
DTYPES = {
    "float32": ["float32"] * 3,
    "bfloat16": ["bfloat16"] * 3,
    "float16": ["float16"] * 3,
    "mixed": ["bfloat16", "float32", "float16"],
}
MODES = {"jit": jax.jit, "eager": lambda f: f}
STEP_COUNT = 5
EXTRA_ARGS = {"weight": [3.0, 1.0, 2.0, 5.0, 4.0], "value": [1.0, 0.9, 1.1, 0.8, 0.7]}


@pytest.fixture(params=FACTORIES)
def name(request):
    return request.param


@pytest.fixture
def factory(name):
    return FACTORIES[name]


@pytest.fixture
def tx(factory):
    return get_shared_transformation(factory)


@functools.cache
def get_shared_transformation(factory, *args, **kwargs):
    """Returns `factory(*args, **kwargs)`, cached so that tests share compiled programs."""
    return factory(*args, **kwargs)


def parametrize_cases(argument, names_by_value):
    """Returns a `pytest.mark.parametrize` decorator for `name` and `argument`.

    `names_by_value` maps each value of the test parameter `argument` to the names in
    `FACTORIES` that are tested with that value.
    """
    cases = [(name, value) for value, names in names_by_value.items() for name in names]
    return pytest.mark.parametrize(("name", argument), cases)


WITHOUT_VARIANTS = [name for name in FACTORIES if name not in VARIANTS]
without_variants = pytest.mark.parametrize("name", WITHOUT_VARIANTS)
for_representatives = pytest.mark.parametrize("name", REPRESENTATIVES)


def create_gradients(dtypes=DTYPES["float32"]):
    return [create_random_tree(seed, dtypes, scale=1 + seed) for seed in range(STEP_COUNT)]


def run_steps(tx, grads=None, **options):
    return run_updates(tx, grads or create_gradients(), **options, **EXTRA_ARGS)


def get_extra_args(step):
    return {key: values[step] for key, values in EXTRA_ARGS.items()}


def get_types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype, jax.typeof(x).weak_type), tree)


def assert_close(actual, expected, atol=1e-6):
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=1e-4, atol=atol)


def test_every_transformation_is_covered(monkeypatch):
    public_factories = {
        name: function
        for name, function in inspect.getmembers(ox, inspect.isfunction)
        if function.__annotations__["return"] is optax.GradientTransformationExtraArgs
    }
    used = set()
    for name in public_factories:
        monkeypatch.setattr(
            ox, name, lambda *a, n=name, **k: used.add(n) or public_factories[n](*a, **k)
        )
    for factory in FACTORIES.values():
        assert isinstance(factory(), optax.GradientTransformationExtraArgs)
    assert used == set(public_factories) != set()


def test_import_does_not_load_optional_dependencies():
    code = "import sys, optax_ext; print({'flax', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.slow
class VariantsTest(chex.TestCase):
    @chex.variants(without_jit=True, with_device=True, without_device=True)
    def test_agrees_with_jit(self):
        for name in REPRESENTATIVES:
            with self.subTest(name):
                tx = FACTORIES[name]()
                assert_close(run_steps(tx, wrap=self.variant), run_steps(tx))


@for_representatives
def test_scan_agrees_with_a_loop(tx):
    def run_step(state, inputs):
        return tx.update(inputs[0], state, create_gradients()[0], **inputs[1])[::-1]

    def stack_trees(trees):
        return jax.tree.map(lambda *xs: jnp.stack(xs), *trees)

    inputs = (
        stack_trees(create_gradients()),
        stack_trees(map(get_extra_args, range(STEP_COUNT))),
    )
    state, updates = jax.lax.scan(run_step, tx.init(create_gradients()[0]), inputs)
    expected, expected_state = run_steps(tx)
    assert_close((updates, state), (stack_trees(expected), expected_state))


@parametrize_cases(
    "dtypes",
    {
        "mixed": FACTORIES,
        "float32": ["clip", "accumulate", "stabilize"],
        "bfloat16": ["clip", "statistics", "accumulate_noise", "stabilize", "loss_scale"],
        "float16": ["clip", "clip_per_leaf", "skip", "accumulate_weight", "loss_scale"],
    },
)
def test_dtypes_are_stable_and_update_traces_once(name, tx, dtypes):
    traces = []

    def count_traces(update):
        return jax.jit(lambda *args, **kwargs: traces.append(1) or update(*args, **kwargs))

    grads = create_gradients(DTYPES[dtypes])
    with jax.numpy_dtype_promotion("strict"):
        updates, state = run_steps(tx, grads, wrap=count_traces)
        assert get_types(state) == get_types(tx.init(grads[0]))
    assert len(traces) == 1
    float32_grads = optax.tree.cast(grads, jnp.float32)
    assert get_types(updates) == get_types(
        float32_grads if name in FLOAT32_UPDATES else grads
    )
    expected, _ = run_steps(tx, float32_grads)
    chex.assert_trees_all_close(
        optax.tree.cast(updates, jnp.float32), expected, rtol=0.02, atol=0.02
    )


@parametrize_cases(
    "kind",
    {
        "bfloat16": WITHOUT_VARIANTS,
        "weak": ["skip", "accumulate", "lazy_rows", "rowwise_adagrad", *FLOAT32_UPDATES],
    },
)
def test_state_keeps_its_dtypes_when_parameters_differ_from_gradients(tx, kind):
    params = create_random_tree(0, DTYPES["bfloat16"])
    if kind == "weak":
        params = jax.tree.map(lambda p: jnp.full(p.shape, 1.0), params)
    updates, state = run_steps(tx, params=params)
    assert get_types(state) == get_types(tx.init(params))
    assert get_types(updates) == get_types(create_gradients())


# `collect_statistics` is excluded, because it returns the gradients without casting them.
@pytest.mark.parametrize("name", [x for x in WITHOUT_VARIANTS if "statistics" not in x])
def test_updates_are_upcast_to_the_dtypes_of_the_parameters(tx):
    grads = create_gradients(["float16", "bfloat16", "float8_e4m3fn"])
    with jax.numpy_dtype_promotion("strict"):
        updates, _ = run_steps(tx, grads, params=create_random_tree(0))
    expected, _ = run_steps(
        tx, optax.tree.cast(grads, jnp.float32), params=create_random_tree(0)
    )
    assert get_types(updates) == get_types(expected)
    assert_close(updates, expected)


def test_state_is_plain_arrays(tx):
    params = {**create_random_tree(0), "empty": jnp.zeros((0, 3))}
    for path, leaf in jax.tree.leaves_with_path(tx.init(params)):
        assert isinstance(leaf, jax.Array)
        assert leaf.size or "inner_state" in jax.tree_util.keystr(path)
    state = optax.chain(tx, optax.inject_hyperparams(optax.sgd)(0.5)).init(params)
    assert optax.tree.get(state, "learning_rate") == 0.5
    assert optax.tree.get(state[0], "count") is None


# Donation fails if two arrays of the state share a buffer. `init` or an update outside
# `jit` could create such arrays, so `eager_steps` updates run without `jit` first. The
# second update is included because it completes a gradient accumulation.
@parametrize_cases(
    "eager_steps",
    {0: FACTORIES, 1: REPRESENTATIVES, 2: ["clip", "accumulate", "stabilize"]},
)
def test_state_can_be_donated_and_metrics_stay_valid(tx, eager_steps):
    grads, params = create_gradients(), create_gradients()[0]
    state = tx.init(params)
    donating = jax.jit(tx.update, donate_argnums=1)
    for step, grad in enumerate(grads):
        metrics = ox.metrics(state)
        update = tx.update if step < eager_steps else donating
        _, state = update(grad, state, params, **get_extra_args(step))
        assert not any(metric.is_deleted() for metric in metrics.values())
    assert_close(state, run_steps(tx)[1])


@parametrize_cases(
    "mode", {"jit": WITHOUT_VARIANTS, "eager": ["stabilize", *REPRESENTATIVES]}
)
def test_non_floating_leaves_pass_through(tx, mode):
    others = {"none": None, "masked": optax.MaskedNode(), "int": jnp.arange(3)}
    params = {
        **create_random_tree(0),
        **others,
        "index": jnp.arange(2),
        "empty": jnp.zeros(0),
    }
    others |= {"index": np.zeros(2, jax.dtypes.float0), "empty": jnp.zeros(0)}
    grads = [grad | others for grad in create_gradients()]
    updates, _ = run_steps(tx, grads, params=params, wrap=MODES[mode])
    assert_close([{k: u[k] for k in ("layer", "gain")} for u in updates], run_steps(tx)[0])
    for update in updates:
        assert (update["none"], update["masked"]) == (None, optax.MaskedNode())
        assert update["int"].tolist() == [0, 1, 2]
        assert update["index"].dtype == jax.dtypes.float0


@without_variants
def test_tree_without_leaves_is_accepted(tx):
    updates, state = run_steps(tx, [{}] * STEP_COUNT)
    assert updates == [{}] * STEP_COUNT
    assert get_types(state) == get_types(tx.init({}))


@without_variants
def test_complex_updates_rotate_with_the_gradients(name, tx):
    def rotate_phase(tree):
        return jax.tree.map(lambda x: x * jnp.complex64(0.6 + 0.8j), tree)

    actual, _ = run_steps(tx, rotate_phase(create_gradients()))
    # `low_precision_state` needs a larger tolerance, because it rounds the moments of
    # real-valued parameters but not those of complex parameters.
    atol = 0.01 if name == "low_precision_state" else 1e-6
    assert_close(actual, rotate_phase(run_steps(tx)[0]), atol)


@for_representatives
def test_x64(tx):
    expected, _ = run_steps(tx)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        for dtypes in (DTYPES["float32"], ["float64", "float32", "float64"]):
            grads = create_gradients(dtypes)
            updates, state = run_steps(tx, grads)
            assert get_types((updates, state)) == get_types((grads, tx.init(grads[0])))
            assert_close(updates, expected)


@for_representatives
def test_finite_gradients_create_no_intermediate_nan(tx):
    grads = [optax.tree.zeros_like(create_random_tree(0)), *create_gradients()[1:]]
    with jax.debug_nans(), jax.disable_jit():
        updates, state = run_steps(tx, grads)
        ox.metrics(state)
    chex.assert_tree_all_finite(updates)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nonfinite_gradients_are_counted_and_do_not_enter_the_state(factory, value):
    tx, grads = get_shared_transformation(factory, 1, name="it"), create_gradients()
    for step in (1, 2):
        grads[step]["layer"]["bias"] = grads[step]["layer"]["bias"].at[3].set(value)
    for steps, consecutive_count in [(3, 2), (STEP_COUNT, 0)]:
        updates, state = run_steps(tx, grads[:steps])
        metrics = ox.metrics(state)
        assert metrics["it/nonfinite_steps"] == 2
        assert metrics["it/consecutive_nonfinite"] == consecutive_count
    chex.assert_tree_all_finite(updates[3:])
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(state))


def test_gradient_whose_square_overflows_counts_as_finite(factory):
    _, state = run_steps(
        get_shared_transformation(factory, 1, name="it"),
        [create_random_tree(i, scale=1e30) for i in range(STEP_COUNT)],
    )
    assert ox.metrics(state)["it/nonfinite_steps"] == 0


@for_representatives
def test_chain_masked_and_partition(tx):
    alone, _ = run_steps(tx, [grad["layer"] for grad in create_gradients()])
    masked = optax.masked(tx, {"layer": True, "gain": False})
    parts = optax.partition({"a": tx, "b": optax.identity()}, {"layer": "a", "gain": "b"})
    for combined in (masked, parts, optax.chain(optax.identity(), masked)):
        updates, state = run_steps(combined)
        assert_close([update["layer"] for update in updates], alone)
        assert_close([u["gain"] for u in updates], [g["gain"] for g in create_gradients()])
        assert ox.metrics(state)


@parametrize_cases("mode", {"jit": FACTORIES, "eager": REPRESENTATIVES})
def test_inject_hyperparams(factory, tx, mode):
    injected = optax.inject_hyperparams(lambda x: factory(x))(2)
    updates, state = run_steps(injected, wrap=MODES[mode])
    assert_close(updates, run_steps(tx)[0])
    assert ox.metrics(state)["hyperparams/x"] == 2


def test_map_params(tx):
    state = tx.init(create_random_tree(0))
    marked = optax.tree.map_params(tx, lambda p: "parameter", state)
    shapes = {x.shape for x in jax.tree.leaves(marked) if not isinstance(x, str)}
    assert (4, 8) not in shapes
    assert jax.tree.structure(marked) == jax.tree.structure(state)


def test_metrics_are_scalars_inside_and_outside_jit(tx):
    _, state = run_steps(tx)
    metrics = ox.metrics(state)
    assert all(isinstance(x, jax.Array) and x.shape == () for x in metrics.values())
    assert_close(jax.jit(ox.metrics)(state), metrics)


@for_representatives
def test_vmap(tx):
    batched = [
        jax.tree.map(lambda g: jnp.stack([g, -3 * g]), grad) for grad in create_gradients()
    ]
    updates, state = jax.vmap(lambda grads: run_steps(tx, grads))(batched)
    metrics = ox.metrics(state)
    for index in range(2):
        grads, actual = jax.tree.map(lambda x, i=index: x[i], (batched, (updates, metrics)))
        expected, state = run_steps(tx, grads)
        assert_close(actual, (expected, ox.metrics(state)))


@pytest.mark.parametrize("name", [*REPRESENTATIVES, "stabilize"])
def test_nnx_optimizer(tx):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Sequential(
        nnx.Linear(3, 4, rngs=nnx.Rngs(0)), nnx.LayerNorm(4, rngs=nnx.Rngs(0))
    )
    params = nnx.to_pure_dict(nnx.state(model))
    optimizer, state, traces = nnx.Optimizer(model, tx, wrt=nnx.Param), tx.init(params), []

    @nnx.jit
    def run_step(model, optimizer, extras):
        traces.append(1)
        optimizer.update(model, jax.tree.map(jnp.cos, nnx.state(model)), **extras)
        return ox.metrics(optimizer)

    for index in range(STEP_COUNT):
        metrics = run_step(model, optimizer, get_extra_args(index))
        updates, state = tx.update(
            jax.tree.map(jnp.cos, params), state, params, **get_extra_args(index)
        )
        params = optax.apply_updates(params, updates)
    assert len(traces) == 1
    assert_close(nnx.to_pure_dict(nnx.state(model)), params)
    assert_close([metrics, ox.metrics(optimizer)], [ox.metrics(state)] * 2)


def test_checkpoints_restore_exactly(tx, tmp_path):
    serialization = pytest.importorskip("flax.serialization")
    ocp = pytest.importorskip("orbax.checkpoint")
    _, state = run_steps(tx, create_gradients()[:3])
    initial = tx.init(create_gradients()[0])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "state", initial)
    for restored in (
        from_orbax,
        serialization.from_bytes(initial, serialization.to_bytes(state)),
    ):
        chex.assert_trees_all_equal(ox.metrics(restored), ox.metrics(state))
        chex.assert_trees_all_equal(
            run_steps(tx, state=restored), run_steps(tx, state=state)
        )


def load_pinned_arrays(version, name):
    """Loads the state that `FACTORIES[name]` had after 3 steps, in state format `version`.

    Returns a dict that maps the `jax.tree_util.keystr` path of each leaf to its array.
    """
    arrays, prefix = {}, f"{name}:"
    for path in DATA_DIRECTORY.glob(f"states_v{version}*.npz"):
        with np.load(path) as file:
            arrays |= {
                k.removeprefix(prefix): file[k] for k in file if k.startswith(prefix)
            }
    return arrays


def load_pinned_state(version, name):
    """Returns `load_pinned_arrays(version, name)` as nested dicts.

    A checkpoint library returns this form when it restores a state without a target.
    """
    state = {}
    for path, array in load_pinned_arrays(version, name).items():
        *parents, last = re.findall(r"(?<=\[')[^']+|(?<=[.[])\w+", path)
        functools.reduce(lambda x, key: x.setdefault(key, {}), parents, state)[last] = array
    return state


def create_pinned_gradients(name):
    return create_gradients(DTYPES["mixed" if name in FLOAT32_UPDATES else "float32"])[:3]


# These factories use the default threshold rule. States of older versions were saved with a
# different default, so the current code cannot reproduce them exactly.
WITH_DEFAULT_RULE = ["clip", "accumulate_rules"]
NEW_IN_VERSION_4 = ["clip_stacked", "low_precision_state", "stabilize"]
SINCE_VERSION_2 = [name for name in FACTORIES if name not in NEW_IN_VERSION_4]
VERSION_1_DEFAULT_RULE = ox.quantile_threshold(0.5, multiplier=1.75)


@pytest.mark.parametrize("name", [x for x in SINCE_VERSION_2 if x not in FLOAT32_UPDATES])
def test_state_of_version_1_resumes(name, tx, monkeypatch):
    restored = ox.migrate_state(load_pinned_state(1, name), tx.init(create_random_tree(0)))
    actual, state = run_steps(tx, state=restored)

    if name in WITH_DEFAULT_RULE:
        clip = functools.partial(ox.clip_by_adaptive_norm, VERSION_1_DEFAULT_RULE)
        monkeypatch.setattr(ox, "clip_by_adaptive_norm", clip)
        tx = FACTORIES[name]()
    _, saved = run_steps(tx, create_pinned_gradients(name))
    expected, expected_state = run_steps(tx, state=saved)
    assert_close(actual[:2], expected[:2])
    if name not in WITH_DEFAULT_RULE:
        assert_close((actual, ox.metrics(state)), (expected, ox.metrics(expected_state)))


@pytest.mark.parametrize("name", SINCE_VERSION_2)
def test_states_of_versions_2_and_3_resume(name, tx):
    grads = create_pinned_gradients(name)
    _, expected = run_steps(tx, grads)
    for version in (2, 3):
        state = ox.migrate_state(load_pinned_state(version, name), tx.init(grads[0]))
        if name == "round_stochastically":
            # The first step of this run is clipped. Versions 2 and 3 counted that step in
            # the state field `overshoot` and version 4 does not, so the field is excluded
            # from the comparison.
            overshoot = optax.tree.get(state, "overshoot")
            assert overshoot > 0
            expected = optax.tree.set(expected, overshoot=overshoot)
        if name not in WITH_DEFAULT_RULE:
            assert_close(state, expected)
            continue
        assert_close(*(optax.tree.get(x, "window") for x in (state, expected)))
        (saved_count,) = (
            array
            for path, array in load_pinned_arrays(version, name).items()
            if path.endswith(".clipped_steps")
        )
        assert ox.clipping_stats(state).clipped_steps == saved_count > 0


def test_state_of_version_4_restores_directly(name, tx):
    grads = create_pinned_gradients(name)
    arrays = load_pinned_arrays(4, name)
    items, structure = jax.tree.flatten_with_path(tx.init(grads[0]))
    assert [jax.tree_util.keystr(path) for path, _ in items] == list(arrays)
    # NumPy loads a saved bfloat16 array as raw bytes (dtype kind "V"), so restore its
    # dtype.
    leaves = [
        array.view(jnp.bfloat16) if array.dtype.kind == "V" else array
        for array in arrays.values()
    ]
    state, (_, expected) = jax.tree.unflatten(structure, leaves), run_steps(tx, grads)
    assert get_types(state) == get_types(expected)
    assert_close(*optax.tree.cast((state, expected), jnp.float32))


SPECS = {"layer": {"kernel": jax.P("x", "y"), "bias": jax.P("x")}, "gain": jax.P()}


def create_sharded_gradients(axis_type):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu"))
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), SPECS)
    return mesh, [jax.device_put(grad, shardings) for grad in create_gradients()]


@parametrize_cases("axis_type", {"Auto": REPRESENTATIVES, "Explicit": REPRESENTATIVES})
def test_updates_keep_the_sharding_of_gradients(tx, axis_type):
    mesh, grads = create_sharded_gradients(jax.sharding.AxisType[axis_type])
    with jax.set_mesh(mesh):
        updates, state = run_steps(tx, grads)
        metrics = ox.metrics(state)
    for update, grad in zip(*map(jax.tree.leaves, (updates, grads)), strict=True):
        assert update.sharding.is_equivalent_to(grad.sharding, grad.ndim)
    expected, state = run_steps(tx)
    assert_close((updates, metrics), (expected, ox.metrics(state)))


@pytest.mark.parametrize("name", [*REPRESENTATIVES, "stabilize"])
@pytest.mark.slow
def test_axis_name_counts_each_element_once(factory, tx):
    mesh, grads = create_sharded_gradients(jax.sharding.AxisType.Auto)

    @jax.jit
    @jax.shard_map(
        mesh=mesh,
        in_specs=([SPECS] * STEP_COUNT,),
        out_specs=([SPECS] * STEP_COUNT, jax.P()),
    )
    def run_on_shards(grads):
        updates, state = run_steps(factory(axis_name=("x", "y")), grads)
        return updates, ox.metrics(state)

    expected, state = run_steps(tx)
    assert_close(run_on_shards(grads), (expected, ox.metrics(state)))


@without_variants
def test_lowers_for_every_platform(tx):
    grads = create_random_tree(0)
    export = jax.export.export(jax.jit(tx.update), platforms=["cpu", "cuda", "tpu"])
    exported = export(grads, tx.init(grads), grads, **get_extra_args(0))
    assert exported.platforms == ("cpu", "cuda", "tpu")


def test_reserved_name_and_swapped_arguments_raise(factory):
    with pytest.raises(ValueError, match=r"name must be .* got 'count'"):
        factory(name="count")
    params = create_random_tree(0)
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        factory().update(params, params, factory().init(params), **get_extra_args(0))


@for_representatives
def test_shards_are_independent_without_axis_name(factory):
    tx, mesh = factory(1), jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    grads = [grad["layer"]["bias"] for grad in create_gradients()]
    halves = [
        run_steps(tx, [grad[part] for grad in grads])[0] for part in (slice(4), slice(4, 8))
    ]

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    def run_on_shards(grads):
        return run_steps(tx, grads)[0]

    assert_close(np.array(run_on_shards(grads)), np.concatenate(halves, axis=1))
