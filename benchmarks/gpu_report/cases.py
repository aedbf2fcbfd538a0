"""Defines the benchmark cases of the GPU report, in sections ordered by importance."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import optax

import optax_ext as ox
from benchmarks import graphs, padding, segments, sparse, transformations
from benchmarks.harness import BenchmarkCase, Implementation
from benchmarks.transformations import ADAMW, DEFAULT_RULE_TOLERANCE, OPTAX_CLIP
from benchmarks.trees import Tree
from optax_ext._xla import platforms


class Sizes(NamedTuple):
    """The model, table and batch sizes that the GPU report's benchmark cases use."""

    model: padding.Setup
    small_tree: Tree
    large_tree: Tree
    bags: segments.Bags
    graph: graphs.Graph


FULL_SIZES = Sizes(
    # GPT-2, with the vocabulary rounded up to a multiple of 128 for the tensor cores.
    padding.Setup(
        width=768,
        layer_count=12,
        vocabulary_size=50304,
        length=256,
        max_tokens=8192,
        example_count=512,
        batch_count=2,
        dtype="bfloat16",
        scan_layers=True,
    ),
    Tree("tree"),
    Tree("large"),
    segments.GPU_BAGS,
    graphs.Graph(*graphs.SIZES["large"]),
)
TINY_SIZES = Sizes(
    FULL_SIZES.model._replace(
        width=64,
        layer_count=1,
        vocabulary_size=32,
        length=64,
        max_tokens=256,
        example_count=8,
    ),
    Tree("minimal"),
    Tree("minimal"),
    segments.Bags(100, 4, segments.sample_lengths(8, 4)),
    graphs.Graph(20, 100),
)


def make_padding_cases(sizes: Sizes) -> Iterator[BenchmarkCase]:
    setup = sizes.model
    long_setup = setup._replace(
        length=4 * setup.length, example_count=setup.example_count // 4
    )
    yield from padding.make_method_cases(
        setup, f", length {setup.length}", ("Packing", "Buckets", "Packed ahead of time")
    )
    yield from padding.make_method_cases(
        long_setup, f", length {long_setup.length:,}", ("Packing", "Buckets")
    )
    unpadded_setup = setup._replace(has_padding=False)
    yield from padding.make_method_cases(unpadded_setup, ", no padding", ["Packing"])


def make_optimizer_cases(tree: Tree) -> Iterator[BenchmarkCase]:
    yield transformations.make_stabilized_case(tree)
    yield transformations.make_default_clip_case(tree)
    yield transformations.make_torch_adamw_case(tree)


def make_small_tree_cases(sizes: Sizes) -> Iterator[BenchmarkCase]:
    yield from make_optimizer_cases(sizes.small_tree)
    yield transformations.make_statistics_case(sizes.small_tree)


def make_window_cases(sizes: Sizes) -> Iterator[BenchmarkCase]:
    for size_name, tree in {"23M": sizes.small_tree, "1B": sizes.large_tree}.items():
        yield transformations.make_case(
            tree,
            f"Window of 8, {size_name}",
            ox.stabilize_optimizer(ADAMW, accumulation_steps=8),
            "`MultiSteps`",
            optax.MultiSteps(OPTAX_CLIP, 8),
            step_count=8,
            tolerance=DEFAULT_RULE_TOLERANCE,
        )


def make_sparse_cases(sizes: Sizes) -> Iterator[BenchmarkCase]:
    for distribution in segments.DISTRIBUTIONS:
        yield from sparse.make_distribution_cases(distribution, sizes.bags)


def make_bag_cases(sizes: Sizes) -> Iterator[BenchmarkCase]:
    for distribution, zipf in segments.DISTRIBUTIONS.items():
        name, bags = f"Bag sum, {distribution}", sizes.bags._replace(zipf=zipf)
        yield segments.make_bag_case(name, bags)
        yield segments.make_bag_case(name, bags, backward=True)
        yield segments.make_torch_bag_case(name, bags)


def make_graph_cases(sizes: Sizes) -> Iterator[BenchmarkCase]:
    for reduction in ("sum", "max", "softmax"):
        for distribution, power_law in {"uniform": False, "power law": True}.items():
            name = f"`{reduction}`, {distribution}"
            graph = sizes.graph._replace(power_law=power_law)
            for baseline_name in ("plain JAX", "PyTorch"):
                yield graphs.make_case(name, reduction, graph, baseline_name)


def override_optimizations(
    implementation: Implementation, name: str, enabled: set[platforms.Optimization]
) -> Implementation:
    """Returns a copy of `implementation` with the given `name` and set of optimizations.

    `enabled` is the set of optax_ext's platform-specific optimizations that are active
    while the step is traced.
    """
    # The platform name is part of the key of JAX's tracing cache, so each set of
    # optimizations needs a distinct name.
    platform = "+".join(sorted(x.name for x in enabled)) or "none"

    def run_step(*args: Any) -> Any:
        with (
            mock.patch.dict(platforms.OPTIMIZATIONS, {platform: enabled}),
            platforms.override_platform(platform),
        ):
            return implementation.step(*args)

    return dataclasses.replace(implementation, name=name, step=run_step)


def make_optimization_cases(sizes: Sizes) -> Iterator[BenchmarkCase]:
    """Yields benchmark cases that measure the benefit of each CUDA optimization.

    Each case compares optax_ext with all optimizations against optax_ext with one disabled.
    """
    optimizer_cases = [transformations.make_stabilized_case(sizes.small_tree)]
    window_cases = [next(make_window_cases(sizes))]
    bag_cases = [segments.make_bag_case("Bag sum, uniform", sizes.bags)]
    sum_cases = [
        segments.make_segment_reduce_case(distribution, sizes.bags)
        for distribution in segments.DISTRIBUTIONS
    ]
    affected_cases = {
        "PACKED_SCALARS": window_cases,
        "BATCHED_REDUCTIONS": optimizer_cases,
        "MULTIWAY_SEARCH": bag_cases,
        "FLOAT64_SUMS": sum_cases,
    }
    enabled = platforms.OPTIMIZATIONS.get("cuda", set())
    for optimization in sorted(enabled, key=lambda x: x.name):
        # An optimization that is not in `affected_cases` is measured on every case.
        all_cases = optimizer_cases + window_cases + bag_cases + sum_cases
        for case in affected_cases.get(optimization.name, all_cases):
            yield case._replace(
                name=f"`{optimization.name}`: {case.name}",
                implementation=override_optimizations(case.implementation, "", enabled),
                baseline=override_optimizations(
                    case.implementation, "our reference", enabled - {optimization}
                ),
            )


SECTIONS: dict[str, Callable[[Sizes], Any]] = {
    "GPT-2 step": make_padding_cases,
    "Optimizer, 23M": make_small_tree_cases,
    "Optimizer, 1B": lambda sizes: make_optimizer_cases(sizes.large_tree),
    "Windows": make_window_cases,
    "Sparse steps": make_sparse_cases,
    "Bags": make_bag_cases,
    "GPU optimizations": make_optimization_cases,
    "Low precision, 1B": lambda x: [transformations.make_low_precision_case(x.large_tree)],
    "Graphs": make_graph_cases,
}


@functools.cache
def get_section_cases(section: str, tiny: bool) -> list[BenchmarkCase]:
    cases = SECTIONS[section](TINY_SIZES if tiny else FULL_SIZES)
    return [case._replace(report_read_passes=False) for case in cases]
