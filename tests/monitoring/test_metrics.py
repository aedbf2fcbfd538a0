import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext as ox
from tests.helpers import run_updates

injected_sgd = optax.inject_hyperparams(optax.sgd)


def get_hyperparams(tx, params=1.0):
    metrics = ox.fetch_metrics(tx.init(params))
    return {key: value for key, value in metrics.items() if key.startswith("hyperparams/")}


def test_metrics_are_found_in_any_nesting():
    sgd = injected_sgd(ox.linear(1.0, 0.0, 4))
    inner = optax.chain(ox.collect_statistics(), ox.clip_by_adaptive_norm(1.0), sgd)
    tx = optax.MultiSteps(ox.accumulate(optax.apply_if_finite(inner, 3), 2), 1)
    metrics = ox.metrics(run_updates(tx, [3.0] * 4)[1])
    assert metrics["grad/norm"] == metrics["clip/pre_clip_norm"] == 3
    assert metrics["grad/measured_at"] == metrics["clip/clipping_frequency"] == 1
    assert metrics["accumulate/step_count"] == 2
    assert metrics["hyperparams/learning_rate"] == 0.75


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: tx,
        lambda tx: optax.named_chain(("first", optax.identity()), ("second", tx)),
        lambda tx: ox.stabilize_optimizer(tx, accumulation_steps=2, freeze_mask=False),
    ],
    ids=["alone", "named_chain", "stabilize_optimizer"],
)
def test_hyperparameter_keys_have_only_the_partition_label(wrap):
    groups = {
        "muon": injected_sgd(1.0),
        "adam": optax.chain(optax.clip(1), injected_sgd(2.0)),
    }
    tx = wrap(optax.partition(groups, ["muon", "adam"]))
    assert get_hyperparams(tx, [jnp.ones(1)] * 2) == {
        "hyperparams/muon/learning_rate": 1,
        "hyperparams/adam/learning_rate": 2,
    }


def test_hyperparameter_keys_in_one_chain_have_its_names_or_indices():
    named = optax.named_chain(("a", injected_sgd(1.0)), ("b", injected_sgd(2.0)))
    assert get_hyperparams(ox.skip_spikes(named)) == {
        "hyperparams/a/learning_rate": 1,
        "hyperparams/b/learning_rate": 2,
    }
    assert get_hyperparams(
        ox.skip_spikes(optax.chain(injected_sgd(1.0), injected_sgd(2.0)))
    ) == {
        "hyperparams/0/learning_rate": 1,
        "hyperparams/1/learning_rate": 2,
    }


def test_errors_name_the_cause():
    duplicates = optax.chain(ox.collect_statistics("x"), ox.clip_by_adaptive_norm(name="x"))
    with pytest.raises(ValueError, match="Two transformations are named 'x'"):
        ox.metrics(duplicates.init(1.0))
    with pytest.raises(ValueError, match="nothing to report in this dict"):
        ox.metrics({"w": 1.0})


def test_fetch_metrics_returns_the_same_values_as_python_numbers():
    grads = {"a": jnp.arange(3.0), "b": jnp.ones((2, 2))}
    tx = optax.chain(
        ox.collect_statistics(stacked={"a": False, "b": True}), ox.clip_by_adaptive_norm()
    )
    _, state = tx.update(grads, tx.init(grads))
    fetched = ox.fetch_metrics(state)
    assert fetched == {key: value.item() for key, value in ox.metrics(state).items()}
    assert set(map(type, fetched.values())) == {int, float}
    with pytest.raises(ValueError, match="call metrics instead"):
        jax.jit(ox.fetch_metrics)(state)


def test_vmapped_state_reports_a_vector_of_hyperparameters():
    metrics = ox.metrics(jax.vmap(injected_sgd(0.5).init)(jnp.ones((3, 2))))
    assert metrics["hyperparams/learning_rate"].tolist() == [0.5] * 3
