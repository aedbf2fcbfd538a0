"""Cases that call a transformation through Flax NNX, through Linen, and without `jit`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import optax_ext as ox
from benchmarks import baselines, transformations
from benchmarks.harness import BenchmarkCase, Implementation
from benchmarks.transformations import ADAMW, FIXED_CLIP, OPTAX_CLIP, PIPELINE
from benchmarks.trees import Tree
from examples import train_lm
from optax_ext.linen import TrainState

TREE = Tree("tree")


def make_eager_step(name: str, tx: Any, tree: Tree) -> Implementation:
    return dataclasses.replace(
        transformations.make_optimizer_step(name, tx, tree), jit=False
    )


def make_linen_step(name: str, tx: Any, tree: Tree) -> Implementation:
    return Implementation(
        name,
        lambda state, grads: state.apply_gradients(grads=grads),
        lambda: TrainState.create(apply_fn=None, params=tree.make_arrays(0), tx=tx),
        lambda state: state.params,
    )


def _make_nnx_jit_step(
    name: str, tx: Any, make_model: Callable[[], Any], grad_fn: Callable[[Any, Any], Any]
) -> Implementation:
    def init() -> Any:
        model = make_model()
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit(donate_argnums=0)
    def update(carry: Any, inputs: Any) -> None:
        model, optimizer = carry
        optimizer.update(model, grad_fn(model, inputs))

    def run_step(carry: Any, inputs: Any) -> Any:
        update(carry, inputs)
        return carry

    return Implementation(name, run_step, init, lambda x: nnx.state(x[0]), jit=False)


def make_nnx_step(name: str, tx: Any, tree: Tree) -> Implementation:
    def wrap_in_module(arrays: Any) -> nnx.List:
        return nnx.List(map(nnx.Param, jax.tree.leaves(arrays)))

    return _make_nnx_jit_step(
        name,
        tx,
        lambda: wrap_in_module(tree.make_arrays(0)),
        lambda _, grads: nnx.state(wrap_in_module(grads)),
    )


def make_nnx_model_step(name: str, tx: Any) -> Implementation:
    """Returns a full NNX training step with `tx`, for a transformer of 19M parameters."""
    implementation = _make_nnx_jit_step(
        name,
        tx,
        lambda: train_lm.Transformer(nnx.Rngs(0), 512, 6),
        nnx.grad(train_lm.compute_mean_loss),
    )
    # Only the output layer, `head`, is compared with the baseline. Other parameters can
    # differ: the gradient of the attention keys' bias consists only of rounding error,
    # which Adam amplifies to a full-size update.
    return dataclasses.replace(implementation, get_result=lambda x: x[0].head.kernel[...])


def make_fetch_step(name: str, tx: Any, fetch_fn: Callable[[Any], Any]) -> Implementation:
    """Returns a step that copies the metrics in the state of `tx` to the host."""

    def init() -> Any:
        return jax.jit(tx.update)(TREE.make_arrays(1), tx.init(TREE.make_arrays(0)))[1]

    def run_step(state: Any, _: None) -> Any:
        fetch_fn(state)
        return state

    return Implementation(name, run_step, init, jit=False, synchronize=lambda _: None)


def make_cases() -> Iterator[BenchmarkCase]:
    compare = functools.partial(transformations.make_case, TREE)
    pipeline = baselines.make_pipeline()
    for interface, make_step in {
        "`nnx.jit`": make_nnx_step,
        "Linen": make_linen_step,
    }.items():
        name = f"Pipeline, {interface}"
        yield compare(name, PIPELINE, "stock optax", pipeline, 8, make_step=make_step)
    yield BenchmarkCase(
        "Pipeline, in a model",
        make_nnx_model_step("", PIPELINE),
        make_nnx_model_step("stock optax", pipeline),
        lambda: list(
            np.random.default_rng(0).integers(1, 256, (8, 2, train_lm.SEQUENCE_LENGTH))
        ),
        tolerance=1e-3,
    )

    window_case = transformations.make_window_case(TREE, 2, make_step=make_eager_step)
    yield window_case._replace(name="Window of 2, eager")
    compare = functools.partial(compare, make_step=make_eager_step)
    yield compare("Clip, eager", FIXED_CLIP, "`clip_by_global_norm`", OPTAX_CLIP)
    yield compare(
        "Skip, eager",
        ox.skip_spikes(ADAMW),
        "`apply_if_finite`",
        optax.apply_if_finite(ADAMW, 5),
    )
    tx = ox.collect_statistics(per_leaf=True)
    baseline_tx = baselines.collect_statistics(per_leaf=True)
    yield compare("Per-leaf statistics, eager", tx, "plain `jnp`", baseline_tx)
    yield BenchmarkCase(
        "`fetch_metrics`, 560 figures",
        make_fetch_step("", tx, ox.fetch_metrics),
        make_fetch_step("a state of scalars", baseline_tx, jax.device_get),
        lambda: [None],
        tolerance=None,
    )
