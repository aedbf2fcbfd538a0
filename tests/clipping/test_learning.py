"""Tests that the default clipping and skipping do not prevent a model from learning."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from benchmarks import rare_cases

pytestmark = pytest.mark.optimized


def add_clipping(inner, threshold=None):
    return optax.chain(ox.clip_by_adaptive_norm(threshold), inner)


ADAM = optax.adam(1e-3)
OPTIMIZERS = {
    "bare": ADAM,
    "clip": add_clipping(ADAM),
    "skip": ox.skip_spikes(ADAM),
    "median": add_clipping(ADAM, ox.quantile_threshold(0.5, multiplier=1.75)),
}
train = jax.jit(rare_cases.train_on_rare_labels, static_argnames=("tx", "batch_size"))


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "batch_size"), [(1e-4, 32), (2e-3, 128), (1e-2, 32)])
def test_rare_labels_are_learned_and_not_forgotten(rate, batch_size):
    def train_seeds(name, initial_params, seeds):
        results = [
            train(OPTIMIZERS[name], params, seed, positive_rate=rate, batch_size=batch_size)
            for params, seed in zip(initial_params, seeds, strict=True)
        ]
        return [params for params, _ in results], np.mean([loss for _, loss in results])

    initial_params = list(map(rare_cases.init_network, range(3)))
    # The second iteration starts from the parameters that the "bare" optimizer, which
    # neither clips nor skips, trained in the first iteration.
    for seeds in (range(3), range(3, 6)):
        trained_params, bare_loss = train_seeds("bare", initial_params, seeds)
        for name in ("clip", "skip"):
            assert train_seeds(name, initial_params, seeds)[1] < 1.15 * bare_loss, name
        # Clipping at the median norm must raise the loss. This confirms that the training
        # problem can detect a harmful threshold.
        if rate == 2e-3:
            assert train_seeds("median", initial_params, seeds)[1] > 3 * bare_loss
        initial_params = trained_params


@pytest.mark.slow
def test_grpo_reaches_the_reward_of_the_bare_optimizer():
    def compute_rewards(tx):
        train_seed = jax.jit(functools.partial(rare_cases.train_with_grpo, tx))
        return np.array([train_seed(seed) for seed in range(8)])

    expected = compute_rewards(optax.adam(0.02))
    actual = compute_rewards(ox.skip_spikes(add_clipping(optax.adam(0.02))))
    assert actual.min() > 0.89
    assert actual.mean() > expected.mean() - 0.01


@pytest.mark.slow
def test_a_dataset_that_comes_in_blocks_is_learned():
    def compute_loss(tx):
        return rare_cases.train_on_task_blocks(tx, rare_cases.init_network(0), 0)[1]

    assert compute_loss(ox.skip_spikes(add_clipping(ADAM))) < 1.05 * compute_loss(ADAM)


def test_clipping_barely_delays_sgd_on_a_summed_loss():
    def compute_loss(params, _=None):
        return 500 * jnp.sum((params - 1) ** 2)  # The first gradient has norm 1,000.

    def compute_final_loss(tx):
        params, _ = rare_cases.run_training(tx, compute_loss, jnp.zeros(1), jnp.arange(20))
        return compute_loss(params)

    sgd = optax.sgd(5e-5)
    assert compute_final_loss(add_clipping(sgd)) < 1.15 * compute_final_loss(sgd)


def test_full_batch_regression_is_rarely_skipped():
    rng = np.random.default_rng(0)
    inputs, *params = (np.float32(rng.normal(0, 0.5, n)) for n in [(256, 8), (8, 32), 32])

    def compute_loss(params, _):
        predictions = jnp.tanh(inputs @ params[0]) @ params[1]
        return jnp.mean((predictions - np.sin(inputs.sum(1))) ** 2)

    tx = ox.skip_spikes(optax.adam(0.1))
    _, state = rare_cases.run_training(tx, compute_loss, params, jnp.arange(3000))
    assert ox.metrics(state)["skip/skipped_steps"] < 30


@pytest.mark.parametrize(
    ("wrap", "kind"),
    [(add_clipping, "recurring_clipping"), (ox.skip_spikes, "recurring_skips")],
)
def test_diagnose_reports_the_lost_rewards_of_a_bandit(wrap, kind):
    def compute_loss(logits, key):
        """Returns the REINFORCE loss for one action (`arm`) sampled from `logits`.

        Arm 0 has a reward of 200 with probability 0.01. The other arms always have reward
        1.
        """
        arm_key, reward_key = jax.random.split(key)
        arm = jax.random.categorical(arm_key, logits)
        reward = jnp.where(arm == 0, 200 * jax.random.bernoulli(reward_key, 0.01), 1)
        return -reward * jax.nn.log_softmax(logits)[arm]

    @jax.jit
    def train_policy(seed):
        keys = jax.random.split(jax.random.key(seed), 5000)
        tx = wrap(optax.sgd(0.01))
        return rare_cases.run_training(tx, compute_loss, jnp.zeros(4), keys)

    failed_states = [state for x, state in map(train_policy, range(10)) if x.argmax() != 0]
    assert len(failed_states) >= 5
    is_reported = [kind in [x.kind for x in ox.diagnose(state)] for state in failed_states]
    assert np.mean(is_reported) >= 0.8


@pytest.mark.parametrize("spike_steps", [[], [0], [0, 500], [500, 9000]])
def test_diagnose_ignores_the_first_step_and_a_few_spikes_in_a_long_run(spike_steps):
    factors = jnp.ones(10_000).at[np.array(spike_steps, int)].set(100)
    _, state = rare_cases.run_training(OPTIMIZERS["clip"], jnp.multiply, 0.0, 50 * factors)
    assert ox.diagnose(state) == []
