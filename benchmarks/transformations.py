"""Cases that time one gradient transformation and its update, without a model."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_ext as ox
from benchmarks import baselines
from benchmarks.harness import BenchmarkCase, Implementation
from benchmarks.pytorch import copy_to_torch, make_torch_baseline
from benchmarks.trees import Tree

ADAMW = optax.adamw(1e-3)
OPTAX_CLIP = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)
STABILIZED_ADAMW = ox.stabilize_optimizer(ADAMW)
DEFAULT_CLIP = optax.chain(ox.clip_by_adaptive_norm(), ADAMW)
FIXED_CLIP = optax.chain(ox.clip_by_adaptive_norm(1.0), ADAMW)
FIXED_LEAF_CLIP = optax.chain(ox.clip_by_adaptive_norm(0.1, per_leaf=True), ADAMW)
PIPELINE = ox.accumulate(optax.chain(ox.collect_statistics(), FIXED_CLIP), 8)
# The relative tolerance for cases in which optax_ext clips to its default adaptive
# threshold and the baseline clips to 1.0. Adam is invariant to the scale of the gradient
# except through `eps`, so the updated parameters still nearly agree.
DEFAULT_RULE_TOLERANCE = 1e-2


def make_optimizer_step(name: str, tx: Any, tree: Tree) -> Implementation:
    """Returns a step that takes a gradient, runs `tx` and updates the parameters."""

    def init() -> Any:
        params = tree.make_arrays(seed=0)
        return params, tx.init(params)

    def run_step(carry: Any, grads: Any) -> Any:
        params, state = carry
        return ox.apply_gradients(tx, grads, state, params)

    return Implementation(name, run_step, init, get_result=lambda carry: carry[0])


def make_case(
    tree: Tree,
    name: str,
    tx: Any,
    baseline_name: str,
    baseline_tx: Any,
    step_count: int = 1,
    tolerance: float = 0.0,
    make_step: Callable[[str, Any, Tree], Implementation] = make_optimizer_step,
) -> BenchmarkCase:
    """Returns a case that compares `step_count` steps of `tx` and of `baseline_tx`."""
    return BenchmarkCase(
        name,
        make_step("", tx, tree),
        make_step(baseline_name, baseline_tx, tree),
        functools.partial(tree.make_gradients, step_count),
        tolerance=max(tolerance, tree.tolerance),
        report_read_passes=True,
    )


def make_window_case(tree: Tree, step_count: int, **options: Any) -> BenchmarkCase:
    return make_case(
        tree,
        f"Window of {step_count}",
        ox.accumulate(FIXED_CLIP, step_count),
        "`MultiSteps`",
        optax.MultiSteps(OPTAX_CLIP, step_count),
        step_count,
        **options,
    )


def make_default_clip_case(tree: Tree) -> BenchmarkCase:
    return make_case(
        tree,
        "Clip, default rule",
        DEFAULT_CLIP,
        "`clip_by_global_norm`",
        OPTAX_CLIP,
        tolerance=DEFAULT_RULE_TOLERANCE,
    )


def make_stabilized_case(tree: Tree) -> BenchmarkCase:
    return make_case(
        tree,
        "`stabilize_optimizer`",
        STABILIZED_ADAMW,
        "`clip_by_global_norm`",
        OPTAX_CLIP,
        tolerance=DEFAULT_RULE_TOLERANCE,
    )


def make_torch_adamw_case(tree: Tree) -> BenchmarkCase:
    """Compares `stabilize_optimizer` with PyTorch's clipping and its fused AdamW."""

    def init() -> Any:
        import torch

        params = copy_to_torch(jax.tree.leaves(tree.make_arrays(seed=0)))
        grads = copy_to_torch(jax.tree.leaves(tree.make_gradients()))
        for param, grad in zip(params, grads, strict=True):
            param.requires_grad_().grad = grad
        return params, torch.optim.AdamW(params, 1e-3, weight_decay=1e-4, fused=True)

    def run_step(arguments: Any) -> Any:
        import torch

        params, optimizer = arguments
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        return params

    # Only the first two parameter arrays are compared, because the comparison copies
    # PyTorch's tensors through host memory.
    case = make_stabilized_case(tree)
    return case._replace(
        implementation=dataclasses.replace(
            case.implementation, get_result=lambda carry: jax.tree.leaves(carry[0])[:2]
        ),
        baseline=make_torch_baseline(
            "PyTorch's clipping and fused AdamW", init, run_step, lambda params: params[:2]
        ),
    )


def make_low_precision_case(tree: Tree) -> BenchmarkCase:
    """Returns a case that compares clipping and AdamW in bfloat16 with optax in float32.

    In the bfloat16 step, the parameters, the gradients and Adam's moments all have that
    dtype.
    """
    bfloat16_tree = tree._replace(dtype="bfloat16")
    tx = optax.chain(
        ox.clip_by_adaptive_norm(), ox.low_precision_state(ADAMW), ox.round_stochastically()
    )

    def make_step(name: str, tx: Any, tree: Tree) -> Implementation:
        base = make_optimizer_step(name, tx, tree)
        return dataclasses.replace(
            base, step=lambda carry, inputs: base.step(carry, inputs[tree.dtype])
        )

    return BenchmarkCase(
        "`low_precision_state` and rounding",
        make_step("", tx, bfloat16_tree),
        make_step("`clip_by_global_norm`, float32", OPTAX_CLIP, tree),
        lambda: [{x.dtype: x.make_arrays(seed=1) for x in (tree, bfloat16_tree)}],
        tolerance=0.02,
        data_bytes=4 * tree.element_count,
    )


def make_statistics_case(tree: Tree) -> BenchmarkCase:
    return BenchmarkCase(
        "Statistics",
        Implementation("", ox.gradient_statistics),
        Implementation("plain `jnp`", baselines.compute_statistics),
        tree.make_gradients,
        tolerance=1e-3,
        report_read_passes=True,
    )


def make_cases(tree: Tree) -> Iterator[BenchmarkCase]:
    """Yields benchmark cases for accumulation, clipping, skipping and statistics on `tree`.

    The case "Clip, default rule" uses the adaptive threshold. Every other case that clips
    uses a fixed threshold.
    """
    compare = functools.partial(make_case, tree)
    # The "tiny" tree has 2,000 leaves, for which the baseline's statistics take over 9
    # minutes to compile.
    include_statistics = tree.name != "tiny"
    if include_statistics:
        yield compare("Pipeline", PIPELINE, "stock optax", baselines.make_pipeline(), 8)
    yield make_window_case(tree, 8)
    yield make_default_clip_case(tree)
    yield compare("Clip", FIXED_CLIP, "`clip_by_global_norm`", OPTAX_CLIP)
    yield compare(
        "Skip", ox.skip_spikes(ADAMW), "`apply_if_finite`", optax.apply_if_finite(ADAMW, 5)
    )
    leaf_clip = optax.chain(baselines.clip_each_leaf(0.1), ADAMW)
    yield compare("Per-leaf clip", FIXED_LEAF_CLIP, "plain `jnp`", leaf_clip)
    if include_statistics:
        yield make_statistics_case(tree)


def make_default_rule_cases(tree: Tree) -> Iterator[BenchmarkCase]:
    """Yields cases that combine the default adaptive clipping with other features."""
    compare = functools.partial(make_case, tree, tolerance=DEFAULT_RULE_TOLERANCE)
    yield compare(
        "Per-leaf clip, default rule",
        optax.chain(ox.clip_by_adaptive_norm(per_leaf=True), ADAMW),
        "our global clip",
        DEFAULT_CLIP,
    )
    yield compare(
        "Statistics, skip and clip",
        optax.chain(ox.collect_statistics(), ox.skip_spikes(DEFAULT_CLIP)),
        "stock optax",
        optax.chain(baselines.collect_statistics(), optax.apply_if_finite(OPTAX_CLIP, 5)),
    )


def make_option_cases() -> Iterator[BenchmarkCase]:
    """Yields cases that vary the number of accumulated steps, or enable a single option."""
    tree = Tree("tree")
    compare = functools.partial(make_case, tree)
    for step_count in (1, 2, 64):
        yield make_window_case(tree, step_count)
    yield compare("Skip", ox.skip_spikes(ADAMW), "AdamW alone", ADAMW)
    yield compare(
        "Window of 8, noise scale",
        ox.accumulate(FIXED_CLIP, ox.by_noise_scale(8, 8)),
        "our fixed window",
        ox.accumulate(FIXED_CLIP, 8),
        8,
    )
    guarded = optax.chain(baselines.clip_each_leaf_or_zero(0.1), ADAMW)
    yield compare("Per-leaf clip", FIXED_LEAF_CLIP, "plain `jnp`, with a guard", guarded)
    yield make_default_clip_case(tree)
    yield from make_default_rule_cases(tree)
    yield make_stabilized_case(tree)
    yield make_torch_adamw_case(tree)
    yield make_low_precision_case(tree)
    yield compare(
        "Per-leaf statistics",
        optax.chain(ox.collect_statistics(per_leaf=True), ADAMW),
        "plain `jnp`",
        optax.chain(baselines.collect_statistics(per_leaf=True), ADAMW),
    )
    infrequent = optax.chain(ox.collect_statistics(per_leaf=True, every=10**6), ADAMW)
    yield compare("Statistics, between `every`", infrequent, "AdamW alone", ADAMW)


def make_precision_cases(tree: Tree) -> Iterator[BenchmarkCase]:
    """Yields cases for master weights, stochastic rounding and loss scaling on `tree`.

    The baseline of each is AdamW with float32 moments.
    """
    float32_adamw = optax.GradientTransformation(
        lambda params: ADAMW.init(optax.tree.cast(params, jnp.float32)),
        lambda grads, *args: ADAMW.update(optax.tree.cast(grads, jnp.float32), *args),
    )
    rounding = ox.round_stochastically()
    for name, tx in {
        "Master weights": ox.master_weights(ADAMW),
        "Stochastic rounding": optax.chain(float32_adamw, rounding),
        "Loss scale": ox.dynamic_loss_scale(ADAMW, initial=1),
        "Loss scale and rounding": ox.dynamic_loss_scale(
            optax.chain(ADAMW, rounding), initial=1
        ),
    }.items():
        yield make_case(tree, name, tx, "AdamW alone", float32_adamw)
