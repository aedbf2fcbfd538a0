"""Cases for entire models with embedding tables: a DLRM and a recurrent model."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import optax_ext as ox
from benchmarks.harness import BenchmarkCase, Implementation
from benchmarks.pytorch import copy_to_torch, make_torch_baseline
from benchmarks.segments import sample_indices
from benchmarks.sparse import ADAGRAD, INITIAL_ACCUMULATOR, LEARNING_RATE, SPARSE_ADAGRAD


class Dlrm(NamedTuple):
    """A deep learning recommendation model (DLRM).

    It pools the rows looked up in each embedding table, concatenates the results, and
    applies a small MLP.
    """

    bag_length: int
    batch_size: int = 2048
    width: int = 32
    table_count: int = 26

    @property
    def row_counts(self) -> np.ndarray:
        return np.geomspace(1e3, 1e6, self.table_count).astype(int)

    def make_params(self) -> dict[str, Any]:
        rng = np.random.default_rng(0)
        table_shapes = [(row_count, self.width) for row_count in self.row_counts]
        shapes = [(self.table_count * self.width, 64), (64,), *table_shapes]
        hidden, out, *tables = (0.1 * rng.standard_normal(x, np.float32) for x in shapes)
        return jax.device_put({"hidden": hidden, "out": out, "tables": tables})

    def make_ids(self) -> list[jax.Array]:
        return [
            _make_uniform_ids(row_count, (self.batch_size, self.bag_length), seed)
            for seed, row_count in enumerate(self.row_counts)
        ]

    def compute_loss(self, params: Any, ids: list[jax.Array]) -> jax.Array:
        pool_fn = (
            ox.embedding_bag if self.bag_length > 1 else lambda table, x: table[x[:, 0]]
        )
        features = jnp.concatenate(list(map(pool_fn, params["tables"], ids)), axis=1)
        return jax.nn.softplus(jnp.tanh(features @ params["hidden"]) @ params["out"]).sum()


def _make_uniform_ids(row_count: int, shape: tuple[int, int], seed: int = 0) -> jax.Array:
    indices = sample_indices(row_count, shape[0] * shape[1], zipf=False, seed=seed)
    return jax.device_put(indices.reshape(shape))


def _get_checked_table(params: Any) -> Any:
    return params["tables"][9]


def _make_jax_step(
    loss_fn: Callable[..., jax.Array],
    make_params: Callable[[], Any],
    get_result: Callable[[Any], Any],
    sparse: bool,
) -> Implementation:
    tx = SPARSE_ADAGRAD if sparse else ADAGRAD
    value_and_grad = (ox.sparse_value_and_grad if sparse else jax.value_and_grad)(loss_fn)

    def init() -> Any:
        params = make_params()
        return params, tx.init(params)

    def run_step(carry: Any, ids: Any) -> Any:
        params, state = carry
        return ox.apply_gradients(tx, value_and_grad(params, ids)[1], state, params)

    name = "" if sparse else "dense optax"
    return Implementation(name, run_step, init, lambda carry: get_result(carry[0]))


def _make_torch_step(model: Dlrm) -> Implementation:
    def init() -> Any:
        import torch

        params = jax.tree.map(torch.nn.Parameter, copy_to_torch(model.make_params()))
        optimizer = torch.optim.Adagrad(
            jax.tree.leaves(params),
            LEARNING_RATE,
            initial_accumulator_value=INITIAL_ACCUMULATOR,
        )
        return params, optimizer, [x.long() for x in copy_to_torch(model.make_ids())]

    def run_step(arguments: Any) -> Any:
        import torch

        params, optimizer, ids = arguments
        optimizer.zero_grad()
        functional = torch.nn.functional
        pool_fn = functools.partial(functional.embedding_bag, mode="sum", sparse=True)
        features = torch.cat(list(map(pool_fn, ids, params["tables"])), 1)
        logits = (features @ params["hidden"]).tanh() @ params["out"]
        functional.softplus(logits).sum().backward()
        optimizer.step()
        return params

    return make_torch_baseline("PyTorch", init, run_step, _get_checked_table)


def _make_dlrm_cases(model: Dlrm) -> Iterator[BenchmarkCase]:
    make_step = functools.partial(
        _make_jax_step, model.compute_loss, model.make_params, _get_checked_table
    )
    for baseline in (make_step(sparse=False), _make_torch_step(model)):
        yield BenchmarkCase(
            f"26 tables, bags of {model.bag_length}",
            make_step(sparse=True),
            baseline,
            lambda: [model.make_ids()],
            tolerance=1e-3,
        )


def _compute_recurrent_loss(table: jax.Array, ids: jax.Array) -> jax.Array:
    def update_state(state: jax.Array, step_ids: jax.Array) -> Any:
        return jnp.tanh(state + table[step_ids]), None

    initial_state = jnp.zeros((ids.shape[1], table.shape[1]))
    return jax.lax.scan(update_state, initial_state, ids)[0].sum()


def _make_accumulation_step(row_count: int) -> Implementation:
    """Returns a step that accumulates a sparse gradient for a table of `row_count` rows.

    The optimizer would update only after a million calls, so only accumulation is timed.
    """
    tx = ox.accumulate(SPARSE_ADAGRAD, 10**6)
    value_and_grad = ox.sparse_value_and_grad(
        lambda table, ids: jnp.sin(ox.embedding_bag(table, ids)).sum()
    )

    def init() -> Any:
        table = jnp.full((row_count, 16), 0.1)
        return table, tx.init(table)

    def run_step(carry: Any, ids: jax.Array) -> Any:
        table, state = carry
        _, grad = value_and_grad(table, ids % row_count)
        return ox.apply_gradients(tx, grad, state, table)

    name = f"the same at {row_count:,} rows"
    return Implementation(name, run_step, init, lambda carry: carry[0][:1000])


def make_cases() -> Iterator[BenchmarkCase]:
    yield from _make_dlrm_cases(Dlrm(bag_length=1))
    yield from _make_dlrm_cases(Dlrm(bag_length=10))
    make_step = functools.partial(
        _make_jax_step,
        _compute_recurrent_loss,
        lambda: jnp.full((10**6, 64), 0.1),
        lambda table: table,
    )
    yield BenchmarkCase(
        "Look-ups in `scan`",
        make_step(sparse=True),
        make_step(sparse=False),
        lambda: [_make_uniform_ids(10**6, (50, 32))],
    )
    yield BenchmarkCase(
        "8 idle micro-batches, 10M rows",
        _make_accumulation_step(10**7),
        _make_accumulation_step(10**6),
        lambda: [_make_uniform_ids(10**7, (512, 10), seed) for seed in range(8)],
    )
