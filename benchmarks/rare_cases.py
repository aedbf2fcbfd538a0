"""Small training problems in which clipping can suppress rare but important batches.

Each `train_*` function takes an optimizer and a seed. The supervised ones also take initial
parameters, and return the trained parameters and their held-out loss.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

FEATURE_COUNT, HIDDEN_WIDTH = 16, 32
PROMPT_COUNT, ACTION_COUNT = 8, 64

# Batches are slices of one precomputed array, because sampling new inputs would take longer
# than the training steps.
_TRAIN_INPUTS, _TEST_INPUTS = np.split(
    np.random.default_rng(0).standard_normal((2**18 + 2**15, FEATURE_COUNT), np.float32),
    [2**18],
)


def init_network(seed: Any) -> dict[str, jax.Array]:
    """Returns the parameters of a network with one hidden layer and two output heads."""
    hidden_key, head_key = jax.random.split(jax.random.key(seed))
    hidden = jax.random.normal(hidden_key, (FEATURE_COUNT, HIDDEN_WIDTH))
    return {
        "hidden": hidden / FEATURE_COUNT**0.5,
        "hidden_bias": jnp.zeros((1, HIDDEN_WIDTH)),
        "heads": jax.random.normal(head_key, (2, HIDDEN_WIDTH)) / HIDDEN_WIDTH**0.5,
        "bias": jnp.zeros(2),
    }


def train_on_rare_labels(
    tx: Any, params: Any, seed: Any, *, positive_rate: Any, batch_size: int
) -> tuple[Any, jax.Array]:
    """Trains a binary classifier, and returns its parameters and held-out loss.

    An example is positive with probability `positive_rate`. The inputs of positive examples
    are shifted by 4 standard deviations from those of negative examples.
    """

    def compute_loss(params: Any, inputs: jax.Array, labels: jax.Array) -> jax.Array:
        logits = _apply_network(params, inputs + labels[:, None] * 4 / FEATURE_COUNT**0.5)
        return optax.sigmoid_binary_cross_entropy(logits, labels).mean()

    label_key = jax.random.key(seed + 1000)
    labels = jax.random.bernoulli(label_key, positive_rate, (10_000, batch_size))
    params = _train_network(
        tx, compute_loss, params, seed, batch_size, labels.astype(float)
    )
    negative_loss, positive_loss = (
        compute_loss(params, _TEST_INPUTS, jnp.full(len(_TEST_INPUTS), label))
        for label in (0.0, 1.0)
    )
    return params, (1 - positive_rate) * negative_loss + positive_rate * positive_loss


def train_on_task_mixture(tx: Any, params: Any, seed: Any) -> tuple[Any, jax.Array]:
    """Trains on two regression tasks, and returns the parameters and the rare task's loss.

    Each batch belongs to the rare task with probability 0.01, and its loss is multiplied by
    20.
    """
    tasks = jax.random.bernoulli(jax.random.key(seed + 1000), 0.01, (10_000,))
    return _train_two_tasks(tx, params, seed, tasks, second_weight=20)


def train_on_task_blocks(tx: Any, params: Any, seed: Any) -> tuple[Any, jax.Array]:
    """Trains on two regression tasks, and returns the parameters and the rare task's loss.

    The last 40 of every 1,500 batches belong to the rare task, and their loss is multiplied
    by 10.
    """
    tasks = jnp.arange(15_000) % 1500 >= 1460
    return _train_two_tasks(tx, params, seed, tasks, second_weight=10)


def train_with_first_step_spike(tx: Any, params: Any, seed: Any) -> tuple[Any, jax.Array]:
    """Trains a regression for 1,000 steps, and returns the parameters and held-out loss.

    The loss of the first step is multiplied by 10,000, which causes a gradient spike.
    """

    def compute_loss(params: Any, inputs: jax.Array, factor: jax.Array) -> jax.Array:
        return factor * _compute_squared_error(params, inputs, task=0)

    factors = jnp.ones(1000).at[0].set(1e4)
    params = _train_network(tx, compute_loss, params, seed, 32, factors)
    return params, _compute_squared_error(params, _TEST_INPUTS, task=0)


def train_with_grpo(tx: Any, seed: Any) -> jax.Array:
    """Trains a tabular policy with GRPO for 400 steps, and returns its expected reward.

    Each prompt has one action with reward 1. A step samples 8 actions for each of 4
    prompts. Often none of them is rewarded, and then the gradient is only that of the KL
    term, which is far smaller than that of a step with a reward.
    """

    def compute_loss(logits: jax.Array, key: jax.Array) -> jax.Array:
        prompt_key, action_key = jax.random.split(key)
        prompts = jax.random.choice(prompt_key, PROMPT_COUNT, (4,), replace=False)
        log_probs = jax.nn.log_softmax(logits[prompts])
        actions = jax.random.categorical(action_key, log_probs[:, None], shape=(4, 8))
        rewards = (actions == prompts[:, None]).astype(float)
        advantages = rewards - rewards.mean(1, keepdims=True)
        advantages /= rewards.std(1, keepdims=True) + 1e-4
        # `kl` is the KL divergence of the policy from the uniform distribution over
        # actions.
        kl = (jnp.exp(log_probs) * (log_probs + np.log(ACTION_COUNT))).sum(1).mean()
        return 0.01 * kl - (advantages * jnp.take_along_axis(log_probs, actions, 1)).mean()

    keys = jax.random.split(jax.random.key(seed), 400)
    logits, _ = run_training(
        tx, compute_loss, jnp.zeros((PROMPT_COUNT, ACTION_COUNT)), keys
    )
    return jnp.diagonal(jax.nn.softmax(logits)).mean()


def run_training(
    tx: Any, loss_fn: Callable[[Any, Any], jax.Array], params: Any, batches: Any
) -> tuple[Any, Any]:
    """Takes a step on each of `batches`, and returns the parameters and optimizer state."""

    def run_step(carry: Any, batch: Any) -> Any:
        params, state = carry
        updates, state = tx.update(jax.grad(loss_fn)(params, batch), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(run_step, (params, tx.init(params)), batches)[0]


def _apply_network(params: Any, inputs: jax.Array, head: Any = 0) -> jax.Array:
    hidden = jax.nn.relu(inputs @ params["hidden"] + params["hidden_bias"])
    return hidden @ params["heads"][head] + params["bias"][head]


def _compute_squared_error(params: Any, inputs: jax.Array, task: Any) -> jax.Array:
    """Returns the network's mean squared error on the regression task `task`, 0 or 1.

    The target is the sum of two columns of `inputs`, which depend on `task`, plus half of
    the last column. The network does not receive the last column, so it acts as noise.
    """
    sums = jnp.where(task, inputs[:, 0] + inputs[:, 1], inputs[:, 2] + inputs[:, 3])
    predictions = _apply_network(params, jnp.asarray(inputs).at[:, -1].set(0), task)
    return jnp.mean((predictions - (sums + inputs[:, -1] / 2)) ** 2)


def _train_two_tasks(
    tx: Any, params: Any, seed: Any, tasks: jax.Array, second_weight: float
) -> tuple[Any, jax.Array]:
    """Trains on task 1 at the steps where `tasks` is True, and on task 0 at the others.

    The loss of task 1 is multiplied by `second_weight`. Returns the trained parameters and
    their held-out loss on task 1.
    """

    def compute_loss(params: Any, inputs: jax.Array, task: Any) -> jax.Array:
        weight = jnp.where(task, second_weight, 1)
        return weight * _compute_squared_error(params, inputs, task)

    params = _train_network(tx, compute_loss, params, seed, 32, tasks.astype(int))
    return params, _compute_squared_error(params, _TEST_INPUTS, task=1)


def _train_network(
    tx: Any,
    loss_fn: Callable[..., jax.Array],
    params: Any,
    seed: Any,
    batch_size: int,
    step_arguments: jax.Array,
) -> Any:
    """Takes one step of `tx` for each of `step_arguments`, and returns the parameters.

    A step minimizes `loss_fn(params, inputs, argument)`, where `inputs` is a random batch
    and `argument` is that step's element of `step_arguments`.
    """

    def compute_batch_loss(params: Any, batch: Any) -> jax.Array:
        start, argument = batch
        inputs = jax.lax.dynamic_slice_in_dim(_TRAIN_INPUTS, start, batch_size)
        return loss_fn(params, inputs, argument)

    start_limit = len(_TRAIN_INPUTS) - batch_size
    starts = jax.random.randint(jax.random.key(seed), len(step_arguments), 0, start_limit)
    return run_training(tx, compute_batch_loss, params, (starts, step_arguments))[0]
