"""Compares every schedule with its closed form in float64, and with optax and PyTorch."""

import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.helpers import eager_and_jit, run_updates

pytestmark = pytest.mark.optimized

INT32_MAX = 2**31 - 1


def compute_remaining(count, steps):
    return max(steps - count, 0) / steps


def create_linear_fn(initial, final, steps):
    return lambda n: initial * compute_remaining(n, steps) + final * min(n / steps, 1)


def create_cosine_fn(initial, final, steps):
    def compute_fraction(elapsed):
        return math.sin(math.pi / 2 * elapsed) ** 2

    return lambda n: (
        initial * compute_fraction(compute_remaining(n, steps))
        + final * compute_fraction(min(n / steps, 1))
    )


RAMP, ramp_fn = ox.linear(1.0, 3.0, 10), create_linear_fn(1, 3, 10)
LONG, long_fn = ox.linear(1.0, 0.0, INT32_MAX + 50), create_linear_fn(1, 0, INT32_MAX + 50)

# Each case has a schedule, a reference formula for it, and the step counts at which the
# schedule switches from one phase to the next.
CASES = [
    (ox.constant(0.3), lambda n: 0.3, []),
    (ox.linear(3e-4, 0.0, 1000), create_linear_fn(3e-4, 0, 1000), [500, 1000]),
    (ox.linear(1e-8, 1.0, 10**9), create_linear_fn(1e-8, 1, 10**9), [10**9]),
    (ox.linear(1.0, 0.0, 10**12), create_linear_fn(1, 0, 10**12), []),
    (ox.linear(0.0, 0.5, 0), lambda n: 0.5, []),
    (ox.cosine(3e-4, 0.0, 10**5), create_cosine_fn(3e-4, 0, 10**5), [50_000, 10**5]),
    (ox.cosine(0.0, 2.0, INT32_MAX), create_cosine_fn(0, 2, INT32_MAX), []),
    (ox.cosine(1.0, 0.0, INT32_MAX), create_cosine_fn(1, 0, INT32_MAX), []),
    (
        ox.polynomial(3e-4, 0.0, 999, 0.5),
        lambda n: 3e-4 * compute_remaining(n, 999) ** 0.5,
        [999],
    ),
    (
        ox.polynomial(1.0, 0.0, INT32_MAX, 2),
        lambda n: compute_remaining(n, INT32_MAX) ** 2,
        [],
    ),
    (
        ox.polynomial(0.0, 1.0, 10**8, 3),
        lambda n: 1 - compute_remaining(n, 10**8) ** 3,
        [10**8],
    ),
    (ox.exponential(1.0, 0.999999), lambda n: 0.999999**n, [10**6]),
    (ox.exponential(2.0, 1 + 1e-9), lambda n: 2 * (1 + 1e-9) ** n, []),
    (ox.exponential(2.0, 0.0), lambda n: 2.0 * (n == 0), []),
    (ox.step_decay(1.0, 7), lambda n: 0.1 ** (n // 7), [7, 70]),
    (ox.step_decay(1.0, 10**9 + 1, 0.5), lambda n: 0.5 ** (n // (10**9 + 1)), [10**9 + 1]),
    (
        ox.noam(2.0),
        lambda n: 2 / 512**0.5 * min((n + 1) ** -0.5, (n + 1) / 4000**1.5),
        [4000],
    ),
    (ox.noam(1.0, 0, 1), lambda n: (n + 1) ** -0.5, []),
    (
        ox.warmup_stable_decay(2.0, 10, 10**9, 50, final=0.1),
        lambda n: n / 5 if n < 10 else create_linear_fn(2, 0.1, 50)(max(n - 10 - 10**9, 0)),
        [10, 10**9 + 10, 10**9 + 60],
    ),
    (ox.warmup_stable_decay(2.0, 0, 5, 0), lambda n: 2.0 * (n < 5), [5]),
    (2 * RAMP * LONG + 1, lambda n: 2 * ramp_fn(n) * long_fn(n) + 1, [10]),
    (np.float32(4) + -RAMP, lambda n: 4 - ramp_fn(n), [10]),
    (
        ox.compose(RAMP, 2, LONG, reduction="mean"),
        lambda n: (ramp_fn(n) + 2 + long_fn(n)) / 3,
        [10],
    ),
    (ox.compose(RAMP, 2, reduction="min"), lambda n: min(ramp_fn(n), 2), [5]),
    (ox.compose(RAMP, 2, reduction="max"), lambda n: max(ramp_fn(n), 2), [5]),
    (
        optax.linear_schedule(1.0, 3.0, 10, 5) * RAMP,
        lambda n: ramp_fn(max(n - 5, 0)) * ramp_fn(n),
        [5, 15],
    ),
    (
        ox.sequence([RAMP, 7, optax.linear_schedule(1.0, 3.0, 10)], [20, 2 * 10**9]),
        lambda n: ramp_fn(n) if n < 20 else 7 if n < 2 * 10**9 else ramp_fn(n - 2 * 10**9),
        [20, 2 * 10**9],
    ),
    (ox.sequence([5, RAMP], [0]), ramp_fn, [10]),
    (ox.repeat(RAMP, 7), lambda n: ramp_fn(n % 7), [7, 14]),
    (
        ox.repeat(RAMP, 7, decay_rate=0.9),
        lambda n: ramp_fn(n % 7) * 0.9 ** (n // 7),
        [7, 700],
    ),
    (ox.repeat(RAMP, 7, mirror=True), lambda n: ramp_fn(7 - abs(n % 14 - 7)), [7, 14]),
    (
        ox.repeat(RAMP, 3, mirror=True, decay_rate=0.5),
        lambda n: ramp_fn(3 - abs(n % 6 - 3)) * 0.5 ** (n // 6),
        [3, 6, 12],
    ),
    (ox.shift(LONG, 49), lambda n: long_fn(n + 49), []),
    (ox.shift(ox.shift(ox.shift(RAMP, INT32_MAX), INT32_MAX), INT32_MAX), lambda n: 3, []),
    (ox.shift(ox.repeat(RAMP, 7), 10**7), lambda n: ramp_fn((n + 10**7) % 7), []),
    (ox.shift(RAMP, -4), lambda n: ramp_fn(max(n - 4, 0)), [4, 14]),
    (
        ox.cooldown(RAMP, 5, 100),
        lambda n: ramp_fn(n) if n < 5 else 2 * compute_remaining(n - 5, 100),
        [5, 105],
    ),
    (ox.cooldown(RAMP, 5, 0, final=0.5), lambda n: ramp_fn(n) if n < 5 else 0.5, [5]),
]
cases = pytest.mark.parametrize(
    ("schedule", "formula", "boundaries"),
    CASES,
    ids=[type(case[0]).__name__ for case in CASES],
)


@cases
def test_closed_forms(schedule, formula, boundaries):
    near = [
        boundary + step
        for boundary in [0, 2**24, INT32_MAX, *boundaries]
        for step in range(-3, 4)
    ]
    counts = np.unique(
        np.clip(near + list(np.geomspace(1, INT32_MAX, 200)), 0, INT32_MAX).astype(np.int32)
    )
    expected = [formula(int(count)) for count in counts]
    with jax.numpy_dtype_promotion("strict"), jax.debug_nans():
        results = {
            "python": [schedule(int(count)) for count in counts],
            "numpy": schedule(counts),
            "eager": schedule(jnp.asarray(counts)),
            "jit": jax.jit(schedule)(counts),
            "scalars under jit": jax.lax.map(schedule, counts),
        }
    for mode, values in results.items():
        np.testing.assert_allclose(values, expected, rtol=1e-5, atol=1e-36, err_msg=mode)


# Without x64, JAX converts 64-bit counts to 32 bits.
@pytest.mark.parametrize(
    ("dtype", "x64"),
    [
        ("int8", False),
        ("uint8", False),
        ("int16", True),
        ("uint32", False),
        ("uint32", True),
        ("int64", False),
        ("int64", True),
        ("uint64", True),
        ("bfloat16", False),
        ("float16", True),
        ("float32", False),
        ("float64", True),
    ],
)
def test_counts_of_any_type(dtype, x64):
    counts = np.array([[0, 3], [11, 127]], jnp.dtype(dtype))

    def evaluate_all(counts):
        return [schedule(counts) for schedule, _, _ in CASES]

    expected = [
        np.vectorize(formula, [float])(counts.astype(int).astype(object))
        for _, formula, _ in CASES
    ]
    with jax.enable_x64(x64):
        for actual in (evaluate_all(counts), jax.jit(evaluate_all)(counts)):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-36)


@eager_and_jit
@pytest.mark.parametrize(
    ("steps", "initial", "final"),
    [
        (1, 3e-4, 0.0),
        (49, 0.1, 1e-5),
        (49, 1e-8, 0.7),
        (1000, 1e-8, 0.7),
        (10**9 + 7, 3e-4, 0.0),
        (10**9 + 7, 0.1, 1e-5),
    ],
)
def test_ends_are_exact(wrap, steps, initial, final):
    schedules = [
        ox.linear(initial, final, steps),
        ox.cosine(initial, final, steps),
        ox.polynomial(initial, final, steps, 0.5),
        ox.warmup_stable_decay(initial, 0, 0, steps, final=final),
        ox.cooldown(initial, 0, steps, final=final),
    ]
    values = wrap(lambda n: [s(n) for s in schedules])(
        jnp.array([0, steps, steps + 1, INT32_MAX])
    )
    np.testing.assert_array_equal(values, np.float32([[initial, final, final, final]] * 5))


def test_python_count_gives_a_python_float():
    assert {type(schedule(3)) for schedule, _, _ in CASES} == {float}


@pytest.mark.parametrize(
    ("schedule", "optax_schedule"),
    [
        (ox.linear(1.0, 0.1, 50), optax.linear_schedule(1.0, 0.1, 50)),
        (ox.cosine(1.0, 0.1, 50), optax.cosine_decay_schedule(1.0, 50, 0.1)),
        (ox.polynomial(1.0, 0.1, 50, 2), optax.polynomial_schedule(1.0, 0.1, 2, 50)),
        (ox.exponential(1.0, 0.9), optax.exponential_decay(1.0, 1, 0.9)),
        (ox.step_decay(1.0, 7, 0.5), optax.exponential_decay(1.0, 7, 0.5, staircase=True)),
        (
            ox.sequence([ox.linear(0.0, 1.0, 10), ox.cosine(1.0, 0.1, 40)], [10]),
            optax.warmup_cosine_decay_schedule(0.0, 1.0, 10, 50, 0.1),
        ),
    ],
)
def test_agrees_with_optax(schedule, optax_schedule):
    counts = jnp.arange(80)
    np.testing.assert_allclose(
        jax.jit(schedule)(counts), jax.vmap(optax_schedule)(counts), rtol=1e-5
    )


@pytest.mark.parametrize(
    ("schedule", "scheduler", "arguments"),
    [
        (ox.linear(0.2, 1.0, 9), "LinearLR", (0.2, 1.0, 9)),
        (ox.polynomial(1.0, 0.0, 9, 2), "PolynomialLR", (9, 2)),
        (ox.exponential(1.0, 0.9), "ExponentialLR", (0.9,)),
        (ox.step_decay(1.0, 4), "StepLR", (4,)),
        (ox.repeat(ox.cosine(1.0, 0.1, 5), 5, mirror=True), "CosineAnnealingLR", (5, 0.1)),
        (ox.repeat(ox.cosine(1.0, 0.1, 5), 5), "CosineAnnealingWarmRestarts", (5, 1, 0.1)),
    ],
)
def test_agrees_with_pytorch(schedule, scheduler, arguments):
    recorded = json.loads(
        (Path(__file__).parents[1] / "data/pytorch_rates.json").read_text()
    )
    np.testing.assert_allclose(
        schedule(np.arange(13)), recorded[f"{scheduler}{arguments}"], rtol=1e-9
    )


def test_schedule_works_as_learning_rate_window_length_and_threshold():
    tx = optax.chain(ox.clip_by_adaptive_norm(ox.step_decay(8.0, 1, 0.5)), optax.sgd(RAMP))
    updates, _ = run_updates(ox.accumulate(tx, ox.linear(1, 3, 2)), [100.0] * 6)
    np.testing.assert_allclose(updates, [-8, 0, -4 * 1.2, 0, 0, -2 * 1.4], rtol=1e-6)


def test_values_can_be_traced_and_differentiated():
    def compute_rate(peak):
        return (ox.linear(0.0, peak, 10) * ox.exponential(peak, 0.5))(2)

    assert jax.jit(jax.grad(compute_rate))(3.0) == pytest.approx(2 * 3 * 0.2 * 0.25)


def test_long_sum_does_not_nest():
    assert sum([RAMP] * 1200)(10) == 3600


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: ox.linear(0, 1, -5), "steps .* -5"),
        (lambda: ox.cosine(1000, 0.1, 0.5), "steps .* 0.5"),
        (lambda: ox.constant(np.nan), "value .* nan"),
        (lambda: ox.polynomial(1, 0, 5, 0), "power .* 0"),
        (lambda: ox.exponential(1, -0.5), "decay_rate .* -0.5"),
        (lambda: ox.step_decay(1, 0), "step_size .* 0"),
        (lambda: ox.repeat(RAMP, 0), "period .* 0"),
        (lambda: ox.compose(), "at least one"),
        (lambda: ox.compose([RAMP, RAMP]), r"schedules\[0\]"),
        (lambda: ox.compose(RAMP, reduction="avg"), "reduction .* 'avg'"),
        (lambda: RAMP * ox.on_weight(RAMP), r"schedules\[1\]"),
        (lambda: ox.sequence([1, 2, 3], [5]), "2 counts for 3 schedules"),
        (lambda: ox.sequence([1, 2, 3], [9, 5]), r"must increase, got \[9, 5\]"),
        (lambda: ox.sequence([1, 2, 3], [5, 5]), "must increase"),
        (lambda: RAMP("3"), "count .* '3'"),
    ],
)
def test_invalid_arguments_raise(create, message):
    with pytest.raises(ValueError, match=message):
        create()


@eager_and_jit
@pytest.mark.parametrize(
    "child",
    [optax.cosine_onecycle_schedule(100, 1.0), lambda count: count.astype(float) ** -0.5],
)
def test_external_child_gets_one_jax_count_at_a_time(wrap, child):
    expected = [child(jnp.int32(count)) for count in (0, 20)]
    schedule = wrap(ox.constant(1) * child)
    np.testing.assert_allclose(schedule(np.array([0, 20])), expected, rtol=1e-5)
    np.testing.assert_allclose([schedule(0), schedule(20)], expected, rtol=1e-5)


def test_shift_past_int32_stays_exact():
    schedule = ox.shift(ox.repeat(RAMP, 7), 3 * 10**9)
    assert jax.jit(schedule)(5) == pytest.approx(ramp_fn((3 * 10**9 + 5) % 7))


def test_subclass_keeps_its_overridden_call_when_nested():
    class squared(ox.linear):
        def __call__(self, count):
            return super().__call__(count) ** 2

    assert (2 * squared(0, 1, 10))(5) == 0.5


def test_count_may_be_off_by_a_rounding_error():
    assert ox.linear(0, 1, 0.07 * 100) == ox.linear(0, 1, 7)
    assert ox.linear(0, 1, 0.29 * 100) == ox.linear(0, 1, 29)


@pytest.mark.parametrize(
    ("shape", "decay_fn"),
    [
        ("linear", lambda t: 1 - t),
        ("cosine", lambda t: (1 + np.cos(np.pi * t)) / 2),
        ("1-sqrt", lambda t: 1 - np.sqrt(t)),
    ],
)
def test_shapes_of_decay(shape, decay_fn):
    counts = np.arange(30, 1100)
    expected = 0.5 + 1.5 * decay_fn(np.minimum((counts - 30) / 1000, 1))
    for schedule in (
        ox.warmup_stable_decay(2.0, 10, 20, 1000, final=0.5, shape=shape),
        ox.cooldown(ox.linear(0.0, 4.0, 60), 30, 1000, final=0.5, shape=shape),
    ):
        np.testing.assert_allclose(schedule(counts), expected, rtol=1e-12)
        np.testing.assert_allclose(jax.jit(schedule)(counts), expected, rtol=1e-6)
        assert (schedule(30), schedule(1030)) == (2.0, 0.5)
    with pytest.raises(ValueError, match="shape must be one of"):
        ox.cooldown(1.0, 1, 1, shape="sqrt")
