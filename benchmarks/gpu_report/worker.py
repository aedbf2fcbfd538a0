"""Implements the subprocess that compiles and times benchmark cases for the GPU report."""

import gc
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection

import jax

from benchmarks import harness
from benchmarks.gpu_report.cases import get_section_cases
from benchmarks.harness import BenchmarkCase, Implementation, Program

_MIN_RUN_SECONDS = 0.05


def uses_pytorch(case: BenchmarkCase) -> bool:
    return case.baseline.name.startswith("PyTorch")


def describe_failure(error: Exception) -> str:
    """Prints the traceback to stderr, and returns a one-line summary for the table."""
    traceback.print_exception(error)
    return f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:160]}"


def compile_cases(cases: list[BenchmarkCase]) -> dict[Implementation, Future[Program]]:
    """Compiles the step functions of `cases`, and returns a completed future for each.

    Only the shapes of the arguments are used, so no array is allocated. Steps are traced in
    this thread and compiled in other threads, since XLA releases the GIL. If a step fails,
    its future holds the exception.
    """
    futures: dict[Implementation, Future[Program]] = {}
    with ThreadPoolExecutor(max_workers=8) as pool:
        for case in cases:
            for implementation in (case.implementation, case.baseline):
                if not implementation.jit or implementation in futures:
                    continue
                try:
                    inputs = jax.eval_shape(case.make_inputs)[0]
                    arguments = harness.get_abstract_arguments(implementation, inputs)
                    start_time = time.perf_counter()
                    lowered = harness.lower_step(implementation, arguments)
                    seconds = time.perf_counter() - start_time
                    futures[implementation] = pool.submit(
                        harness.compile_step, lowered, seconds
                    )
                except Exception as error:
                    futures[implementation] = Future()
                    futures[implementation].set_exception(error)
    return futures


def load_pytorch() -> bool:
    """Imports PyTorch, and returns whether it supports the device that JAX uses."""
    import torch

    # Creating the first optimizer imports more modules, which takes seconds. Do that now,
    # before any case is timed.
    torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    return jax.default_backend() == "cpu" or torch.cuda.is_available()


def measure_row(
    case: BenchmarkCase, futures: dict[Implementation, Future[Program]], round_count: int
) -> dict[str, str]:
    """Times `case`, and returns its table row as a dict from column name to text.

    `futures` holds the compiled steps. If an exception occurs, the row has only a "Note"
    column that describes it.
    """
    try:
        programs = {
            x: futures[x].result() for x in (case.implementation, case.baseline) if x.jit
        }
        (measurement,) = harness.measure_cases(
            [case], round_count, programs, _MIN_RUN_SECONDS
        )
        return harness.format_row(measurement)
    except Exception as error:
        return {"Note": describe_failure(error)}


def run_worker(
    connection: Connection, section: str, indices: list[int], tiny: bool, round_count: int
) -> None:
    """Compiles and times the cases at `indices` of the report section `section`.

    After compiling, this function sends "compiled" on `connection` and waits for a message
    from the parent process. It then times the cases and sends a table row for each.
    """
    cases = [get_section_cases(section, tiny)[index] for index in indices]
    futures = compile_cases(cases)
    # PyTorch is imported last, so that JAX has already loaded its own CUDA libraries.
    can_run = not uses_pytorch(cases[0]) or load_pytorch()
    connection.send("compiled")
    connection.recv()
    for case in cases:
        if can_run:
            connection.send(measure_row(case, futures, round_count))
        else:
            connection.send({"Note": "skipped: PyTorch has no CUDA support"})
        gc.collect()  # Reference cycles could keep this row's arrays on the GPU.
