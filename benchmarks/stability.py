"""Trains small models on difficult data, to measure when clipping and skipping help.

Each method is one way to clip or skip gradients. The results are saved after each method,
and `--resume` adds to the saved results.
"""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from tqdm import tqdm

import optax_ext as ox
from benchmarks import rare_cases, stability_report
from examples import train_lm

# A `Method` takes an optimizer, and returns it with clipping, skipping or both added.
Method = Callable[[Any], Any]


def create_clipping_method(threshold: Any = None, **options: Any) -> Method:
    return functools.partial(optax.chain, ox.clip_by_adaptive_norm(threshold, **options))


def create_median_rule(multiplier: float) -> ox.ThresholdRule:
    return ox.quantile_threshold(0.5, multiplier=multiplier)


METHODS: dict[str, Method] = {
    "No guard": lambda inner: inner,
    "Default clip": create_clipping_method(),
    "Default skip": ox.skip_spikes,
    "Default skip and clip": lambda inner: ox.skip_spikes(create_clipping_method()(inner)),
    "Clip at 1": create_clipping_method(1.0),
    "Clip at 1.75 medians": create_clipping_method(create_median_rule(1.75)),
    "Skip at 4 medians": lambda inner: ox.skip_spikes(inner, create_median_rule(4)),
    "quantile_threshold()": create_clipping_method(ox.quantile_threshold()),
    "zscore_threshold()": create_clipping_method(ox.zscore_threshold()),
    "ema_threshold(), per leaf": create_clipping_method(ox.ema_threshold(), per_leaf=True),
    "geometric_threshold()": create_clipping_method(ox.geometric_threshold()),
}
FIXED_NORM_METHODS = {
    f"Clip at {norm:g}": create_clipping_method(norm)
    for norm in (0.001, 0.01, 0.1, 0.3, 3.0, 10.0)
}


class LanguageScenario(NamedTuple):
    """The conditions under which the language model is trained."""

    peak_learning_rate: float
    corrupted_fraction: float
    loss_scale: float = 1.0


LANGUAGE_SCENARIOS = {
    "2% corrupted": LanguageScenario(1e-2, 0.02),
    "2% corrupted, loss x 0.01": LanguageScenario(1e-2, 0.02, 0.01),
    "Isolated spikes": LanguageScenario(1e-2, 0.003),
    "Near divergence": LanguageScenario(2e-2, 0.0),
    "Near divergence, 2% corrupted": LanguageScenario(2e-2, 0.02),
}
NETWORK_SCENARIOS: dict[str, Callable[..., Any]] = {
    "0.2% positives": functools.partial(
        rare_cases.train_on_rare_labels, positive_rate=2e-3, batch_size=128
    ),
    "0.01% positives": functools.partial(
        rare_cases.train_on_rare_labels, positive_rate=1e-4, batch_size=32
    ),
    "A second task in 1%": rare_cases.train_on_task_mixture,
    "A second task in blocks": rare_cases.train_on_task_blocks,
    "A spike on the first step": rare_cases.train_with_first_step_spike,
}
SCENARIOS = [*LANGUAGE_SCENARIOS, *NETWORK_SCENARIOS, "GRPO, 1 - reward"]


def sample_batch(key: jax.Array, rows: jax.Array, corrupted_fraction: Any) -> jax.Array:
    """Returns a random batch of `rows`, corrupted with probability `corrupted_fraction`.

    A corrupted batch consists of random bytes or of one repeated byte, with equal
    probability.
    """
    row_key, noise_key, corruption_key = jax.random.split(key, 3)
    batch = jax.random.choice(row_key, rows, (train_lm.MICRO_BATCH_SIZE,))
    noise = jax.random.randint(noise_key, batch.shape, 1, 256)
    sample = jax.random.uniform(corruption_key)
    corrupted = jnp.where(sample < corrupted_fraction / 2, noise, noise[0, 0])
    return jnp.where(sample < corrupted_fraction, corrupted, batch)


def train_language_model(
    method: Method, scenario: LanguageScenario, seed: Any, steps: int, data: Any
) -> jax.Array:
    """Returns the held-out loss after training. `data` holds the train and test rows."""
    train_rows, test_rows = data
    model_key, data_key = jax.random.split(jax.random.key(seed))
    graph, params = nnx.split(train_lm.Transformer(nnx.Rngs(model_key)))
    schedule = ox.linear(0.0, 1.0, steps // 20) * ox.cosine(1.0, 0.03, steps)
    tx = method(optax.adamw(scenario.peak_learning_rate * schedule))

    def compute_loss(params: Any, batch: jax.Array) -> jax.Array:
        return train_lm.compute_mean_loss(nnx.merge(graph, params), batch)

    def compute_training_loss(params: Any, key: jax.Array) -> jax.Array:
        batch = sample_batch(key, train_rows, scenario.corrupted_fraction)
        return scenario.loss_scale * compute_loss(params, batch)

    keys = jax.random.split(data_key, steps)
    params, _ = rare_cases.run_training(tx, compute_training_loss, params, keys)
    batches = test_rows.reshape(-1, 4 * train_lm.MICRO_BATCH_SIZE, train_lm.SEQUENCE_LENGTH)
    return jax.lax.map(functools.partial(compute_loss, params), batches).mean()


def evaluate_method(
    method: Method, scenarios: list[str], seeds: range, steps: int, data: Any
) -> dict[str, list[float]]:
    """Trains with `method`, and returns a list of losses by scenario, one for each seed.

    `method` wraps an optimizer in clipping or skipping. Each loss is the held-out loss, or
    1 minus the expected reward in the reinforcement learning (GRPO) scenario.
    """
    # The scenario is a traced argument, so all `LANGUAGE_SCENARIOS` share one compilation.
    train_lm_fn = jax.jit(
        functools.partial(train_language_model, method, steps=steps, data=data)
    )

    def create_loss_fn(name: str) -> Callable[[int], jax.Array]:
        if name in LANGUAGE_SCENARIOS:
            return functools.partial(train_lm_fn, LANGUAGE_SCENARIOS[name])
        if name in NETWORK_SCENARIOS:
            train, tx = NETWORK_SCENARIOS[name], method(optax.adam(1e-3))
            return jax.jit(lambda seed: train(tx, rare_cases.init_network(seed), seed)[1])
        tx = method(optax.adam(0.02))
        return jax.jit(lambda seed: 1 - rare_cases.train_with_grpo(tx, seed))

    return {name: list(map(float, map(create_loss_fn(name), seeds))) for name in scenarios}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seeds", type=int, nargs=2, default=[0, 3], metavar=("FIRST", "STOP")
    )
    parser.add_argument("--steps", type=int, default=900, help="of the language model")
    parser.add_argument("--only", nargs="+", default=list(METHODS), choices=list(METHODS))
    parser.add_argument("--exclude", nargs="+", default=[], choices=SCENARIOS)
    parser.add_argument("--sweep", action="store_true", help="add more fixed norms")
    parser.add_argument("--resume", action="store_true", help="keep the saved results")
    parser.add_argument("--out", type=Path, default=Path("runs/stability"))
    args = parser.parse_args()

    train_rows, test_rows = train_lm.load_rows()
    data = (train_rows, test_rows[:512])
    methods = {name: METHODS[name] for name in args.only}
    if args.sweep:
        methods |= FIXED_NORM_METHODS
    args.out.mkdir(parents=True, exist_ok=True)
    results_path = args.out / "results.json"
    resumes = args.resume and results_path.exists()
    results = json.loads(results_path.read_text()) if resumes else {}
    for name, method in tqdm(methods.items(), disable=None):
        losses = results.setdefault(name, {})
        scenarios = [x for x in SCENARIOS if x not in (*losses, *args.exclude)]
        losses |= evaluate_method(method, scenarios, range(*args.seeds), args.steps, data)
        results_path.write_text(json.dumps(results))
    results = {x: results[x] for x in METHODS | FIXED_NORM_METHODS if x in results}
    print(stability_report.format_table(results))
    stability_report.plot_results(results).savefig(args.out / "stability.png", dpi=100)


if __name__ == "__main__":
    main()
