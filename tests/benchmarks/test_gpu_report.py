"""Runs the GPU report on the CPU at tiny sizes, to detect errors in the benchmark code."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from benchmarks import harness
from benchmarks.gpu_report import worker
from benchmarks.gpu_report.cases import SECTIONS, get_section_cases
from benchmarks.harness import BenchmarkCase, Implementation


def run_report(*arguments):
    """Runs `benchmarks.gpu_report --tiny` on the CPU, with the command-line `arguments`.

    Returns the `CompletedProcess`, and the printed table as a list of cells for each row.
    """
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu_report", "--tiny", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    lines = [line for line in result.stdout.splitlines() if line.startswith("|")]
    return result, [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


@pytest.mark.slow
def test_tiny_report_measures_every_case():
    result, rows = run_report("--deadline", "3000", "--rounds", "1")
    assert result.returncode == 0, result.stdout + result.stderr
    has_pytorch = importlib.util.find_spec("torch") is not None
    expected_labels = [
        [section, case.name, case.baseline.name]
        for section in SECTIONS
        for case in get_section_cases(section, True)
        if has_pytorch or not worker.uses_pytorch(case)
    ]
    assert sorted(row[:3] for row in rows) == sorted(expected_labels)
    assert all(row[5].endswith("x") for row in rows)


@pytest.mark.slow
def test_rows_that_miss_the_deadline_fail_the_report():
    result, rows = run_report("--deadline", "0", "--only", "Windows")
    assert result.returncode == 1
    assert [(row[0], row[-1]) for row in rows] == [("Windows", "FAILED: timeout")] * 2


def test_error_in_one_case_does_not_affect_the_next():
    def raise_error(*args):
        raise MemoryError("out of memory")

    valid_step = Implementation("plain", jnp.negative)
    cases = [
        BenchmarkCase("", implementation, valid_step, lambda: [jnp.ones(2)])
        for implementation in (
            Implementation("fails while tracing", raise_error),
            Implementation("fails while running", raise_error, jit=False),
            valid_step,
        )
    ]
    futures = worker.compile_cases(cases)
    notes = [worker.measure_row(case, futures, 1).get("Note") for case in cases]
    assert notes == ["FAILED: MemoryError: out of memory"] * 2 + [None]


@pytest.mark.slow
def test_each_optimization_changes_the_program_of_one_of_its_cases():
    """Checks that each CUDA optimization changes at least one benchmark program.

    The test uses the full problem sizes, because some optimizations skip small inputs.
    """
    changes_program = {}
    for case in get_section_cases("GPU optimizations", False):
        inputs = jax.eval_shape(case.make_inputs)[0]
        line_counts = {
            harness.lower_step(x, harness.get_abstract_arguments(x, inputs))
            .as_text()
            .count("\n")
            for x in (case.implementation, case.baseline)
        }
        name = case.name.split(":")[0]
        changes_program[name] = changes_program.get(name) or len(line_counts) > 1
    assert all(changes_program.values()), changes_program
