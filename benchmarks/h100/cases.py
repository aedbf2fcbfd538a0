"""The cases of `make bench-h100`, at sizes that are typical for a GPU."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import optax_ext as ox
from benchmarks import graphs, schedules, segments, sparse, steps, transformations
from benchmarks.harness import BenchmarkCase, Implementation
from benchmarks.trees import Tree


def make_gradient_cases() -> Iterator[BenchmarkCase]:
    """Yields the cases for gradient transformations, on 336M parameters in 11 arrays."""
    yield from transformations.make_cases(Tree("wide"))
    yield from transformations.make_default_rule_cases(Tree("wide"))
    yield from transformations.make_precision_cases(Tree("wide", "float16"))


def make_gpt2_cases() -> Iterator[BenchmarkCase]:
    """Yields cases that run an optimizer step on GPT-2's 124M parameters in 121 arrays."""
    for case in (
        transformations.make_stabilized_case(Tree("gpt2")),
        transformations.make_low_precision_case(Tree("gpt2")),
    ):
        yield case._replace(name=f"GPT-2, {case.name}")


def make_table_cases() -> Iterator[BenchmarkCase]:
    """Yields the cases for an embedding table with 10M rows of 128 elements.

    A batch has 65,536 bags. Each bag is a list of 40 row indices whose rows are reduced.
    """
    bag_count = 2**16
    bags = segments.Bags(10**7, 128, np.full(bag_count, 40))
    for reduction in ("sum", "mean", "max", "logsumexp"):
        for backward in (False, True):
            yield segments.make_bag_case(f"Bag {reduction}", bags, reduction, backward)
    yield from _make_reduction_cases(
        "`lengths_reduce`",
        ox.lengths_reduce,
        segments.reduce_with_jax,
        lambda: [(bags.make_rows(), bags.make_batch()[1])],
    )
    yield from _make_reduction_cases(
        "`segment_reduce`",
        lambda rows, ids: ox.segment_reduce(rows, ids, bag_count),
        lambda rows, ids: jax.ops.segment_sum(rows, ids, bag_count),
        lambda: [(bags.make_rows(), bags.make_batch()[0])],
    )
    yield sparse.make_dense_case("Sparse Adagrad", sparse.SPARSE_ADAGRAD, bags)
    yield sparse.make_dense_case("Row-wise Adagrad", sparse.ROWWISE_ADAGRAD, bags)


def _make_reduction_cases(
    name: str,
    reduce_fn: Callable[..., jax.Array],
    baseline_fn: Callable[..., jax.Array],
    make_inputs: Callable[[], list[Any]],
) -> Iterator[BenchmarkCase]:
    """Yields two cases that compare `reduce_fn` with `baseline_fn`.

    The first computes the function's output. The second computes the gradient of the
    output's squared norm.
    """

    def make_value_step(fn: Callable[..., jax.Array]) -> Callable[[Any], jax.Array]:
        return lambda inputs: fn(*inputs)

    def make_gradient_step(fn: Callable[..., jax.Array]) -> Callable[[Any], jax.Array]:
        return make_value_step(jax.grad(lambda *args: (fn(*args) ** 2).sum()))

    for suffix, make_step in [
        ("", make_value_step),
        (", with gradient", make_gradient_step),
    ]:
        yield BenchmarkCase(
            name + suffix,
            Implementation("", make_step(reduce_fn)),
            Implementation("plain JAX", make_step(baseline_fn)),
            make_inputs,
        )


def make_graph_cases() -> Iterator[BenchmarkCase]:
    """Yields a case for each edge reduction, on a graph of 1M edges and 100,000 nodes."""
    graph = graphs.Graph(*graphs.SIZES["large"])
    for reduction in graphs.WIDTHS:
        yield graphs.make_case(f"Graph {reduction}", reduction, graph, "jraph")


def make_schedule_cases() -> Iterator[BenchmarkCase]:
    case = next(schedules.make_cases())
    yield case._replace(name="Schedule", make_inputs=lambda: [np.int32(0)])


WORKLOADS = {
    "gradients": make_gradient_cases,
    "gpt2": make_gpt2_cases,
    "steps": steps.make_mesh_cases,
    "tables": make_table_cases,
    "graphs": make_graph_cases,
    "schedules": make_schedule_cases,
}
