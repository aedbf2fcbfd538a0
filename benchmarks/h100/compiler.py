"""Compiles benchmark cases for H100s from the shapes of their arguments alone."""

import functools
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

from benchmarks.h100.counts import count_operations
from benchmarks.harness import BenchmarkCase, get_abstract_arguments, get_fsdp_specs


class H100Metrics(NamedTuple):
    """The costs on one H100 of calling a benchmark case's step once for each input.

    Attributes:
        memory_traffic: The bytes that kernels read and write, divided by
            `case.data_bytes / device_count`. If the benchmark case defines
            `get_partition_specs`, the divisor is `case.data_bytes` instead.
        kernel_count: The number of kernel launches.
        host_sync_count: The number of times that the host waits for the device.
        communication: The bytes passed to collectives, divided by `case.data_bytes`.
        collective_count: The number of collectives.
        temporary_mb: The temporary memory of the program, in megabytes.
        compile_seconds: The wall-clock time of tracing and compilation.
    """

    memory_traffic: float
    kernel_count: int
    host_sync_count: int
    communication: float
    collective_count: int
    temporary_mb: float
    compile_seconds: float


@functools.cache
def get_h100_devices() -> list[Any]:
    """Returns eight H100 devices that can be compiled for, but cannot run programs."""
    target = Path(__file__).with_name("target.txtpb").read_text()
    return topologies.get_topology_desc(
        platform="cuda", target_config=target, topology="1x1x8"
    ).devices


def lower_for_h100(
    case: BenchmarkCase, device_count: int = 1, baseline: bool = False
) -> jax.stages.Lowered:
    """Lowers the step of `case.implementation`, or of `case.baseline` if `baseline`.

    The target is a mesh of `device_count` H100s with a single axis named "x".
    """
    implementation = case.baseline if baseline else case.implementation
    arguments = get_abstract_arguments(implementation, jax.eval_shape(case.make_inputs)[0])
    mesh = jax.sharding.Mesh(np.array(get_h100_devices()[:device_count]), "x")
    specs = (case.get_partition_specs or get_fsdp_specs)(arguments)
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    arguments = jax.tree.map(lambda x, s: x.update(sharding=s), arguments, shardings)
    options = {"donate_argnums": 0, "out_shardings": shardings[0]}
    step = jax.jit(implementation.step, **(options if implementation.init else {}))
    return step.lower(*arguments)


def measure_for_h100(
    case: BenchmarkCase, device_count: int = 1, baseline: bool = False
) -> H100Metrics:
    """Compiles one step of `case` for `device_count` H100s, and returns its metrics.

    The step is that of `case.baseline` if `baseline`, and else of `case.implementation`. If
    `case` has several inputs, the counts cover one call for each, as in gradient
    accumulation: one call runs the optimizer, and the others only accumulate.
    """
    inputs = jax.eval_shape(case.make_inputs)
    # Load the GPU compiler before the timer starts, to exclude it from `compile_seconds`.
    get_h100_devices()
    start_time = time.perf_counter()
    compiled = lower_for_h100(case, device_count, baseline).compile()
    compile_seconds = time.perf_counter() - start_time

    program = compiled.as_text()
    counts = count_operations(program, iteration_count=case.iteration_count)
    counts += count_operations(program, idle=True) * (len(inputs) - 1)
    data_bytes = case.data_bytes or sum(
        leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(inputs[0])
    )
    local_bytes = data_bytes if case.get_partition_specs else data_bytes / device_count
    return H100Metrics(
        counts.memory_bytes / local_bytes,
        counts.kernel_count,
        counts.host_sync_count,
        counts.communicated_bytes / data_bytes,
        counts.collective_count,
        compiled.memory_analysis().temp_size_in_bytes / 1e6,
        compile_seconds,
    )
