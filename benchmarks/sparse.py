"""Cases that train an embedding table: forward pass, backward pass and optimizer step."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_ext as ox
from benchmarks import segments
from benchmarks.harness import BenchmarkCase, Implementation
from benchmarks.pytorch import copy_to_torch, make_torch_baseline
from benchmarks.segments import Bags

LEARNING_RATE, INITIAL_ACCUMULATOR = 0.01, 0.1
ADAGRAD = optax.adagrad(LEARNING_RATE, INITIAL_ACCUMULATOR)
SPARSE_ADAGRAD = ox.lazy_rows(ADAGRAD)
ROWWISE_ADAGRAD = ox.rowwise_adagrad(LEARNING_RATE, INITIAL_ACCUMULATOR)


def _get_checked_rows(bags: Bags) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices and initial values of some table rows that `bags` looks up.

    The benchmark checks its result by comparing how these rows change. If it compared the
    entire table, the relative error of an incorrect update would stay within the tolerance.
    """
    indices = np.asarray(bags.make_batch()[0])[:1000]
    return indices, np.asarray(bags.make_table()[indices])


def make_jax_step(name: str, tx: Any, bags: Bags, sparse: bool = True) -> Implementation:
    """Returns a step that trains the embedding table of `bags` with the optimizer `tx`.

    If `sparse` is true, the gradient is a `SparseRows`. Otherwise the step uses plain JAX
    and a dense gradient.
    """

    def loss_fn(table: jax.Array, indices: jax.Array, lengths: jax.Array) -> jax.Array:
        if sparse:
            return jnp.square(ox.embedding_bag(table, indices, lengths)).sum()
        return jnp.square(segments.reduce_with_jax(table[indices], lengths)).sum()

    def init() -> Any:
        table = bags.make_table()
        return table, tx.init(table), jnp.zeros(())

    def run_step(carry: Any, batch: Any) -> Any:
        table, state, _ = carry
        value_and_grad = ox.sparse_value_and_grad if sparse else jax.value_and_grad
        value, grad = value_and_grad(loss_fn)(table, *batch)
        return *ox.apply_gradients(tx, grad, state, table), value

    def get_row_changes(carry: Any) -> jax.Array:
        indices, initial_rows = _get_checked_rows(bags)
        return carry[0][indices] - initial_rows

    return Implementation(name, run_step, init, get_row_changes)


def _make_torch_batch(bags: Bags) -> tuple[Any, Any]:
    """Returns the `(indices, offsets)` tensors of `bags` for PyTorch's `EmbeddingBag`.

    `offsets` has the start of each bag in `indices`, followed by the length of `indices`.
    """
    indices, lengths = copy_to_torch(bags.make_batch())
    offsets = lengths.new_zeros(len(lengths) + 1).long()
    offsets[1:] = lengths.cumsum(0)
    return indices.long(), offsets


def _get_torch_row_changes(bags: Bags, table: Any) -> Any:
    indices, initial_rows = _get_checked_rows(bags)
    return table[indices.tolist()] - table.new_tensor(initial_rows)


def make_torch_step(optimizer_name: str, bags: Bags, **options: Any) -> Implementation:
    def init() -> Any:
        import torch

        module = torch.nn.EmbeddingBag.from_pretrained(
            copy_to_torch(bags.make_table()), freeze=False, mode="sum", sparse=True
        )
        optimizer_class = getattr(torch.optim, optimizer_name)
        optimizer = optimizer_class(module.parameters(), LEARNING_RATE, **options)
        return module, optimizer, *_make_torch_batch(bags)

    def run_step(arguments: Any) -> Any:
        module, optimizer, indices, offsets = arguments
        optimizer.zero_grad()
        module(indices, offsets[:-1]).square().sum().backward()
        optimizer.step()
        return module.weight

    get_result = functools.partial(_get_torch_row_changes, bags)
    return make_torch_baseline(f"PyTorch `{optimizer_name}`", init, run_step, get_result)


def make_torch_adagrad_step(bags: Bags) -> Implementation:
    return make_torch_step("Adagrad", bags, initial_accumulator_value=INITIAL_ACCUMULATOR)


def make_fbgemm_step(optimizer_name: str, bags: Bags) -> Implementation:
    def init() -> Any:
        import torch  # noqa: F401  (FBGEMM needs PyTorch's libraries to be loaded first.)
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

        shape = bags.row_count, bags.width
        module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(*shape, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
            optimizer=tbe.OptimType[optimizer_name],
            learning_rate=LEARNING_RATE,
        )
        (table,) = module.split_embedding_weights()
        ((accumulator,),) = module.split_optimizer_states()
        table.copy_(copy_to_torch(bags.make_table()))
        accumulator.fill_(INITIAL_ACCUMULATOR)
        return module, table, *_make_torch_batch(bags)

    def run_step(arguments: Any) -> Any:
        module, table, indices, offsets = arguments
        # FBGEMM updates the table during the backward pass.
        module(indices, offsets).square().sum().backward()
        return table

    get_result = functools.partial(_get_torch_row_changes, bags)
    return make_torch_baseline(f"FBGEMM `{optimizer_name}`", init, run_step, get_result)


def make_case(
    name: str, tx: Any, bags: Bags, baseline: Implementation, step_count: int = 1
) -> BenchmarkCase:
    return BenchmarkCase(
        name,
        make_jax_step("", tx, bags),
        baseline,
        lambda: [bags.make_batch()] * step_count,
        tolerance=1e-2,
        data_bytes=bags.lookup_bytes,
    )


def make_dense_case(name: str, tx: Any, bags: Bags) -> BenchmarkCase:
    """Compares the sparse optimizer `tx` with optax's Adagrad on a dense gradient."""
    return make_case(name, tx, bags, make_jax_step("dense optax", ADAGRAD, bags, False))


def make_distribution_cases(distribution: str, bags: Bags) -> Iterator[BenchmarkCase]:
    """Yields benchmark cases that compare sparse training on `bags` with optax and PyTorch.

    `distribution` names the distribution of the row indices in `bags`.
    """
    bags = bags._replace(zipf=segments.DISTRIBUTIONS[distribution])
    name = f"Adagrad, {distribution}"
    yield make_case(name, SPARSE_ADAGRAD, bags, make_torch_adagrad_step(bags))
    yield make_dense_case(name, SPARSE_ADAGRAD, bags)
    adam = ox.lazy_rows(optax.adam(LEARNING_RATE))
    yield make_case(
        f"Adam, {distribution}", adam, bags, make_torch_step("SparseAdam", bags)
    )


def _make_table_size_case(bags: Bags) -> BenchmarkCase:
    """Returns a case that measures how the table size affects a sparse Adagrad step.

    The baseline uses the table of `bags`. The implementation looks up the same values in a
    table with 10 times as many rows.
    """
    baseline = make_jax_step("ours, 1x", SPARSE_ADAGRAD, bags)

    def init() -> Any:
        table = jnp.repeat(bags.make_table(), 10, axis=0)
        return table, SPARSE_ADAGRAD.init(table), jnp.zeros(())

    implementation = dataclasses.replace(
        baseline,
        init=init,
        step=lambda carry, batch: baseline.step(carry, (batch[0] * 10, batch[1])),
        get_result=lambda carry: baseline.get_result([carry[0][::10]]),
    )
    return BenchmarkCase(
        "Adagrad, 10x the rows", implementation, baseline, lambda: [bags.make_batch()]
    )


def make_cases() -> Iterator[BenchmarkCase]:
    is_cpu = jax.default_backend() == "cpu"
    bags = segments.CPU_BAGS if is_cpu else segments.GPU_BAGS
    for distribution, zipf in segments.DISTRIBUTIONS.items():
        yield from make_distribution_cases(distribution, bags)
        if is_cpu:
            sampled_bags = bags._replace(zipf=zipf)
            for name, tx, fbgemm_name in [
                ("Adagrad", SPARSE_ADAGRAD, "EXACT_ADAGRAD"),
                ("Row-wise Adagrad", ROWWISE_ADAGRAD, "EXACT_ROWWISE_ADAGRAD"),
            ]:
                baseline = make_fbgemm_step(fbgemm_name, sampled_bags)
                yield make_case(f"{name}, {distribution}", tx, sampled_bags, baseline)

    zipf_bags, small_bags = bags._replace(zipf=True), segments.SMALL_BAGS
    yield make_case(
        "Window of 4, Zipf",
        ox.accumulate(SPARSE_ADAGRAD, 4),
        zipf_bags,
        make_jax_step("dense optax", optax.MultiSteps(ADAGRAD, 4), zipf_bags, sparse=False),
        step_count=4,
    )
    baseline = make_torch_adagrad_step(small_bags)
    yield make_case("Adagrad, small bags", SPARSE_ADAGRAD, small_bags, baseline)
    if is_cpu:
        yield _make_table_size_case(bags)
