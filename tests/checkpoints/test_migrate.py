"""Tests `migrate_state` when the optimizer or model changes, but the release does not."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.checkpoints.serialization import restore_with_flax, restore_with_orbax
from tests.helpers import create_random_tree, run_updates

ADAM, IDENTITY = optax.adam(0.1), optax.identity()
GRADS = [create_random_tree(seed) for seed in range(5)]
PARAMS = GRADS[0]
clip = ox.clip_by_adaptive_norm
inject = optax.inject_hyperparams

GUARDED_ADAMW = ox.skip_spikes(
    optax.chain(
        clip(), clip(per_leaf=True, name="per_leaf"), optax.adamw(ox.cosine(0.1, 0.0, 100))
    )
)
FULL_CHAIN = ox.accumulate(
    optax.chain(ox.collect_statistics(per_leaf=True), GUARDED_ADAMW), 3
)


@pytest.fixture
def restore_functions(tmp_path):
    return restore_with_flax, functools.partial(restore_with_orbax, tmp_path)


def train_and_migrate(old_tx, new_tx, grads=GRADS, params=None, **options):
    """Runs `old_tx` on `grads`, and returns its saved state converted for `new_tx`.

    `params` are the parameters that `new_tx` is initialized with, and default to
    `grads[0]`. `options` are passed to `migrate_state`.
    """
    saved = restore_with_flax(run_updates(old_tx, grads)[1])
    initial = new_tx.init(grads[0] if params is None else params)
    return ox.migrate_state(saved, initial, **options)


def create_accumulation(steps=4, **options):
    return ox.accumulate(IDENTITY, steps, **options)


def get_counts(state):
    return [int(count) for _, count in optax.tree.get_all_with_path(state, "count")]


def test_unchanged_state_is_carried_over_exactly(restore_functions):
    _, state = run_updates(FULL_CHAIN, GRADS)
    for saved in (state, *(restore(state) for restore in restore_functions)):
        actual = ox.migrate_state(saved, FULL_CHAIN.init(PARAMS))
        chex.assert_trees_all_equal(actual, state)
        chex.assert_trees_all_equal_dtypes(actual, state)


def test_result_has_the_shardings_of_the_initial_state():
    tx, mesh = ox.accumulate(ADAM, 2), jax.sharding.Mesh(jax.devices("cpu"), "x")
    params = jax.device_put(jnp.ones(8), jax.NamedSharding(mesh, jax.P("x")))
    state = train_and_migrate(tx, tx, [jnp.ones(8)] * 3, params)
    actual, expected = jax.tree.map(lambda x: x.sharding, (state, tx.init(params)))
    assert actual == expected


# Tests that change a threshold rule, an accumulation policy or a `reduction` argument.

CUSTOM_POLICY = ox.WindowPolicy(lambda n, window: (window.micro_step, n), lambda: 1)
HISTORY_CHANGES = {
    "rule": (clip(ox.zscore_threshold()), clip(ox.ema_threshold())),
    "rule_to_number": (clip(), clip(1.0)),
    "number_to_rule": (clip(1.0), clip(ox.geometric_threshold())),
    "per_leaf": (clip(), clip(per_leaf=True)),
    "value_rule": (
        ox.skip_spikes(ADAM),
        ox.skip_spikes(ADAM, value_threshold=ox.zscore_threshold()),
    ),
    "policy": (create_accumulation(), create_accumulation(CUSTOM_POLICY)),
    "noise_scale": (create_accumulation(ox.by_noise_scale(2, 2)), create_accumulation()),
}


@pytest.mark.parametrize("change", HISTORY_CHANGES)
def test_changed_rule_or_policy_is_rejected_unless_migrated(change, restore_functions):
    old_tx, new_tx = HISTORY_CHANGES[change]
    saved, initial = run_updates(old_tx, GRADS)[1], new_tx.init(PARAMS)
    for restore in restore_functions:
        with pytest.raises(ValueError, match=r"not match|mismatch"):
            restore(saved, initial)
    with pytest.raises(ValueError, match="migrate_state"):
        run_updates(new_tx, GRADS, state=saved, value=[1.0] * 5)
    with pytest.warns(UserWarning, match="the history of"):
        state = ox.migrate_state(saved, initial)

    (name,) = state
    for field in ("rule_state", "value_rule_state", "policy_state"):
        is_unchanged = (name, field) == ("skip", "rule_state")
        expected = getattr((saved if is_unchanged else initial)[name], field, None)
        chex.assert_trees_all_equal(getattr(state[name], field, None), expected)
    for key, value in ox.metrics(state).items():
        if key.endswith(("_steps", "_count")):
            assert value == ox.metrics(saved)[key]


@pytest.mark.parametrize(
    ("old_rule", "new_rule", "expected"),
    [
        (None, ox.quantile_threshold(0.5, window=3), 4),
        (None, ox.quantile_threshold(0.5, window=200), 3),
        (None, ox.spike_threshold(2, window=3, max_removed=1), 8),
        (ox.quantile_threshold(0.9), ox.spike_threshold(2, window=3), 8),
    ],
)
def test_window_of_norms_is_resized(old_rule, new_rule, expected):
    state = train_and_migrate(clip(old_rule), clip(new_rule), [1.0, 2.0, 3.0, 4.0, 5.0])
    (update,), _ = run_updates(clip(new_rule), [99.0], state=state)
    assert update == pytest.approx(expected)


@pytest.mark.parametrize(
    ("old_reduction", "new_reduction", "expected"),
    [("sum", "mean", 1), ("mean", "sum", 100)],
)
def test_open_window_is_converted_to_new_reduction(old_reduction, new_reduction, expected):
    old_tx, new_tx = (
        create_accumulation(reduction=x) for x in (old_reduction, new_reduction)
    )
    _, saved = run_updates(old_tx, [1.0] * 3, weight=[25] * 3)
    with pytest.raises(ValueError, match="not match"):
        restore_with_flax(saved, new_tx.init(1.0))
    state = ox.migrate_state(saved, new_tx.init(1.0))
    (update,), _ = run_updates(new_tx, [1.0], state=state, weight=[25])
    assert update == pytest.approx(expected)


def test_fixed_window_restores_directly_into_by_weight(restore_functions):
    tx = create_accumulation(ox.by_weight(3.5))
    _, saved = run_updates(create_accumulation(), [1.0] * 2)
    for restore in restore_functions:
        _, updates = jax.lax.scan(
            lambda state, grad: tx.update(grad, state, weight=2)[::-1],
            restore(saved, tx.init(1.0)),
            jnp.full(1, 3.0),
        )
        assert updates[0] == 2


def test_unmeasured_window_is_excluded_from_the_noise_scale():
    tx = create_accumulation(ox.by_noise_scale(4, 4))
    with pytest.warns(UserWarning, match="history of its policy"):
        state = train_and_migrate(create_accumulation(), tx, [5.0] * 3)
    updates, state = run_updates(tx, [5.0, 1.0, 3.0, 1.0, 3.0], state=state)
    assert updates[0] == 5
    assert ox.metrics(state)["accumulate/noise_scale"] == pytest.approx(4 / 11)


# Tests that change the parameter tree between saving and restoring.


def test_per_leaf_history_follows_the_path_of_its_leaf(restore_functions):
    tx, grads = clip(per_leaf=True), {"b": 0.001, "z": 100.0}
    saved, initial = run_updates(tx, [{"a": 1.0, "b": 0.001}] * 5)[1], tx.init(grads)
    for restore in restore_functions:
        with pytest.raises(ValueError, match="not match"):
            restore(saved, initial)
    with pytest.raises(ValueError, match="migrate_state"):
        tx.update(grads, saved)
    with pytest.warns(UserWarning, match="history of 'z'"):
        state = ox.migrate_state(saved, initial)
    chex.assert_trees_all_close(tx.update(grads, state)[0], {"b": 0.001, "z": 1})
    state = ox.migrate_state(saved, initial, renamed={"a": "z"})
    chex.assert_trees_all_close(tx.update(grads, state)[0], {"b": 0.001, "z": 1.75})


def test_stacked_layers_keep_their_histories_after_a_rename():
    tx = optax.chain(ox.collect_statistics(stacked=True), clip(stacked=True))
    layers = jnp.arange(1.0, 13.0)[:, None] * jnp.ones((12, 2))
    old_grads, grads = [{"value": layers, "b": -layers}], [{"a": layers, "b": -layers}]
    state = train_and_migrate(tx, tx, old_grads * 2, grads[0], renamed={"value": "a"})
    chex.assert_trees_all_close(state, run_updates(tx, grads * 2)[1], atol=1e-5)


def test_renamed_layer_keeps_its_state():
    grads = [{"dense": x["layer"], "gain": x["gain"]} for x in GRADS]
    saved = restore_with_flax(run_updates(FULL_CHAIN, GRADS)[1])
    initial = FULL_CHAIN.init(grads[0])
    with pytest.raises(ValueError, match=r"open window .* mu/layer/bias.*renamed="):
        ox.migrate_state(saved, initial)
    state = ox.migrate_state(saved, initial, renamed={"layer": "dense"})
    chex.assert_trees_all_close(state, run_updates(FULL_CHAIN, grads)[1], rtol=1e-5)


def test_new_layer_is_initialized_and_removed_layer_is_dropped():
    params = {"layer": PARAMS["layer"], "adapter": jnp.ones(3)}
    _, saved = run_updates(FULL_CHAIN, GRADS)
    with pytest.warns(UserWarning, match="mu/adapter"):
        state = ox.migrate_state(saved, FULL_CHAIN.init(params), renamed={"gain": None})
    expected = {"layer": optax.tree.get(saved, "mu")["layer"], "adapter": jnp.zeros(3)}
    chex.assert_trees_all_equal(optax.tree.get(state, "mu"), expected)
    _, state = run_updates(FULL_CHAIN, [params], state=state)
    assert ox.accumulation_status(state).step_count == 2


def test_nested_parameter_named_value_is_not_mistaken_for_a_flax_box():
    grads = [{"head": {"value": 1.0}}]
    with pytest.warns(UserWarning, match="mu/head/policy"):
        state = train_and_migrate(
            ADAM, ADAM, grads, {"head": {"value": 1.0, "policy": 1.0}}
        )
    chex.assert_trees_all_close(state[0].mu, {"head": {"value": 0.1, "policy": 0}})
    state = train_and_migrate(ADAM, ADAM, grads, {"v": 1.0}, renamed={"head/value": "v"})
    chex.assert_trees_all_close(state[0].mu, {"v": 0.1})


@pytest.mark.parametrize(
    ("old_name", "new_name", "layer"),
    [
        ("value", None, {"kernel": 2.0}),
        ("value", "critic", {"kernel": 2.0}),
        ("value", None, 2.0),
        ("value", "critic", 2.0),
        ("critic", "value", 2.0),
        ("count", "critic", 2.0),
        ("learning_rate", None, 2.0),
    ],
)
def test_renaming_a_top_level_layer_keeps_step_counts(old_name, new_name, layer):
    tx = ox.accumulate(inject(optax.adam)(ox.linear(0.1, 0.0, 10)), 2)
    old_grads = {"policy": 1.0, old_name: layer}
    new_grads = {"policy": 1.0} | ({new_name: layer} if new_name else {})
    state = train_and_migrate(
        tx, tx, [old_grads] * 5, new_grads, renamed={old_name: new_name}
    )
    chex.assert_trees_all_close(state, run_updates(tx, [new_grads] * 5)[1])


# Tests that change the transformations in an `optax.chain` between saving and restoring.


def test_moments_are_found_in_a_longer_chain():
    adam = optax.adam(ox.linear(1.0, 0.0, 9))
    tx = ox.accumulate(optax.chain(*[IDENTITY] * 10, clip(99.0), ox.lazy_rows(adam)), 1)
    with pytest.warns(UserWarning, match="state at 'accumulate'; the state at .*/clip'"):
        state = train_and_migrate(adam, tx)
    expected = run_updates(adam, GRADS * 2)[0][5:]
    chex.assert_trees_all_close(run_updates(tx, GRADS, state=state)[0], expected, atol=1e-6)


def test_state_without_arrays_resumes():
    saved, tx = optax.sgd(0.1).init(PARAMS), optax.chain(clip(), optax.sgd(0.1, 0.9))
    assert ox.migrate_state(saved, saved) == saved
    for source in (saved, restore_with_flax(saved)):
        with pytest.warns(UserWarning, match="Not carried over: the state at '0/clip'"):
            state = ox.migrate_state(source, tx.init(PARAMS))
        chex.assert_trees_all_equal(state, tx.init(PARAMS))


@pytest.mark.parametrize(
    ("old_tx", "new_tx", "message"),
    [
        (ox.master_weights(ADAM), ADAM, "master/gain"),
        (ox.master_weights(ADAM), ox.master_weights(ADAM), "master/gain"),
        (optax.chain(ox.master_weights(ADAM), ox.round_stochastically()), ADAM, "rounded"),
        (ox.dynamic_loss_scale(ADAM, initial=1.0), ADAM, "the state at 'loss_scale'"),
    ],
    ids=["master_removed", "master_unused", "rounding_removed", "loss_scale_removed"],
)
def test_half_precision_run_resumes_in_float32_with_its_moments(old_tx, new_tx, message):
    _, saved = run_updates(old_tx, optax.tree.cast(GRADS, jnp.bfloat16))
    with pytest.warns(UserWarning, match=message):
        state = ox.migrate_state(restore_with_flax(saved), new_tx.init(PARAMS))
    for field in ("count", "mu", "nu"):
        chex.assert_trees_all_equal(*(optax.tree.get(x, field) for x in (state, saved)))


def test_adam_resumes_with_and_without_low_precision_state():
    tx = ox.low_precision_state(ADAM)
    _, saved = run_updates(ADAM, GRADS)
    with pytest.warns(UserWarning, match="precision of mu, now bfloat16"):
        state = ox.migrate_state(restore_with_flax(saved), tx.init(PARAMS))
    expected, _ = run_updates(ADAM, GRADS, state=saved)
    chex.assert_trees_all_close(run_updates(tx, GRADS, state=state)[0], expected, atol=2e-3)

    with pytest.warns(UserWarning, match="Not carried over: step"):
        restored = ox.migrate_state(restore_with_flax(state), ADAM.init(PARAMS))
    chex.assert_trees_all_close(restored, saved, rtol=2**-8)
    chex.assert_trees_all_equal_dtypes(restored, saved)


def test_stabilize_optimizer_resumes_with_other_options():
    old_tx = ox.stabilize_optimizer(ADAM, accumulation_steps=2)
    new_tx = ox.stabilize_optimizer(
        ADAM,
        accumulation_steps=2,
        loss_scale=True,
        freeze_mask={"layer": False, "gain": True},
    )
    _, saved = run_updates(old_tx, GRADS)
    initial = new_tx.init(optax.tree.cast(PARAMS, jnp.float16))
    with pytest.warns(UserWarning, match="loss_scale.* master/layer/bias.* mu/gain"):
        state = ox.migrate_state(restore_with_flax(saved), initial)
    metrics, saved_metrics = ox.metrics(state), ox.metrics(saved)
    for key in ("accumulate/micro_step", "clip/total_steps", "skip/norm", "grad/norm"):
        assert metrics[key] == saved_metrics[key] > 0
    chex.assert_trees_all_equal(*(optax.tree.get(x, "nu")["layer"] for x in (state, saved)))


def test_lower_precision_of_moments_warns():
    with pytest.warns(UserWarning, match="precision of nu, now float16"):
        train_and_migrate(ADAM, ADAM, [1.0], jnp.float16(1))


def test_states_of_one_name_are_matched_by_partition_label():
    def create_partition(grads):
        tx = clip(ox.quantile_threshold(0.5))
        return optax.partition(dict.fromkeys(grads, tx), {key: key for key in grads})

    old_grads = {"body": 100.0, "head": 0.01}
    grads = {"adapter": 1.0, **old_grads}
    tx = create_partition(grads)
    with pytest.warns(UserWarning, match="adapter"):
        state = train_and_migrate(create_partition(old_grads), tx, [old_grads] * 2, grads)
    chex.assert_trees_all_close(tx.update(grads, state)[0], grads)


SCHEDULED_ADAM = optax.adam(ox.linear(0.1, 0.0, 20))


@pytest.mark.parametrize(
    "freeze",
    [
        lambda tx: optax.selective_transform(
            tx, freeze_mask={"layer": False, "gain": True}
        ),
        lambda tx: optax.masked(tx, {"layer": True, "gain": False}),
    ],
    ids=["selective_transform", "masked"],
)
def test_freezing_and_unfreezing_keep_the_state_of_other_parameters(freeze):
    tx = ox.accumulate(optax.chain(clip(99.0), SCHEDULED_ADAM), 2)
    expected = [x["layer"] for x in run_updates(tx, GRADS * 2)[0][5:]]
    for old_tx, new_tx in [(tx, freeze(tx)), (freeze(tx), tx)]:
        with pytest.warns(UserWarning, match="open window .*'gain'.* mu/gain"):
            state = train_and_migrate(old_tx, new_tx)
        updates, _ = run_updates(new_tx, GRADS, state=state)
        chex.assert_trees_all_close([x["layer"] for x in updates], expected, atol=1e-7)


def test_splitting_and_merging_partitions_keeps_moments_and_counts():
    optimizers = {"a": SCHEDULED_ADAM, "b": SCHEDULED_ADAM}
    partition = optax.partition(optimizers, {"layer": "a", "gain": "b"})
    for old_tx, new_tx in [(SCHEDULED_ADAM, partition), (partition, SCHEDULED_ADAM)]:
        state = train_and_migrate(old_tx, new_tx)
        chex.assert_trees_all_close(state, run_updates(new_tx, GRADS)[1], atol=1e-7)


def test_new_schedule_does_not_take_the_count_of_another():
    rate = ox.linear(1.0, 0.0, 10)
    with pytest.warns(UserWarning, match="count at '1'"):
        state = train_and_migrate(optax.adamw(rate), optax.adamw(rate, weight_decay=rate))
    assert get_counts(state) == [5, 0, 5]


def test_schedule_keeps_its_count_when_it_becomes_injected():
    tx = inject(optax.adam)(ox.linear(0.1, 0.0, 20))
    with pytest.warns(UserWarning, match="hyperparams/b1"):
        state = train_and_migrate(SCHEDULED_ADAM, tx)
    assert state.hyperparams_states["learning_rate"].count == 5
    with pytest.warns(UserWarning, match="hyperparams/b1"):
        assert get_counts(ox.migrate_state(state, SCHEDULED_ADAM.init(PARAMS))) == [5, 5]


def test_changed_injected_constant_warns_with_both_values():
    old_tx, new_tx = inject(optax.adam)(0.1), inject(optax.adam)(0.001)
    message = r"learning_rate keeps its saved value 0\.1, .* created with 0\.001"
    with pytest.warns(UserWarning, match=message):
        state = train_and_migrate(old_tx, new_tx)
    assert state.hyperparams["learning_rate"] == np.float32(0.1)
    state = train_and_migrate(old_tx, new_tx, discard=["hyperparams/learning_rate"])
    assert state.hyperparams["learning_rate"] == np.float32(0.001)
    assert get_counts(state) == [5, 5]


def test_injected_schedule_does_not_overwrite_a_new_constant():
    old_tx, new_tx = inject(optax.adam)(ox.linear(1.0, 0.0, 10)), inject(optax.adam)(0.001)
    with pytest.warns(UserWarning, match="schedule of hyperparams/learning_rate"):
        state = train_and_migrate(old_tx, new_tx)
    assert state.hyperparams["learning_rate"] == np.float32(0.001)


def test_another_state_class_with_the_same_fields_warns():
    _, saved = run_updates(ADAM, GRADS)
    with pytest.warns(UserWarning, match="nu was saved by a ScaleByAdamState .*Belief"):
        ox.migrate_state(saved, optax.adabelief(0.1).init(PARAMS))


@pytest.mark.parametrize(
    ("old_tx", "new_tx", "discard", "expected_counts"),
    [
        (SCHEDULED_ADAM, optax.sgd(ox.constant(0.1)), ["mu", "nu"], [5]),
        (optax.lion(0.1), ADAM, ["mu"], [0]),
        (optax.chain(ADAM, optax.ema(0.9)), ADAM, ["ema"], [5]),
        (ox.accumulate(ADAM, 2), ADAM, ["accumulate"], [2]),
    ],
    ids=["adam_to_sgd", "lion_to_adam", "ema_removed", "open_window"],
)
@pytest.mark.filterwarnings("ignore:Not carried over")
def test_unmatched_progress_raises_until_it_is_discarded(
    old_tx, new_tx, discard, expected_counts
):
    with pytest.raises(ValueError, match="no state that matches") as error:
        train_and_migrate(old_tx, new_tx)
    assert f"discard={discard}" in str(error.value)
    assert get_counts(train_and_migrate(old_tx, new_tx, discard=discard)) == expected_counts


def test_reshaped_parameter_raises_until_it_is_dropped():
    params = {**PARAMS, "gain": jnp.ones(2)}
    with pytest.raises(ValueError, match=r"shape \(\), which is now \(2,\).*renamed="):
        train_and_migrate(ADAM, ADAM, params=params)
    with pytest.warns(UserWarning, match="mu/gain"):
        train_and_migrate(ADAM, ADAM, params=params, renamed={"gain": None})


def test_invalid_arguments_raise():
    state = clip().init(1.0)
    with pytest.raises(ValueError, match=r"saved must be .* got None"):
        ox.migrate_state(None, state)
    with pytest.raises(ValueError, match="has a bytes"):
        ox.migrate_state(b"serialized", state)
    with pytest.raises(ValueError, match="fresh must hold the values"):
        ox.migrate_state(state, jax.eval_shape(clip().init, 1.0))
    with pytest.raises(ValueError, match="one run at a time"):
        ox.migrate_state(jax.tree.map(lambda x: np.stack([x, x]), state), state)
    with pytest.raises(ValueError, match="discard must be a list"):
        ox.migrate_state(state, state, discard="clip")


# Tests that migrate the state of Flax NNX objects.


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def train_nnx_optimizer(nnx, model, tx):
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))
    for _ in range(4):
        step(model, optimizer)
    return nnx.state(optimizer)


@pytest.mark.slow
def test_nnx_optimizer_is_carried_over_exactly(nnx, tmp_path):
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    saved = train_nnx_optimizer(nnx, model, FULL_CHAIN)
    optimizer = nnx.Optimizer(model, FULL_CHAIN, wrt=nnx.Param)
    restored = restore_with_orbax(tmp_path, saved)
    nnx.update(optimizer, ox.migrate_state(restored, nnx.state(optimizer)))
    chex.assert_trees_all_equal(nnx.state(optimizer), saved)

    saved, initial = (
        nnx.state(nnx.Optimizer(model, tx, wrt=nnx.Param)) for tx in HISTORY_CHANGES["rule"]
    )
    with pytest.raises(ValueError, match="not match"):
        restore_with_orbax(tmp_path, saved, initial)


def test_nnx_optimizer_resumes_with_renamed_and_frozen_parameters(nnx, tmp_path):
    def create_model(name):
        return nnx.Dict({key: nnx.Param(jnp.ones(2)) for key in ("body", name)})

    def create_freeze_mask(params):
        return jax.tree.map_with_path(lambda path, _: path[0].key == "body", params)

    saved = restore_with_orbax(
        tmp_path, train_nnx_optimizer(nnx, create_model("value"), ADAM)
    )
    model = create_model("critic")
    tx = optax.selective_transform(ADAM, freeze_mask=create_freeze_mask(nnx.state(model)))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    with pytest.warns(UserWarning, match="Not carried over: mu/body; nu/body.$"):
        state = ox.migrate_state(saved, nnx.state(optimizer), renamed={"value": "critic"})
    nnx.update(optimizer, state)
    count, mu, _ = jax.tree.leaves(optimizer.opt_state)
    assert optimizer.step[...] == count == 4
    np.testing.assert_array_equal(mu, saved["opt_state"]["0"]["mu"]["value"]["value"])
