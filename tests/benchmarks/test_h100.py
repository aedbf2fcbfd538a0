"""Checks upper limits on the costs of the benchmark programs, compiled for H100 GPUs.

These tests need the `h100` extra, but no GPU.
"""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext as ox
from benchmarks import transformations
from benchmarks.h100.cases import WORKLOADS
from benchmarks.h100.compiler import measure_for_h100
from benchmarks.harness import BenchmarkCase, Implementation
from benchmarks.trees import Tree

pytest.importorskip("jax_plugins.xla_cuda12")
# Without a GPU, JAX cannot load a cached program. It warns, and compiles the program again.
pytestmark = pytest.mark.filterwarnings("ignore:Error reading persistent compilation cache")


def make_cases_without_optimizer():
    for name, tx in {
        "Clip alone": ox.clip_by_adaptive_norm(),
        "Skip alone": ox.skip_spikes(optax.identity()),
        "Statistics by leaf": ox.collect_statistics(per_leaf=True),
    }.items():
        yield transformations.make_case(Tree("wide"), name, tx, "", tx)


@functools.cache
def get_cases():
    factories = [*WORKLOADS.values(), make_cases_without_optimizer]
    return {case.name: case for make_cases in factories for case in make_cases()}


def measure_case(name, device_count=1, baseline=False):
    return measure_for_h100(get_cases()[name], device_count, baseline)


def measure_case_and_baseline(name, device_count=1):
    return measure_case(name, device_count), measure_case(name, device_count, baseline=True)


@pytest.mark.parametrize(
    ("name", "device_count", "max_memory_traffic", "max_kernel_count"),
    [
        ("Statistics", 1, 1.05, 35),
        ("Clip alone", 1, 4.05, 70),
        ("Skip alone", 1, 4.05, 70),
        ("Statistics by leaf", 1, 4.05, 60),
        ("Clip", 1, 8.1, 46),
        ("Skip", 1, 8.1, 65),
        ("Per-leaf clip, default rule", 1, 8.1, 52),
        ("Statistics, skip and clip", 1, 8.1, 160),
        ("Statistics, skip and clip", 8, 8.1, 200),
        ("Bag sum", 1, 1.25, 18),
        ("Bag mean", 1, 1.25, 18),
        ("Bag sum, backward", 1, 6.5, 38),
        ("Bag max, backward", 1, 10, 47),
        ("Bag sum", 8, 16, 32),
        ("`lengths_reduce`, with gradient", 1, 2.3, 28),
        ("`segment_reduce`, with gradient", 1, 3.3, 23),
        ("Sparse Adagrad", 1, 14.5, 58),
        ("Row-wise Adagrad", 1, 6.7, 56),
    ],
)
def test_step_has_no_host_sync_and_stays_within_limits(
    name, device_count, max_memory_traffic, max_kernel_count
):
    metrics = measure_case(name, device_count)
    assert metrics.host_sync_count == 0
    assert metrics.memory_traffic <= max_memory_traffic
    assert metrics.kernel_count <= max_kernel_count


def test_sparse_adagrad_temporaries_are_below_twice_the_looked_up_rows():
    assert measure_case("Sparse Adagrad").temporary_mb <= 2200


def test_softmax_launches_no_more_kernels_than_jraph():
    metrics, baseline = measure_case_and_baseline("Graph softmax")
    assert metrics.host_sync_count == 0
    assert metrics.kernel_count <= baseline.kernel_count


def test_other_segment_operations_have_no_host_sync():
    def run_all_operations(inputs):
        rows, ids, lengths = inputs

        def loss_fn(rows):
            results = [
                ox.segment_normalize(rows, ids, 99),
                ox.lengths_softmax(rows, lengths),
            ]
            for reduction in ("std", "prod", "count", "argmax"):
                results.append(ox.segment_reduce(rows, ids, 99, reduction))
                results.append(ox.embedding_bag(rows, ids, lengths, reduction))
            return sum(jnp.sin(x).sum() for x in results)

        return jax.value_and_grad(loss_fn)(rows)

    def make_inputs():
        return [(jnp.ones((300_000, 8)), jnp.ones(300_000, int), jnp.ones(99, int))]

    implementation = Implementation("", run_all_operations)
    case = BenchmarkCase("", implementation, implementation, make_inputs)
    assert measure_for_h100(case).host_sync_count == 0


def test_statistics_skip_and_clip_communicate_only_scalars_in_few_collectives():
    metrics = measure_case("Statistics, skip and clip", 8)
    assert metrics.communication < 1e-4
    assert metrics.collective_count <= 8


def test_loss_scale_and_rounding_together_add_one_pass_over_the_gradient():
    metrics, baseline = measure_case_and_baseline("Loss scale and rounding")
    assert metrics.host_sync_count == 0
    assert metrics.memory_traffic <= baseline.memory_traffic + 1.01


def test_idle_call_of_accumulate_copies_nothing():
    metrics, baseline = measure_case_and_baseline("Window of 8")
    assert baseline.memory_traffic == pytest.approx(88, abs=0.1)
    assert metrics.memory_traffic <= 41.1
    assert metrics.kernel_count <= 1.1 * baseline.kernel_count
    assert metrics.host_sync_count <= 9
    assert metrics.temporary_mb < 1


@pytest.mark.parametrize(
    ("name", "max_traffic_ratio"),
    [("Data-parallel", 1.02), ("Data-parallel, `data_axis`", 0.95)],
)
def test_stabilized_step_costs_no_more_than_hand_written_scan(name, max_traffic_ratio):
    metrics, baseline = measure_case_and_baseline(name, 8)
    assert metrics.communication <= 1.001
    assert metrics.memory_traffic <= max_traffic_ratio * baseline.memory_traffic
    assert metrics.temporary_mb <= 1.01 * baseline.temporary_mb
