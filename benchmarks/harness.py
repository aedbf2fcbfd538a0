"""Times an implementation and its baseline side by side, and compares their results."""

import dataclasses
import itertools
import math
import statistics
import time
import timeit
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# A timed run that is shorter than this threshold is preceded by an untimed run, which warms
# the CPU caches.
_WARMUP_THRESHOLD_SECONDS = 0.5
# A step is compiled up to three times to measure its compile time. The repetitions stop
# early once they have taken this many seconds in total.
_COMPILE_BUDGET_SECONDS = 1.5


@dataclasses.dataclass(frozen=True, eq=False)
class Implementation:
    """One way to compute a benchmark case, with optax_ext or with a baseline.

    The carry is the state that one call of `step` passes to the next.

    Attributes:
        name: The label in the "Baseline" column of a table.
        step: Called as `step(carry, inputs)`, and returns the new carry. If `init` is None,
            it is called as `step(inputs)`, and its result takes the role of the carry.
        init: Returns the initial carry, such as parameters and optimizer state.
        get_result: Selects the arrays in the carry that are compared with the baseline's.
        jit: Whether the harness compiles `step`, with the carry donated.
        synchronize: Takes the carry, and blocks until all dispatched steps have finished.
    """

    name: str
    step: Callable[..., Any]
    init: Callable[[], Any] | None = None
    get_result: Callable[[Any], Any] = lambda carry: carry
    jit: bool = True
    synchronize: Callable[[Any], Any] = jax.block_until_ready


class BenchmarkCase(NamedTuple):
    """One row of a table. It holds no arrays, so creating a case allocates no memory.

    Attributes:
        name: The label of the row.
        implementation: The code that uses optax_ext.
        baseline: The code that it is compared with.
        make_inputs: Returns a list of inputs. One timed run calls `step` once for each.
        tolerance: The largest accepted relative difference between the two results, for
            each array. None disables the comparison.
        checked_step_count: The number of steps after which the results are compared. The
            default is one step for each input.
        report_read_passes: Whether the time is also reported as a multiple of the time that
            it takes to read the inputs once.
        note: Text that is printed with the row.
        data_bytes: `benchmarks.h100` reports memory traffic and communication as multiples
            of this number of bytes. The default is the size of one input.
        iteration_count: The number of iterations that `benchmarks.h100` assumes for a loop
            whose length is unknown at compile time.
        get_partition_specs: Maps the arguments of `step` to their `PartitionSpec`s in
            `benchmarks.h100`. The default is `get_fsdp_specs`.
    """

    name: str
    implementation: Implementation
    baseline: Implementation
    make_inputs: Callable[[], list[Any]]
    tolerance: float | None = 1e-4
    checked_step_count: int | None = None
    report_read_passes: bool = False
    note: str = ""
    data_bytes: int | None = None
    iteration_count: int = 1
    get_partition_specs: Callable[[tuple], Any] | None = None


class Program(NamedTuple):
    """A step function that is ready to run, with its compile time and temporary memory.

    Both numbers are NaN if the step is not compiled with `jax.jit`.
    """

    step: Callable[..., Any]
    compile_seconds: float = math.nan
    temporary_mb: float = math.nan


class Measurement(NamedTuple):
    """The timings of one benchmark case. Each pair is `(implementation, baseline)`.

    Attributes:
        case: The case that was measured.
        seconds: The median time of one run over all inputs.
        programs: The programs that were run.
        relative_error: The largest relative difference between the two results.
        read_seconds: The time to read the inputs once, or NaN if it was not measured.
    """

    case: BenchmarkCase
    seconds: tuple[float, float]
    programs: tuple[Program, Program]
    relative_error: float
    read_seconds: float

    @property
    def results_match(self) -> bool:
        return self.case.tolerance is None or self.relative_error <= self.case.tolerance


def get_fsdp_specs(arrays: Any) -> Any:
    """Returns a `PartitionSpec` for each of `arrays`, for fully sharded data parallelism.

    An array is sharded along its first axis if it has at least 2**16 elements and that axis
    is divisible by 8 devices. Other arrays are replicated.
    """
    return jax.tree.map(
        lambda x: jax.P("x") if x.size >= 2**16 and not x.shape[0] % 8 else jax.P(), arrays
    )


def get_abstract_arguments(implementation: Implementation, inputs: Any) -> tuple:
    """Returns the arguments of `implementation.step`, for tracing it with `inputs`.

    If the step has a state, the first argument is the shapes and dtypes of
    `implementation.init()`, so that no memory is allocated for the state.
    """
    if implementation.init is None:
        return (inputs,)
    return jax.eval_shape(implementation.init), inputs


def lower_step(implementation: Implementation, arguments: tuple) -> jax.stages.Lowered:
    donate_argnums = 0 if implementation.init else ()
    return jax.jit(implementation.step, donate_argnums=donate_argnums).lower(*arguments)


def compile_step(lowered: jax.stages.Lowered, tracing_seconds: float) -> Program:
    """Compiles `lowered`. The reported compile time includes `tracing_seconds`."""
    start_time = time.perf_counter()
    compiled = lowered.compile()
    seconds = tracing_seconds + time.perf_counter() - start_time
    return Program(compiled, seconds, compiled.memory_analysis().temp_size_in_bytes / 1e6)


class Runner:
    """Runs and times the step of one `Implementation` on each of `inputs`.

    The runner keeps the step's state in `carry` between runs. It compiles the step, unless
    the caller passes a compiled `program`.
    """

    def __init__(
        self,
        implementation: Implementation,
        inputs: list[Any],
        program: Program | None = None,
    ) -> None:
        self.implementation, self.inputs = implementation, inputs
        self.carry = implementation.init() if implementation.init else None
        self.program = program or self._compile_program()
        self.last_seconds = math.nan

    def _get_arguments(self, step_inputs: Any) -> tuple:
        return (self.carry, step_inputs) if self.implementation.init else (step_inputs,)

    def _compile_program(self) -> Program:
        """Compiles the step up to three times.

        Returns the `Program` with the shortest compile time.
        """
        if not self.implementation.jit:
            return Program(self.implementation.step)
        programs: list[Program] = []
        while len(programs) < 3:
            jax.clear_caches()
            start_time = time.perf_counter()
            lowered = lower_step(self.implementation, self._get_arguments(self.inputs[0]))
            programs.append(compile_step(lowered, time.perf_counter() - start_time))
            if sum(x.compile_seconds for x in programs) >= _COMPILE_BUDGET_SECONDS:
                break
        return min(programs, key=lambda program: program.compile_seconds)

    def time_run(self, repeat_count: int = 1, step_count: int | None = None) -> float:
        """Calls the step on each of the first `step_count` inputs, and returns the seconds.

        The run is repeated `repeat_count` times, and the result is the mean time of one
        run. The host waits for the device only once, after the last repetition.
        """

        def run_steps() -> None:
            for step_inputs in self.inputs[:step_count] * repeat_count:
                self.carry = self.program.step(*self._get_arguments(step_inputs))
            self.implementation.synchronize(self.carry)

        # `timeit` disables the garbage collector, whose pauses can be longer than a run.
        self.last_seconds = timeit.timeit(run_steps, number=1) / repeat_count
        return self.last_seconds

    def get_result(self) -> Any:
        return self.implementation.get_result(self.carry)


def measure_cases(
    cases: Iterable[BenchmarkCase],
    round_count: int,
    programs: Mapping[Implementation, Program] | None = None,
    min_run_seconds: float = 0.0,
) -> Iterator[Measurement]:
    """Yields a `Measurement` with the timings and the relative error of each of `cases`.

    Consecutive cases with the same `baseline` and `make_inputs` objects are measured
    together, so their baseline is compiled and timed only once.

    Args:
        cases: The cases to measure.
        round_count: The number of timed runs, of which the median is reported.
        programs: The steps that are already compiled.
        min_run_seconds: The approximate minimum duration of one measurement. A shorter run
            is repeated without waiting for the device in between, so that an accelerator
            overlaps dispatch and computation, as it does in training.
    """
    for _, group in itertools.groupby(cases, lambda x: (x.baseline, x.make_inputs)):
        yield from _measure_group(list(group), round_count, programs or {}, min_run_seconds)


def _measure_group(
    cases: list[BenchmarkCase],
    round_count: int,
    programs: Mapping[Implementation, Program],
    min_run_seconds: float,
) -> list[Measurement]:
    first_case = cases[0]
    inputs = first_case.make_inputs()
    implementations = [first_case.baseline, *(case.implementation for case in cases)]
    baseline, *runners = (Runner(x, inputs, programs.get(x)) for x in implementations)
    readers = []
    if first_case.report_read_passes:
        readers.append(Runner(Implementation("", _sum_leaves), inputs))
    all_runners = [baseline, *runners, *readers]
    for runner in all_runners:
        runner.time_run(step_count=first_case.checked_step_count)
    errors = [
        math.nan
        if case.tolerance is None
        else compute_relative_error(runner.get_result(), baseline.get_result())
        for case, runner in zip(cases, runners, strict=True)
    ]
    seconds = _time_alternately(all_runners, round_count, min_run_seconds)
    return [
        Measurement(
            case,
            (seconds[runner], seconds[baseline]),
            (runner.program, baseline.program),
            error,
            seconds[readers[0]] if readers else math.nan,
        )
        for case, runner, error in zip(cases, runners, errors, strict=True)
    ]


def _time_alternately(
    runners: Sequence[Runner], round_count: int, min_run_seconds: float
) -> dict[Runner, float]:
    """Times each of `runners` once per round, and returns each runner's median seconds.

    The order of the runners is reversed after every round.
    """
    times: dict[Runner, list[float]] = {runner: [] for runner in runners}
    for round_index in range(round_count):
        for runner in runners if round_index % 2 else reversed(runners):
            # Pause, because the previous runner may still be freeing memory or have
            # busy-waiting threads, which would slow this runner down.
            time.sleep(0.02)
            if runner.last_seconds < _WARMUP_THRESHOLD_SECONDS:
                runner.time_run()
            repeat_count = max(1, math.ceil(min_run_seconds / runner.last_seconds))
            times[runner].append(runner.time_run(repeat_count))
    return {runner: statistics.median(values) for runner, values in times.items()}


def _sum_leaves(tree: Any) -> jax.Array:
    return sum(leaf.sum(dtype=jnp.float32) for leaf in jax.tree.leaves(tree))


def compute_relative_error(actual: Any, expected: Any) -> float:
    """Returns the largest `norm(actual - expected) / norm(expected)` of any pytree leaf.

    The result is NaN if the error of any leaf is NaN.
    """
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    errors = jax.device_get([_compute_leaf_error(*pair) for pair in pairs])
    return float(np.max(errors, initial=0.0))


@jax.jit
def _compute_leaf_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    difference = jnp.linalg.norm(actual - expected)
    return jnp.where(difference == 0, 0, difference / jnp.linalg.norm(expected))


def format_row(measurement: Measurement) -> dict[str, str]:
    """Returns the cells of a table row by column name."""

    def format_pair(values: Iterable[float]) -> str:
        return " / ".join("-" if math.isnan(x) else f"{x:.2f}" for x in values)

    case, (seconds, baseline_seconds), programs, error, read_seconds = measurement
    row = {
        "Case": case.name,
        "Baseline": case.baseline.name,
        "optax_ext, ms": f"{seconds * 1e3:.3f}",
        "Baseline, ms": f"{baseline_seconds * 1e3:.3f}",
        "Speed-up": f"{baseline_seconds / seconds:.2f}x",
        "Temporaries, MB": format_pair(x.temporary_mb for x in programs),
        "Compile, s": format_pair(x.compile_seconds for x in programs),
    }
    if case.report_read_passes:
        row["Read passes"] = f"{seconds / read_seconds:.1f}"
    if not measurement.results_match:
        row["Note"] = f"FAILED: results differ by {error:.2g}, tolerance {case.tolerance:g}"
    elif case.note:
        row["Note"] = case.note
    return row
