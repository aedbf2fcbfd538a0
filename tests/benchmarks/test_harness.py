"""Tests how the harness compares results and shares baselines. No time is asserted."""

import math

import jax.numpy as jnp
import pytest

from benchmarks.harness import BenchmarkCase, Implementation, format_row, measure_cases


def make_inputs():
    return [jnp.ones(3), jnp.full(3, 2.0)]


def make_summing_step(name, factor):
    return Implementation(name, lambda total, x: total + factor * x, lambda: jnp.zeros(3))


@pytest.mark.parametrize(
    ("factor", "expected_match"), [(1.0, True), (1.01, False), (math.nan, False)]
)
def test_row_is_marked_as_failed_if_results_differ(factor, expected_match):
    case = BenchmarkCase(
        "sum", make_summing_step("", factor), make_summing_step("plain", 1.0), make_inputs
    )
    (measurement,) = measure_cases([case], round_count=1)
    assert measurement.results_match == expected_match
    assert format_row(measurement).get("Note", "").startswith("FAILED") != expected_match


def test_consecutive_cases_initialize_their_shared_baseline_once():
    init_calls = []

    def init():
        init_calls.append(None)
        return jnp.zeros(3)

    baseline = Implementation("plain", jnp.add, init)
    cases = [
        BenchmarkCase("sum", make_summing_step("", factor), baseline, make_inputs)
        for factor in (1.0, 2.0)
    ]
    measurements = list(measure_cases(cases, round_count=1))
    assert [x.relative_error for x in measurements] == pytest.approx([0.0, 1.0])
    assert len(init_calls) == 1
