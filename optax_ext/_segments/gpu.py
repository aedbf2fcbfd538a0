"""A faster implementation of `reference.reduce_entries` for long sums on GPUs."""

import jax
import numpy as np

from optax_ext._segments import reference
from optax_ext._segments.layout import Layout
from optax_ext._segments.reference import ElementFn, Monoid, Operands


def supports_float64_sum(
    monoid: Monoid, element_fn: ElementFn, layout: Layout, operands: Operands
) -> bool:
    return layout.runs is None and reference.has_long_sums(
        monoid, element_fn, layout, operands
    )


def sum_in_float64(
    monoid: Monoid, element_fn: ElementFn, layout: Layout, operands: Operands
) -> jax.Array:
    """Sums each segment in float64, and casts the sums back to the dtype of the values.

    Summing in float64 limits the rounding error of long sums. `reference.reduce_entries`
    uses partial sums for that purpose, which needs more GPU kernels. JAX cannot transpose
    this function for a backward pass, because the transposition would run outside the
    `jax.enable_x64` block.
    """
    values = reference.compute_entry_values(element_fn, layout, operands)
    with jax.enable_x64():
        upcast = values.astype(np.promote_types(values.dtype, np.float64))
        sums = jax.ops.segment_sum(upcast, layout.segment_ids, layout.segment_count)
        return sums.astype(values.dtype)
