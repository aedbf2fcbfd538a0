"""Cases that compare embedding bags and segment reductions with plain JAX and PyTorch."""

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


class Bags(NamedTuple):
    """Describes a random embedding table and a batch of bags.

    A bag is a list of row indices, whose table rows are reduced to one vector.

    Attributes:
        row_count: The number of rows in the table.
        width: The number of elements in a row.
        lengths: The number of indices in each bag.
        zipf: Whether the indices follow Zipf(1.1) instead of a uniform distribution.
        dtype: The dtype of the table.
    """

    row_count: int
    width: int
    lengths: np.ndarray
    zipf: bool = False
    dtype: str = "float32"

    @property
    def lookup_bytes(self) -> int:
        """The total size of the rows that the bags look up."""
        return int(self.lengths.sum()) * self.width * jnp.dtype(self.dtype).itemsize

    def make_table(self) -> jax.Array:
        return make_random_arrays((self.row_count, self.width), 0, 1.0, self.dtype)

    def make_batch(self, seed: int = 0) -> tuple[jax.Array, jax.Array]:
        """Returns the concatenated row indices of all bags, and each bag's length."""
        indices = sample_indices(self.row_count, self.lengths.sum(), self.zipf, seed)
        return jax.device_put((indices, self.lengths.astype(np.int32)))

    def make_inputs(self, batch_count: int = 1) -> list[tuple[jax.Array, ...]]:
        """Returns `(table, indices, lengths)` for each batch. Only the indices differ."""
        table = self.make_table()
        return [(table, *self.make_batch(seed)) for seed in range(batch_count)]

    def make_rows(self) -> jax.Array:
        """Returns a random row for each index, as if the lookup had already been done."""
        return self._replace(row_count=int(self.lengths.sum())).make_table()


def sample_indices(row_count: int, size: int, zipf: bool, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    indices = rng.zipf(1.1, size) - 1 if zipf else rng.integers(0, row_count, size)
    return (indices % row_count).astype(np.int32)


def sample_lengths(bag_count: int, mean_length: int) -> np.ndarray:
    return np.random.default_rng(1).integers(1, 2 * mean_length, bag_count)


# The table and batch sizes of the main benchmark cases. A GPU needs larger sizes than a CPU
# to be fully utilized.
CPU_BAGS = Bags(10**6, 64, sample_lengths(4096, 40))
GPU_BAGS = Bags(10**7, 128, sample_lengths(65_536, 40))
SMALL_BAGS = Bags(10**5, 128, np.full(512, 20))
DISTRIBUTIONS = {"uniform": False, "Zipf": True}


def reduce_with_jax(
    rows: jax.Array, lengths: jax.Array, reduction: str = "sum"
) -> jax.Array:
    """Applies `reduction` to consecutive segments of `rows` with the given `lengths`.

    This is the plain JAX baseline. It neither validates its input nor handles empty
    segments.
    """
    bag_count = len(lengths)
    ids = jnp.repeat(jnp.arange(bag_count), lengths, total_repeat_length=len(rows))
    options = {"segment_ids": ids, "num_segments": bag_count, "indices_are_sorted": True}
    counts = lengths[:, None].astype(rows.dtype)
    if reduction in ("max", "min"):
        return getattr(jax.ops, f"segment_{reduction}")(rows, **options)
    if reduction.startswith("log"):
        maxima = jax.ops.segment_max(jax.lax.stop_gradient(rows), **options)
        sums = jax.ops.segment_sum(jnp.exp(rows - maxima[ids]), **options)
        return maxima + jnp.log(sums / counts if reduction == "logmeanexp" else sums)
    sums = jax.ops.segment_sum(rows, **options)
    return {"sum": sums, "mean": sums / counts, "sqrtn": sums / jnp.sqrt(counts)}[reduction]


def make_bag_case(
    name: str, bags: Bags, reduction: str = "sum", backward: bool = False
) -> BenchmarkCase:
    """Returns a case that compares `embedding_bag` with the same lookup in plain JAX.

    If `backward` is true, the case computes the gradient with respect to the table.
    """

    def pool_with_jax(table: Any, indices: Any, lengths: Any, reduction: str) -> jax.Array:
        return reduce_with_jax(table[indices], lengths, reduction)

    def run_step(pool_fn: Callable[..., jax.Array], inputs: Any) -> jax.Array:
        if not backward:
            return pool_fn(*inputs, reduction)
        (table, *batch), cotangent = inputs
        _, vjp_fn = jax.vjp(lambda table: pool_fn(table, *batch, reduction), table)
        return vjp_fn(cotangent)[0]

    def make_backward_inputs() -> list[Any]:
        cotangent = make_random_arrays((len(bags.lengths), bags.width), 1, 1.0, bags.dtype)
        return [(*bags.make_inputs(), cotangent)]

    return BenchmarkCase(
        f"{name}, backward" if backward else name,
        Implementation("", functools.partial(run_step, ox.embedding_bag)),
        Implementation("plain JAX", functools.partial(run_step, pool_with_jax)),
        make_backward_inputs if backward else bags.make_inputs,
        # The tolerance allows for the rounding error of the plain JAX baseline, which is
        # large in bfloat16 and in sums of many rows.
        tolerance=0.05 if bags.dtype == "bfloat16" else 1e-3,
        data_bytes=bags.lookup_bytes,
    )


def make_torch_bag_case(name: str, bags: Bags, batch_count: int = 1) -> BenchmarkCase:
    def init() -> Any:
        table = copy_to_torch(bags.make_table())
        batches = copy_to_torch([bags.make_batch(seed) for seed in range(batch_count)])
        return itertools.cycle(
            [(indices, table, (x.cumsum(0) - x).int()) for indices, x in batches]
        )

    def run_step(arguments: Iterator[tuple]) -> Any:
        import torch

        return torch.nn.functional.embedding_bag(*next(arguments), mode="sum")

    return BenchmarkCase(
        name,
        Implementation("", lambda inputs: ox.embedding_bag(*inputs)),
        make_torch_baseline("PyTorch", init, run_step),
        functools.partial(bags.make_inputs, batch_count),
        tolerance=1e-3,
    )


def make_lengths_reduce_cases(bags: Bags) -> Iterator[BenchmarkCase]:
    def make_inputs() -> list[Any]:
        return [(bags.make_rows(), jnp.asarray(bags.lengths, jnp.int32))]

    def reduce_with_torch(inputs: Any) -> Any:
        import torch

        return torch.segment_reduce(inputs[0], "sum", lengths=inputs[1], unsafe=True)

    implementation = Implementation("", lambda inputs: ox.lengths_reduce(*inputs))
    for baseline in (
        Implementation("plain JAX", lambda inputs: reduce_with_jax(*inputs)),
        make_torch_baseline(
            "PyTorch", lambda: copy_to_torch(make_inputs()[0]), reduce_with_torch
        ),
    ):
        yield BenchmarkCase("`lengths_reduce`, sum", implementation, baseline, make_inputs)


def make_segment_reduce_case(distribution: str, bags: Bags) -> BenchmarkCase:
    """Returns a case that compares `segment_reduce` with `jax.ops.segment_sum`.

    It sums `bags.lengths.sum()` random rows into `len(bags.lengths)` segments. The segment
    ids follow `distribution`, which is "uniform" or "Zipf".
    """
    segment_count, zipf = len(bags.lengths), DISTRIBUTIONS[distribution]

    def make_inputs() -> list[Any]:
        indices = sample_indices(bags.row_count, bags.lengths.sum(), zipf)
        # Multiplying by 31 spreads out the most frequent Zipf ids, which would otherwise be
        # adjacent.
        return [(bags.make_rows(), jax.device_put(indices * 31 % segment_count))]

    return BenchmarkCase(
        f"`segment_reduce`, {distribution} ids",
        Implementation("", lambda x: ox.segment_reduce(*x, segment_count)),
        Implementation("plain JAX", lambda x: jax.ops.segment_sum(*x, segment_count)),
        make_inputs,
        tolerance=1e-2,
    )


def make_cases() -> Iterator[BenchmarkCase]:
    is_cpu = jax.default_backend() == "cpu"
    bags = CPU_BAGS if is_cpu else GPU_BAGS
    for distribution, zipf in DISTRIBUTIONS.items():
        name, sampled_bags = f"Bag sum, {distribution}", bags._replace(zipf=zipf)
        yield make_bag_case(name, sampled_bags)
        yield make_torch_bag_case(name, sampled_bags)
        yield make_torch_bag_case(f"{name}, 8 batches", sampled_bags, batch_count=8)
    yield make_bag_case("Bag sum, Zipf", bags._replace(zipf=True), backward=True)
    yield from make_lengths_reduce_cases(bags)
    yield make_segment_reduce_case("Zipf", bags)
    yield make_segment_reduce_case("uniform", bags)
    yield make_bag_case("Small bags", SMALL_BAGS)
    yield make_torch_bag_case("Small bags", SMALL_BAGS)
    if is_cpu:
        large_bags = Bags(10**7, 64, sample_lengths(40_960, 40))
        yield make_bag_case("Bag sum, uniform, 10x", large_bags)
        yield make_torch_bag_case("Bag sum, uniform, 10x", large_bags)


def make_shape_cases() -> Iterator[BenchmarkCase]:
    """Yields forward and backward cases for unusual shapes, dtypes and reductions."""
    bags = Bags(50_257, 64, sample_lengths(1024, 40))
    variants = {
        "Bags of 1": bags._replace(lengths=np.ones(40_000, int)),
        "Bags of 1 to 3": bags._replace(lengths=sample_lengths(20_000, 2)),
        "Bags of 1,000": bags._replace(lengths=np.full(40, 1000)),
        "One giant bag": bags._replace(lengths=np.where(np.arange(1024) == 500, 40_000, 0)),
        "bfloat16": bags._replace(dtype="bfloat16"),
        **{f"Width {width}": bags._replace(width=width) for width in (1, 7, 512)},
        **{
            f"330,000 indices, width {width}": Bags(50_257, width, sample_lengths(8192, 40))
            for width in (1, 7, 64)
        },
    }
    for name, variant in variants.items():
        for backward in (False, True):
            yield make_bag_case(name, variant, "sum", backward)
    for reduction in ("mean", "sqrtn", "max", "min", "logsumexp", "logmeanexp"):
        for backward in (False, True):
            yield make_bag_case(f"`{reduction}`", bags, reduction, backward)
