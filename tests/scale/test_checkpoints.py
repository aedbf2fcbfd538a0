import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext as ox
from tests.helpers import run_updates
from tests.scale import problem
from tests.scale.problem import BATCHES, PARAMS, SHARDED, TX, make_mesh, shard_tree

serialization = pytest.importorskip("flax.serialization", exc_type=ImportError)


@pytest.mark.slow
def test_window_resumes_on_another_mesh(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint", exc_type=ImportError)
    step = problem.jitted_step

    def initialize_run(mesh):
        params = shard_tree(PARAMS, mesh, SHARDED)
        return params, TX.init(params)

    def shard_like(template, tree):
        return jax.device_put(tree, jax.tree.map(lambda leaf: leaf.sharding, template))

    saved = shard_like(
        initialize_run(make_mesh()),
        problem.train_model(step, PARAMS, TX.init(PARAMS), BATCHES[:7]),
    )
    assert ox.accumulation_status(saved).micro_step == 1

    initial = initialize_run(make_mesh(shape=(1, 4)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "run", initial)
    from_flax = shard_like(
        initial, serialization.from_bytes(initial, serialization.to_bytes(saved))
    )
    for restored in (from_orbax, from_flax):
        problem.assert_state_sharding(initial[0], restored)
        problem.assert_equals_one_device(*problem.train_model(step, *restored, BATCHES[7:]))


def create_rule(size):
    return ox.quantile_threshold(window=size)


def compute_resumed_update(old, old_grad, new, new_grad):
    """Returns the update of optimizer `new` for `new_grad`, after restoring a checkpoint.

    The checkpoint is the state of optimizer `old` after 3 steps on `old_grad`.
    """
    saved = serialization.to_bytes(run_updates(old, [old_grad] * 3)[1])
    state = serialization.from_bytes(new.init(new_grad), saved)
    return run_updates(new, [new_grad], state=state)[0][0]


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda n: (ox.clip_by_adaptive_norm(create_rule(n)), 1.0), "window is 2, .* of 4"),
        (lambda n: (ox.skip_spikes(optax.identity(), create_rule(n)), 1.0), "window is 2"),
        (lambda n: (ox.clip_by_adaptive_norm(per_leaf=True), [1.0] * n), "clip/leaf_paths"),
        (lambda n: (ox.accumulate(optax.identity(), 4), jnp.ones(n)), r"has shape \(4,\)"),
        (lambda n: (ox.collect_statistics(stacked=True), jnp.ones(n)), "other leaves"),
    ],
    ids=["clip", "skip", "leaves", "accumulator", "layers"],
)
def test_resized_buffer_raises(create, message):
    with pytest.raises(ValueError, match=message):
        compute_resumed_update(*create(4), *create(2))


@pytest.mark.parametrize(("steps", "expected"), [(2, 2), (4, 2), (5, 0)])
def test_resized_accumulation_window_keeps_its_gradient(steps, expected):
    old, new = (ox.accumulate(optax.identity(), n) for n in (8, steps))
    assert compute_resumed_update(old, 1.0, new, 5.0) == expected
