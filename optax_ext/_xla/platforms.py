"""Chooses between a reference implementation and a platform-specific one.

`OPTIMIZATIONS` lists what each platform uses. Any other platform, such as a TPU, runs
only reference implementations. The choice is made when a function is lowered, so it also
applies to `jax.export`.
"""

import enum
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Result = TypeVar("Result")


class Optimization(enum.Enum):
    """The platform-specific optimizations. Each member's value describes its purpose."""

    BATCHED_REDUCTIONS = "Reductions of many leaves share kernels, and compile faster."
    BRANCHES = "Work that only unusual inputs need is skipped by a branch."
    BLOCK_SUMS = "Bags are summed in blocks, because XLA stores the operand of a scatter."
    CHUNKS = "Rows are processed in chunks that fit in the cache."
    FUSION_HINTS = "No-op computations control which values XLA stores or recomputes."
    HASHING = "Duplicates are found by hashing, which takes an eighth of a sort's time."
    PACKED_SCALARS = "The scalars of a state are packed in a vector, to share kernels."
    SCALAR_LOOP = "A cumulative sum runs as one loop instead of about ten kernels."
    SEPARATE_SUMS = "Each float sum is its own pass, so that it is vectorized and accurate."
    MULTIWAY_SEARCH = (
        "A 32-way search needs fewer kernels than bisection or a cumulative sum."
    )
    FLOAT64_SUMS = "A long sum by id runs in float64, in fewer kernels than a split sum."


_CUDA_OPTIMIZATIONS = {
    Optimization.BATCHED_REDUCTIONS,
    Optimization.PACKED_SCALARS,
    Optimization.MULTIWAY_SEARCH,
    Optimization.FLOAT64_SUMS,
}
OPTIMIZATIONS: dict[str, set[Optimization]] = {
    "cpu": set(Optimization) - _CUDA_OPTIMIZATIONS,
    "cuda": _CUDA_OPTIMIZATIONS,
}

# For tests: inside `with override_platform("tpu")`, every device runs the implementations
# that a TPU would run.
override_platform = jax.make_user_context(None)


def dispatch_by_platform(
    optimization: Optimization,
    optimized_fn: Callable[..., Result],
    reference_fn: Callable[..., Result],
    *operands: Any,
) -> Result:
    """Calls `optimized_fn` on platforms that use `optimization`, and else `reference_fn`.

    Both functions are traced with `operands`, and must return the same types.
    """
    implementations = {
        platform: optimized_fn
        for platform, enabled in OPTIMIZATIONS.items()
        if optimization in enabled
    }
    if override_platform.value is not None:
        return implementations.get(override_platform.value, reference_fn)(*operands)
    return lax.platform_dependent(*operands, default=reference_fn, **implementations)


def run_with_fast_path(
    general_fn: Callable[[], Result], needed: jax.Array, fast_fn: Callable[[], Result]
) -> Result:
    """Returns `general_fn()`, or on a CPU `fast_fn()` if no element of `needed` is true.

    If all elements of `needed` are false, `fast_fn` must return the same result as
    `general_fn`. An accelerator always runs `general_fn`, because a branch would make it
    synchronize with the host. On an accelerator, the predicate is therefore the constant
    True, and XLA removes `fast_fn` and the computation of `needed`.
    """
    needs_general = dispatch_by_platform(
        Optimization.BRANCHES, lambda x: x, jnp.ones_like, reduce_any_unbatched(needed)
    )
    return lax.cond(needs_general, general_fn, fast_fn)


@jax.custom_batching.custom_vmap
def reduce_any_unbatched(flags: jax.Array) -> jax.Array:
    """Returns `flags.any()`, which under `vmap` also reduces over the batch.

    The result has no batch axis, so `lax.cond` can use it to run only one branch. With a
    batched predicate, `lax.cond` would run both.
    """
    return flags.any()


reduce_any_unbatched.def_vmap(
    lambda batch_size, is_batched, flags: (reduce_any_unbatched(flags), False)
)
