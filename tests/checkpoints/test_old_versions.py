"""Tests resuming from the checkpoints in `tests/data`, which earlier releases saved."""

import functools
import pickle
import zipfile

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from optax_ext._checkpoints.pickles import LEGACY_CLASSES
from tests.checkpoints.serialization import (
    flax_serialization,
    load_with_orbax,
    restore_with_flax,
)
from tests.helpers import DATA_DIRECTORY, create_random_tree, run_updates

clip = ox.clip_by_adaptive_norm


def load_pickle(name):
    return pickle.loads((DATA_DIRECTORY / name).read_bytes())


def load_state(path, target=None):
    """Reads the Orbax directory, pickle or MessagePack file at `path`."""
    if path.is_dir():
        return load_with_orbax(path, target)
    if path.suffix == ".pickle":
        return pickle.loads(path.read_bytes())
    return restore_with_flax(flax_serialization.msgpack_restore(path.read_bytes()), target)


def extract_archive(name, directory):
    with zipfile.ZipFile(DATA_DIRECTORY / name) as archive:
        archive.extractall(directory)


def create_default_chain(per_leaf_name, schedule, accumulation_steps):
    clipped = optax.chain(
        clip(), clip(per_leaf=True, name=per_leaf_name), optax.adamw(schedule)
    )
    inner = optax.chain(ox.collect_statistics(per_leaf=True), ox.skip_spikes(clipped))
    return ox.accumulate(inner, accumulation_steps)


VERSION_1_TX = create_default_chain("each", ox.cosine(0.1, 0.0, 100), 3)


@pytest.mark.parametrize("source", ["orbax", "flax.msgpack"])
def test_version_1_resumes_in_mid_window_with_the_same_update(source, tmp_path):
    # Release 0.2.0 saved the state in this archive after 121 micro-batches. When that
    # release continued the run, it clipped the next optimizer update.
    extract_archive("state_v1_defaults.zip", tmp_path)
    params = create_random_tree(0)
    initial = VERSION_1_TX.init(params)
    with pytest.raises(ValueError, match="do not match"):
        load_state(tmp_path / source, initial)

    state = ox.migrate_state(load_state(tmp_path / source), initial)
    grads = [create_random_tree(seed, scale=3) for seed in (121, 122)]
    updates, next_state = run_updates(
        VERSION_1_TX, grads, params=params, state=state, weight=[2.0] * 2
    )
    expected = load_state(tmp_path / "next_update.msgpack")
    chex.assert_trees_all_close(updates[-1], expected, rtol=1e-5)
    counts = [ox.clipping_stats(x, name="clip")[:2] for x in (state, next_state)]
    assert counts == [(40, 0), (41, 1)]


# Release 0.3.0 saved the state in `state_v3_defaults.zip` after 609 optimizer updates of 4
# micro-batches each, plus 2 more micro-batches. `params.npz` in that archive has the
# parameters at that point and after each of the next 82 micro-batches.
VERSION_3_TX = create_default_chain("per_leaf", ox.cosine(0.01, 0.0, 1000), 4)
VERSION_3_MICRO_BATCH_COUNT = 4 * 609 + 2


def create_version_3_gradient(index):
    """Returns the gradient of micro-batch `index` in the run of `state_v3_defaults.zip`.

    The run accumulates 4 micro-batches for each optimizer update. The gradients of every
    tenth update are 20 times as large as the others.
    """
    scale = 2.0 if index // 4 % 10 == 9 else 0.1
    return {
        "bias": np.float32(scale * (1 + 0.1 * np.sin(index * np.arange(1, 3)))),
        "kernel": np.float32(
            scale * (1 + 0.1 * np.cos(index * np.arange(1, 7).reshape(3, 2)))
        ),
    }


@jax.jit
def run_version_3_step(params, state, grads):
    updates, state = VERSION_3_TX.update(grads, state, params)
    return optax.apply_updates(params, updates), state


@pytest.mark.parametrize("source", ["orbax", "orbax_nnx", "flax.msgpack", "state.pickle"])
def test_version_3_resumes_in_mid_window_to_the_same_parameters(source, tmp_path):
    extract_archive("state_v3_defaults.zip", tmp_path)
    with np.load(tmp_path / "params.npz") as file:
        expected = dict(file)
    params = {name: jnp.asarray(history[0]) for name, history in expected.items()}
    saved, initial = load_state(tmp_path / source), VERSION_3_TX.init(params)
    if source == "orbax_nnx":
        state = migrate_into_nnx_optimizer(saved, params, initial)
    else:
        with pytest.raises(ValueError, match="migrate_state"):
            jax.eval_shape(run_version_3_step, params, saved, params)
        state = ox.migrate_state(saved, initial)
    assert ox.accumulation_status(state).micro_step == 2

    # These 82 micro-batches include three optimizer updates with 20 times the usual
    # gradient norm. The first is the update that was partly accumulated when the state was
    # saved.
    for offset in range(82):
        grads = create_version_3_gradient(VERSION_3_MICRO_BATCH_COUNT + offset)
        params, state = run_version_3_step(params, state, grads)
        for name, history in expected.items():
            np.testing.assert_allclose(params[name], history[offset + 1], rtol=1e-5)
    metrics = ox.metrics(state)
    assert (metrics["skip/skipped_steps"], metrics["clip/clipped_steps"]) == (15, 48)
    assert metrics["clip/current_threshold"] == pytest.approx(3.18684, rel=1e-3)


def test_version_3_chain_resumes_as_stabilize_optimizer(tmp_path):
    extract_archive("state_v3_defaults.zip", tmp_path)
    with np.load(tmp_path / "params.npz") as file:
        expected = dict(file)
    params = {name: jnp.asarray(history[0]) for name, history in expected.items()}
    tx = ox.stabilize_optimizer(
        optax.chain(
            clip(per_leaf=True, name="per_leaf"), optax.adamw(ox.cosine(0.01, 0.0, 1000))
        ),
        statistics=ox.collect_statistics(per_leaf=True),
        accumulation_steps=4,
    )
    state = ox.migrate_state(load_state(tmp_path / "flax.msgpack"), tx.init(params))
    grads = [create_version_3_gradient(VERSION_3_MICRO_BATCH_COUNT + i) for i in range(2)]
    updates, _ = run_updates(tx, grads, params=params, state=state)
    for name, history in expected.items():
        np.testing.assert_allclose(params[name] + updates[1][name], history[2], rtol=1e-5)


def migrate_into_nnx_optimizer(saved, params, initial):
    """Migrates the checkpoint `saved` into a new `nnx.Optimizer` for `params`.

    Returns the optimizer's `opt_state` as plain arrays with the tree structure of
    `initial`.
    """
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Dict({name: nnx.Param(value) for name, value in params.items()})
    optimizer = nnx.Optimizer(model, VERSION_3_TX, wrt=nnx.Param)
    nnx.update(optimizer, ox.migrate_state(saved, nnx.state(optimizer)))
    leaves = jax.tree.leaves(optimizer.opt_state)
    return jax.tree.unflatten(jax.tree.structure(initial), leaves)


def test_version_1_per_leaf_histories_restart_after_a_rename():
    tx, grads = clip(per_leaf=True), {"b": 0.001, "z": 1.0}
    saved = restore_with_flax(run_updates(tx, [{"a": 1.0, "b": 0.001}] * 5)[1])
    del saved["clip"]["leaf_paths"], saved["clip"]["config"]
    with pytest.warns(UserWarning, match="history of 'clip'"):
        state = ox.migrate_state(saved, tx.init(grads), renamed={"a": "z"})
    chex.assert_trees_all_close(tx.update(grads, state)[0], grads)


def test_version_1_pickle_resumes():
    saved = load_pickle("state_v1.pickle")
    inner = optax.chain(clip(9.0), ox.lazy_rows(optax.sgd(1.0)))
    tx = ox.accumulate(optax.chain(ox.collect_statistics(), ox.skip_spikes(inner, 9.0)), 2)
    grad = jnp.array([3.0, 4.0])
    with pytest.raises(ValueError, match="migrate_state"):
        tx.update(grad, saved, grad)
    updates, _ = tx.update(grad, ox.migrate_state(saved, tx.init(grad)), grad)
    # The saved state had accumulated the gradient [1, 2]. Its mean with `grad` is [2, 3].
    np.testing.assert_array_equal(updates, [-2, -3])


@functools.cache
def run_every_transformation():
    """Repeats the run that `state_v2.pickle` and `state_v3.pickle` were saved from."""
    guarded = optax.chain(
        clip(ox.spike_threshold(initial=jnp.inf)),
        clip(ox.zscore_threshold(), per_leaf=True, name="per_leaf"),
        optax.inject_hyperparams(optax.scale)(ox.on_weight(ox.linear(0.1, 0.0, 100))),
        ox.lazy_rows(optax.trace(0.5)),
        ox.rowwise_adagrad(0.1),
    )
    inner = optax.chain(
        ox.collect_statistics(per_leaf=True),
        ox.skip_spikes(guarded, value_threshold=ox.ema_threshold()),
    )
    accumulated = ox.accumulate(ox.master_weights(inner), ox.by_noise_scale(2, 2))
    tx = optax.chain(
        ox.dynamic_loss_scale(accumulated, initial=1.0), ox.round_stochastically()
    )
    grads = [
        {"w": jnp.array([i, 2 * i], jnp.bfloat16), "t": jnp.full((2, 2), i, jnp.float32)}
        for i in (1, 2, 3)
    ]
    return tx, grads[0], run_updates(tx, grads, weight=[2.0] * 3, value=[1.0] * 3)[1]


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, 3])
def test_pickle_with_every_state_class_is_carried_over(version):
    tx, params, expected = run_every_transformation()
    saved = load_pickle(f"state_v{version}.pickle")
    with pytest.raises(ValueError, match="migrate_state"):
        jax.eval_shape(lambda: tx.update(params, saved, params, weight=1.0, value=1.0))
    chex.assert_trees_all_close(
        ox.migrate_state(saved, tx.init(params)), expected, rtol=1e-5
    )


def test_pickled_schedules_of_release_0_3_0_load():
    saved = load_pickle("schedules_v3.pickle")
    record = ox.ScheduleRecord.from_json(saved["json"])
    assert saved["record"] == record
    assert saved["on_weight"] == ox.on_weight(record.schedule)
    np.testing.assert_allclose(saved["record"].schedule(np.arange(15)), saved["values"])


def test_every_legacy_class_name_can_be_unpickled():
    for name in LEGACY_CLASSES:
        module, _, class_name = f"optax_ext.{name}".rpartition(".")
        # In the text protocol of pickle, `c` loads a global and `.` ends the stream.
        assert isinstance(pickle.loads(f"c{module}\n{class_name}\n.".encode()), type)
