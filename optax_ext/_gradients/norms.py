"""Computes L2 norms without overflow or underflow, usually in one pass over the leaves."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._rows.gather_scatter import replicate_rows
from optax_ext._rows.sparse_rows import SparseRows
from optax_ext._utils import pytrees, shards
from optax_ext._utils.numerics import (
    compute_safe_sqrt,
    get_candidate_scales,
    maybe_scale,
    round_to_power_of_two,
    select_by_index,
    select_scale_index,
)
from optax_ext._xla import hints
from optax_ext._xla.platforms import run_with_fast_path
from optax_ext._xla.reductions import BatchedLeaves, Reduction, reduce_jointly


class Norm(NamedTuple):
    """A norm, or a vector of norms, represented as `mantissa * scale`.

    The two factors are separate because the norm of a finite gradient can overflow.

    Attributes:
        mantissa: The norm divided by `scale`. It is NaN or inf if and only if the gradient
            contains NaN or inf.
        scale: A power of two whose reciprocal is also a normal floating-point number.
    """

    mantissa: jax.Array
    scale: jax.Array

    @property
    def finite(self) -> jax.Array:
        """Whether every element of the gradient is finite."""
        return jnp.isfinite(self.mantissa).all()

    @property
    def value(self) -> jax.Array:
        """The norm, capped at the largest finite number."""
        largest = jnp.finfo(self.mantissa.dtype).max
        return jnp.minimum(self.mantissa * self.scale, largest)

    def compute_global_norm(self) -> "Norm":
        """Returns the L2 norm of a vector of norms. A scalar norm is returned as it is."""
        if not self.mantissa.ndim:
            return self
        scale = round_to_power_of_two(self.value.max(initial=0))
        mantissas = self.mantissa * (self.scale / scale)
        return Norm(compute_safe_sqrt(jnp.sum(mantissas * mantissas)), scale)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerLayout:
    """Describes which model layer each element of a gradient leaf belongs to.

    A leaf is stacked if it holds several layers in one array, as in a scanned model.

    Attributes:
        axis: The axis of the stored array that selects the layer, or None if the leaf is
            not stacked.
        layer_count: The number of layers, which is 1 for a leaf that is not stacked.
        layer_ids: The layer of each stored row, if the leaf is sparse and its row indices
            determine the layer. Otherwise it is None, and an element's layer is its index
            along `axis`.
    """

    axis: int | None = dataclasses.field(default=None, metadata={"static": True})
    layer_count: int = dataclasses.field(default=1, metadata={"static": True})
    layer_ids: jax.Array | None = None


def get_layer_layouts(stacked: Any, tree: Any) -> list[LayerLayout]:
    """Returns a `LayerLayout` for each floating-point leaf of `tree`.

    `stacked` is the user's argument that marks the leaves which stack several layers along
    an axis. A `LayerLayout` records that axis and the number of layers.
    """

    def get_layout(leaf: Any, axis: int | None) -> LayerLayout:
        if axis is None:
            return LayerLayout()
        if not isinstance(leaf, SparseRows):
            return LayerLayout(axis, leaf.shape[axis])
        # `leaf.rows` has one axis in place of the first `index_ndim` axes of the dense
        # array, so the later axes have different numbers in `leaf.rows`.
        index_ndim = leaf.ndim - leaf.rows.ndim + 1
        if axis >= index_ndim:
            return LayerLayout(axis - index_ndim + 1, leaf.shape[axis])
        coordinates = jnp.unravel_index(
            replicate_rows(leaf.indices), leaf.shape[:index_ndim]
        )
        return LayerLayout(0, leaf.shape[axis], coordinates[axis])

    pairs = zip(jax.tree.leaves(tree), pytrees.get_layer_axes(stacked, tree), strict=True)
    return [get_layout(leaf, axis) for leaf, axis in pairs if pytrees.is_inexact(leaf)]


def get_layer_offsets(layouts: Sequence[LayerLayout]) -> np.ndarray:
    """Returns, for each leaf, the total number of layers in the preceding leaves.

    This is the leaf's start index in a vector that has one value per layer of every leaf.
    """
    return np.cumsum([0, *(layout.layer_count for layout in layouts)])[:-1]


def broadcast_to_leaf(
    vector: jax.Array, offset: int, layout: LayerLayout, ndim: int
) -> jax.Array:
    """Returns one leaf's slice of `vector`, reshaped to broadcast against the leaf.

    `vector` has one value for each layer of every leaf, and this leaf's values start at
    `offset`. `layout` gives the leaf's layer axis, and `ndim` is its number of axes.
    """
    values = vector[offset : offset + layout.layer_count]
    if layout.layer_ids is not None:
        values = values[layout.layer_ids]
    return values.reshape([len(values) if x == layout.axis else 1 for x in range(ndim)])


@functools.partial(jax.jit, static_argnames="axes")
def compute_norm(
    leaves: Sequence[jax.Array],
    *,
    layouts: Sequence[LayerLayout] | None = None,
    axes: shards.Axes = (),
) -> Norm:
    """Returns the global norm of `leaves`, or a vector with the norm of each layer.

    Args:
        leaves: Floating-point arrays.
        layouts: None for the global norm. For per-layer norms, a `LayerLayout` for each
            leaf, which gives the axis along which the leaf stacks layers, if any.
        axes: The manual mesh axes over which the leaves are sharded.
    """
    if not leaves:
        return Norm(jnp.zeros((), jnp.float32), jnp.ones((), jnp.float32))
    return _compute_scaled_norm(axes, list(leaves), layouts)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute_scaled_norm(
    axes: shards.Axes, leaves: list[jax.Array], layouts: Sequence[LayerLayout] | None
) -> Norm:
    """Returns the L2 norm of `leaves`, or of each layer if `layouts` is given.

    The sum of squares is computed three times: from the original values, from values scaled
    up, and from values scaled down. The result uses a sum that neither overflowed nor
    underflowed. A CPU computes the two scaled sums only if the first is out of range.
    """
    dtype = pytrees.get_real_dtype(leaves)
    scales = get_candidate_scales(dtype)
    sum_by_layer = _LayerSums(leaves, layouts, axes)

    def compute_norms(factors: list[Any]) -> list[jax.Array]:
        """Returns the norm of `factor * leaves` for each factor, where None means 1."""
        sums = sum_by_layer(functools.partial(_sum_squares, dtype=dtype, factors=factors))
        return list(map(jnp.sqrt, sums))

    def compute_at_best_scale() -> Norm:
        candidates = compute_norms(hints.add_barrier(list(1 / scales)))
        index = select_scale_index(candidates[0])
        norm = Norm(select_by_index(index, candidates), select_by_index(index, scales))
        scale = round_to_power_of_two(norm.value)
        return Norm(norm.mantissa * (norm.scale / scale), scale)

    (unscaled,) = compute_norms([None])
    in_range_norm = Norm(unscaled, jnp.ones_like(unscaled))
    is_out_of_range = select_scale_index(unscaled) != 0
    return run_with_fast_path(compute_at_best_scale, is_out_of_range, lambda: in_range_norm)


@_compute_scaled_norm.defjvp
def _compute_norm_jvp(axes: shards.Axes, primals: Any, tangents: Any) -> Any:
    # A custom rule is needed because `_compute_scaled_norm` computes sums at several
    # scales, and unused ones may overflow. Differentiating them would give 0 * inf = NaN.
    leaves, layouts = primals
    norm = _compute_scaled_norm(axes, leaves, layouts)
    scales = [norm.scale] * len(leaves)
    if layouts is not None:
        scales = [
            broadcast_to_leaf(norm.scale, offset, layout, leaf.ndim)
            for offset, layout, leaf in zip(
                get_layer_offsets(layouts), layouts, leaves, strict=True
            )
        ]
    products = [
        (jnp.conj(x / scale.astype(x.dtype)) * dx.astype(x.dtype)).real
        for x, dx, scale in zip(
            map(pytrees.upcast_array, leaves), tangents[0], scales, strict=True
        )
    ]
    sum_by_layer = _LayerSums(products, layouts, axes)
    (total,) = sum_by_layer(lambda x, dims: [x.sum(dims, dtype=norm.scale.dtype)])
    tangent = total / norm.scale / jnp.where(norm.mantissa == 0, 1, norm.mantissa)
    return norm, Norm(tangent, jnp.zeros_like(norm.scale))


class _LayerSums:
    """Computes sums over `leaves`, including their shards on the mesh `axes`.

    An instance is called with a function `sum_fn(array, axes)` that returns a list of sums.
    For each sum, it returns a scalar over all leaves if `layouts` is None, and otherwise a
    vector with one element for each layer of each leaf.
    """

    def __init__(
        self,
        leaves: list[jax.Array],
        layouts: Sequence[LayerLayout] | None,
        axes: shards.Axes,
    ) -> None:
        self._leaves, self._axes, self._is_global = leaves, axes, layouts is None
        self._layouts = layouts or [LayerLayout()] * len(leaves)
        self._dense = [i for i, x in enumerate(self._layouts) if x.layer_ids is None]
        self._sparse = [i for i, x in enumerate(self._layouts) if x.layer_ids is not None]
        if self._dense:
            layer_axes = [self._layouts[i].axis for i in self._dense]
            self._batched = BatchedLeaves([leaves[i] for i in self._dense], layer_axes)

    def __call__(self, sum_fn: Any) -> list[jax.Array]:
        layer_counts = np.array([layout.layer_count for layout in self._layouts])
        sums = self._batched.reduce(sum_fn) if self._dense else []
        if self._sparse:
            parts = [sums] if self._dense else []
            parts += [self._sum_sparse_leaf(sum_fn, i) for i in self._sparse]
            indices = self._dense + self._sparse
            order = np.argsort(np.repeat(indices, layer_counts[indices]), kind="stable")
            sums = [jnp.concatenate(column)[order] for column in zip(*parts, strict=True)]
        if self._axes:
            is_counted = shards.is_counted_on_shard(self._leaves, self._axes)
            if (layer_counts != 1).any():
                is_counted = is_counted[np.repeat(range(len(layer_counts)), layer_counts)]
            sums = [jnp.where(is_counted, x, 0) for x in sums]
        return [lax.psum(x.sum() if self._is_global else x, self._axes) for x in sums]

    def _sum_sparse_leaf(self, sum_fn: Any, index: int) -> list[jax.Array]:
        rows, layout = self._leaves[index], self._layouts[index]
        assert layout.layer_ids is not None
        return [
            jax.ops.segment_sum(replicate_rows(x), layout.layer_ids, layout.layer_count)
            for x in sum_fn(rows, tuple(range(1, rows.ndim)))
        ]


@functools.partial(jax.jit, static_argnames=("axes", "dtype"))
def _sum_squares(
    array: jax.Array, axes: tuple[int, ...], dtype: np.dtype, factors: list[Any]
) -> list[jax.Array]:
    """Returns the sum of `abs(array * factor) ** 2` over `axes`, for each of `factors`."""

    def compute_squares(array: jax.Array, factor: Any) -> jax.Array:
        parts = [array.real, array.imag] if jnp.iscomplexobj(array) else [array]
        squares = [jnp.square(maybe_scale(part.astype(dtype), factor)) for part in parts]
        return functools.reduce(jnp.add, squares)

    reductions = [Reduction(compute_squares, (factor,)) for factor in factors]
    return reduce_jointly(array, axes, reductions, [])
