"""Compares long runs of chained transformations with a float64 NumPy reference."""

import collections
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox

pytestmark = pytest.mark.optimized

WINDOW, HISTORY, SKIP, CLIP, RATE, DECAY = 3, 9, 4.0, 1.25, 1e-3, 0.1

TX = ox.accumulate(
    optax.chain(
        ox.collect_statistics(),
        ox.skip_spikes(
            optax.chain(
                ox.clip_by_adaptive_norm(
                    ox.quantile_threshold(0.5, window=HISTORY, multiplier=CLIP)
                ),
                optax.adamw(RATE, weight_decay=DECAY),
            ),
            ox.quantile_threshold(0.5, window=HISTORY, multiplier=SKIP),
        ),
    ),
    WINDOW,
)
PARAMS = np.ones(4, np.float32)


def create_micro_batches(count):
    rng = np.random.default_rng(0)
    grads = rng.normal(0.2, 1, (count, len(PARAMS))).astype(np.float32)
    weights = rng.integers(1, 10**6, count).astype(np.float32)
    # `kinds` selects the fault, if any, of each micro-batch. Each value repeats up to 4
    # times, so that sometimes all micro-batches of an optimizer step are faulty. The first
    # `HISTORY` optimizer steps get -1, which means no fault.
    kinds = np.repeat(rng.integers(0, 50, count), rng.integers(1, 5, count))[:count]
    kinds[: WINDOW * HISTORY] = -1
    grads[kinds == 0, 1] = np.nan
    grads[kinds == 1, 2] = np.inf
    grads[kinds == 2] = 0
    grads[kinds == 3] *= 1e30
    weights[kinds == 4] = 0
    grads[kinds == 5], weights[kinds == 5] = np.nan, 0
    return grads, weights


@jax.jit
def run_chain(state, grads, weights):
    def run_step(carry, batch):
        updates, state = TX.update(batch[0], carry[1], carry[0], weight=batch[1])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), jnp.isfinite(params).all()

    (params, state), finite = jax.lax.scan(run_step, (PARAMS, state), (grads, weights))
    return params, finite.all(), ox.metrics(state)


def iterate_window_means(grads, weights, metrics):
    """Yields the weighted mean of every `WINDOW` consecutive gradients in `grads`.

    Non-finite gradients are left out, and nothing is yielded if the remaining weights sum
    to 0. The "accumulate/" counters in `metrics` are updated in place.
    """
    total, window_weight = 0.0, 0.0
    for calls, (grad, weight) in enumerate(zip(grads, weights, strict=True), 1):
        if weight and np.isfinite(grad).all():
            total, window_weight = total + weight * grad, window_weight + weight
            metrics["accumulate/total_weight"] += weight
            metrics["accumulate/consecutive_nonfinite"] = 0
        elif weight:
            metrics["accumulate/nonfinite_steps"] += 1
            metrics["accumulate/consecutive_nonfinite"] += 1
        if calls % WINDOW == 0:
            if window_weight:
                metrics["accumulate/step_count"] += 1
                yield total / window_weight
            total, window_weight = 0.0, 0.0
    metrics["accumulate/micro_step"] = len(grads) % WINDOW
    metrics["accumulate/window_weight"] = window_weight


def update_threshold(norm, history, multiplier):
    threshold = multiplier * statistics.median(history) if history else np.inf
    if norm:
        history.append(norm)
    return threshold


def compute_reference(grads, weights):
    metrics = collections.defaultdict(int)
    skip_history, clip_history = (collections.deque(maxlen=HISTORY) for _ in range(2))
    params, mu, nu, norms, ratios = PARAMS.astype(float), 0.0, 0.0, [], []
    for grad in iterate_window_means(grads.astype(float), weights.astype(float), metrics):
        norm = np.linalg.norm(grad)
        metrics["skip/total_steps"] += 1
        metrics["skip/current_threshold"] = update_threshold(norm, skip_history, SKIP)
        if norm > metrics["skip/current_threshold"]:
            metrics["skip/skipped_steps"] += 1
            metrics["skip/consecutive_skips"] += 1
            continue
        metrics["skip/consecutive_skips"] = 0
        limit = metrics["clip/current_threshold"] = update_threshold(
            norm, clip_history, CLIP
        )
        norms.append(norm)
        ratios.append(limit / norm if norm > limit else 1.0)
        mu = 0.9 * mu + 0.1 * grad * ratios[-1]
        nu = 0.999 * nu + 0.001 * (grad * ratios[-1]) ** 2
        mean, square = mu / (1 - 0.9 ** len(norms)), nu / (1 - 0.999 ** len(norms))
        params = params - RATE * (mean / (np.sqrt(square) + 1e-8) + DECAY * params)
    return params, metrics | {
        "clip/total_steps": len(norms),
        "clip/clipped_steps": np.sum(np.array(ratios) < 1),
        "clip/clipping_frequency": np.mean(np.array(ratios) < 1),
        "clip/avg_clipping_ratio": np.mean(ratios),
        "clip/avg_pre_clip_norm": np.mean(norms),
        "grad/measured_at": metrics["accumulate/step_count"] - 1,
        "grad/mean": grad.mean(),
        "grad/mean_abs": np.abs(grad).mean(),
        "grad/std_dev": grad.std(),
        "grad/norm": norm,
        **{f"{name}/nonfinite_steps": 0 for name in ("grad", "skip", "clip")},
    }


def assert_metrics_close(actual, expected):
    for key, value in expected.items():
        exact = np.issubdtype(actual[key].dtype, np.integer)
        assert actual[key].item() == (
            value if exact else pytest.approx(value, rel=2e-6, abs=0)
        ), key


def test_100_000_steps_match_float64():
    batches = create_micro_batches(100_000)
    params, always_finite, metrics = run_chain(TX.init(PARAMS), *batches)
    expected_params, expected = compute_reference(*batches)
    assert always_finite
    assert_metrics_close(metrics, expected)
    np.testing.assert_allclose(params, expected_params, rtol=1e-3)
    for fault in ("accumulate/nonfinite_steps", "skip/skipped_steps", "clip/clipped_steps"):
        assert expected[fault] > 1000
    assert expected["accumulate/step_count"] < 100_000 // WINDOW


@pytest.mark.parametrize("start", [2**24 - 5, 2**31 - 5])
def test_counters_stay_exact_late_in_a_run(start):
    batches, tokens = create_micro_batches(1000), float(np.float32(1e14))

    def advance_leaf(path, leaf):
        name = jax.tree_util.keystr(path)
        if name.endswith(("step_count", "_steps", ".step")):
            return jnp.full_like(leaf, start)
        return jnp.full_like(leaf, tokens) if name.endswith("weight_before.high") else leaf

    _, always_finite, metrics = run_chain(
        jax.tree.map_with_path(advance_leaf, TX.init(PARAMS)), *batches
    )
    _, reference = compute_reference(*batches)
    counts = [
        key for key in reference if key.endswith(("step_count", "_steps", "measured_at"))
    ]
    expected = {key: start + int(reference[key]) for key in counts}
    # `advance_leaf` set the step counters to `start`, but left the running averages at 0.
    # The averages thus include `start` steps with a value of 0, so the reference averages
    # must be multiplied by `fraction`.
    fraction = reference["clip/total_steps"] / expected["clip/total_steps"]
    for key in ("clip/avg_clipping_ratio", "clip/avg_pre_clip_norm"):
        expected[key] = fraction * reference[key]
    assert always_finite
    assert_metrics_close(metrics, expected)
    # The total weight starts at `tokens`, which is 1e14. Each optimizer step adds less than
    # half the gap between float32 values there, so a plain float32 sum would never grow.
    total = np.float32(tokens + reference["accumulate/total_weight"])
    assert metrics["accumulate/total_weight"] == total > tokens
