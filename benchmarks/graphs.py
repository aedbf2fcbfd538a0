"""Benchmarks the values and gradients of the edge reductions in a graph neural network."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import optax_ext as ox
from benchmarks.harness import BenchmarkCase, Implementation
from benchmarks.pytorch import copy_to_torch, make_torch_baseline
from benchmarks.trees import make_random_arrays

# The numbers of nodes and edges, which are close to those of Cora and ogbn-arxiv.
SIZES = {"small": (2_700, 10_000), "large": (100_000, 1_000_000)}
# The number of features on each edge, for each reduction.
WIDTHS = {"sum": 64, "mean": 64, "max": 64, "var": 64, "softmax": 8}


class Graph(NamedTuple):
    """A random graph whose in-degrees are uniform, or follow a power law."""

    node_count: int
    edge_count: int
    power_law: bool = False

    def make_inputs(self, reduction: str) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns random edge features, the target node of each edge, and a cotangent.

        The cotangent is a random gradient with the shape of the output of `reduction`.
        """
        rng = np.random.default_rng(0)
        weights = np.arange(1.0, self.node_count + 1) ** -float(self.power_law)
        probabilities = rng.permutation(weights / weights.sum())
        receivers = rng.choice(self.node_count, self.edge_count, p=probabilities)
        output_count = self.edge_count if reduction == "softmax" else self.node_count
        shapes = [(self.edge_count, WIDTHS[reduction]), (output_count, WIDTHS[reduction])]
        features, cotangent = make_random_arrays(shapes, 0, 1.0, "float32")
        return features, jax.device_put(receivers.astype(np.int32)), cotangent


def reduce_with_optax_ext(reduction: str, x: Any, ids: Any, node_count: int) -> jax.Array:
    if reduction == "softmax":
        return ox.segment_softmax(x, ids, node_count)
    return ox.segment_reduce(x, ids, node_count, reduction)


def reduce_with_jraph(reduction: str, x: Any, ids: Any, node_count: int) -> jax.Array:
    import jraph  # Imported here, because the other baselines must work without jraph.

    suffix = {"var": "variance", "max": "max_or_constant"}.get(reduction, reduction)
    return getattr(jraph, f"segment_{suffix}")(x, ids, node_count)


def reduce_with_jax(reduction: str, x: Any, ids: Any, node_count: int) -> jax.Array:
    """Reduces the edge features `x` by their target nodes `ids`, using only `jax.ops`.

    A node without edges gets 0, as it does with optax_ext, jraph and PyTorch.
    """

    def sum_edges(values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values, ids, node_count)

    if reduction == "sum":
        return sum_edges(x)
    if reduction == "max":
        maxima = jax.ops.segment_max(x, ids, node_count)
        return jnp.where(jnp.isneginf(maxima), 0, maxima)
    if reduction == "softmax":
        maxima = jax.ops.segment_max(jax.lax.stop_gradient(x), ids, node_count)
        exponentials = jnp.exp(x - maxima[ids])
        return exponentials / sum_edges(exponentials)[ids]
    counts = jnp.maximum(sum_edges(jnp.ones_like(x[:, :1])), 1)
    means = sum_edges(x) / counts
    return means if reduction == "mean" else sum_edges((x - means[ids]) ** 2) / counts


def reduce_with_torch(reduction: str, x: Any, ids: Any, node_count: int) -> Any:
    """Reduces the edge features `x` by their target nodes `ids`, with PyTorch.

    It uses the same operations as the library PyTorch Geometric.
    """

    def reduce_edges(reduction: str, values: Any) -> Any:
        return reduce_with_torch(reduction, values, ids, node_count)

    if reduction == "var":
        deviations = x - reduce_edges("mean", x).index_select(0, ids)
        return reduce_edges("mean", deviations.square())
    if reduction == "softmax":
        exponentials = (x - reduce_edges("max", x.detach()).index_select(0, ids)).exp()
        return exponentials / reduce_edges("sum", exponentials).index_select(0, ids)
    if reduction == "mean":
        counts = x.new_zeros(node_count).scatter_add_(0, ids, x.new_ones(len(ids)))
        return reduce_edges("sum", x) / counts.clamp(min=1)[:, None]
    zeros, index = x.new_zeros(node_count, x.shape[1]), ids[:, None].expand_as(x)
    if reduction == "max":
        return zeros.scatter_reduce_(0, index, x, "amax", include_self=False)
    return zeros.scatter_add_(0, index, x)


def _make_jax_step(
    name: str, reduce_fn: Callable[..., jax.Array], reduction: str, graph: Graph
) -> Implementation:
    def run_step(inputs: Any) -> Any:
        features, ids, cotangent = inputs
        forward = functools.partial(reduce_fn, reduction)
        value, vjp_fn = jax.vjp(lambda x: forward(x, ids, graph.node_count), features)
        return value, *vjp_fn(cotangent)

    return Implementation(name, run_step)


def _make_torch_step(reduction: str, graph: Graph) -> Implementation:
    def init() -> Any:
        features, ids, cotangent = copy_to_torch(graph.make_inputs(reduction))
        return features.requires_grad_(), ids.long(), cotangent

    def run_step(inputs: Any) -> Any:
        import torch

        features, ids, cotangent = inputs
        value = reduce_with_torch(reduction, features, ids, graph.node_count)
        return value.detach(), *torch.autograd.grad(value, features, cotangent)

    return make_torch_baseline("PyTorch", init, run_step)


def make_case(name: str, reduction: str, graph: Graph, baseline_name: str) -> BenchmarkCase:
    """Returns a case that compares optax_ext's `reduction` over `graph` with a baseline.

    `baseline_name` is "jraph", "plain JAX" or "PyTorch".
    """
    if baseline_name == "PyTorch":
        baseline = _make_torch_step(reduction, graph)
    else:
        reduce_fn = {"jraph": reduce_with_jraph, "plain JAX": reduce_with_jax}[
            baseline_name
        ]
        baseline = _make_jax_step(baseline_name, reduce_fn, reduction, graph)
    return BenchmarkCase(
        name,
        _make_jax_step("", reduce_with_optax_ext, reduction, graph),
        baseline,
        lambda: [graph.make_inputs(reduction)],
        tolerance=1e-3,
    )


def make_cases() -> Iterator[BenchmarkCase]:
    for reduction, size, power_law in itertools.product(WIDTHS, SIZES, (False, True)):
        name = f"`{reduction}`, {size}, {'power law' if power_law else 'uniform'}"
        for baseline_name in ("jraph", "PyTorch"):
            yield make_case(name, reduction, Graph(*SIZES[size], power_law), baseline_name)
