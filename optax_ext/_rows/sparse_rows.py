"""Defines `SparseRows`, which stores only selected rows of an otherwise zero array."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optax_ext._rows.coalescing import TableSpec, coalesce_rows
from optax_ext._rows.gather_scatter import (
    broadcast_per_row,
    canonicalize_indices,
    clamp_to_int32,
    gather_clipped,
    replicate_rows,
    scatter_set,
)
from optax_ext._rows.row_shards import apply_at_rows
from optax_ext._rows.uncoalesced import CompactRows, UncoalescedRows, is_uncoalesced
from optax_ext._utils.pytrees import (
    SparseLeaf,
    get_compute_dtype,
    is_inexact,
    promote_dtypes,
    upcast_array,
)
from optax_ext._utils.validation import is_traced


class SparseRows(SparseLeaf):
    """An array that is zero outside some of its rows, such as a table's gradient.

    It can be added to an array or to another `SparseRows` of the same shape, and multiplied
    or divided by a scalar. Any other operation raises `TypeError`. It is a pytree leaf, so
    that `jax.tree.map` cannot scale or sum its indices by mistake. To return it from `jit`
    or carry it through a loop, convert it with `pack_sparse`.

    Args:
        indices: The row index of each entry of `rows`. Rows with the same index are summed
            in at least float32. An index that is negative or out of bounds marks padding.
        rows: The floating-point rows.
        shape: The shape of the dense array.
        sharding: The sharding of the dense array, on a mesh with explicit axes.
        stacked: Whether the array is a stack of tables with shape `[tables, rows, width]`.
            Row `r` of table `t` then has the index `t * rows + r`.

    Attributes:
        indices: Distinct int32 row indices in no particular order. Padding has the index
            `height`.
        shape: The shape of the dense array.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> grad = ox.SparseRows([2, 0, 2], jnp.array([1.0, 5.0, 3.0]), shape=(4,))
        >>> print(grad.indices, grad.rows, jnp.ones(4) + grad)
        [2 0 4] [4. 5. 0.] [6. 1. 5. 1.]
    """

    # With `__array_ufunc__ = None`, `numpy_array + sparse_rows` calls `__radd__` below.
    __array_ufunc__ = None

    def __init__(
        self,
        indices: Any,
        rows: ArrayLike,
        shape: Sequence[int],
        *,
        sharding: Any = None,
        stacked: bool = False,
    ) -> None:
        shape, rows, index_ndim = tuple(shape), jnp.asarray(rows), 1 + stacked
        if not any(isinstance(x, jax.Array) for x in jax.tree.leaves(indices)):
            indices = np.asarray(indices, None if np.size(indices) else np.int32)
            indices = clamp_to_int32(indices) if indices.dtype.kind in "iu" else indices
        indices = jnp.asarray(indices)
        if not jnp.issubdtype(indices.dtype, jnp.integer) or not is_inexact(rows):
            raise ValueError(
                "SparseRows takes integer indices and floating-point rows, got "
                f"{indices.dtype} and {rows.dtype}."
            )
        if len(shape) < index_ndim or rows.shape != indices.shape + shape[index_ndim:]:
            raise ValueError(
                f"rows must hold a row of an array of shape {shape} for each index, "
                f"got shape {rows.shape} for indices of shape {indices.shape}."
            )
        if indices.ndim != 1:
            indices, rows = indices.ravel(), rows.reshape(indices.size, *shape[index_ndim:])
        row_count = math.prod(shape[:index_ndim])
        uncoalesced = UncoalescedRows(
            canonicalize_indices(replicate_rows(indices), row_count),
            CompactRows(upcast_array(replicate_rows(rows))),
        )
        table = TableSpec(shape, sharding)
        self._set_fields(coalesce_rows([uncoalesced], [table])[0], table, rows.dtype)

    def _set_fields(self, coalesced: UncoalescedRows, table: TableSpec, dtype: Any) -> None:
        """Sets the attributes from `coalesced`, whose row indices are already distinct."""
        self.indices, self.compact = coalesced.get_indices(), coalesced.rows
        self.shape, self.table = table.shape, table
        # `self.compact` may store each row as an index into a shared array of values.
        # `self.rows` then gathers the rows on every access. If the rows must be cast to
        # `dtype`, or this code runs outside `jit`, gather them once and store the result.
        if dtype != self.dtype or not is_traced(self.compact.values):
            self.compact = CompactRows(self.rows.astype(dtype))

    @property
    def rows(self) -> jax.Array:
        """The stored rows: `rows[i]` is row `indices[i]` of the array, or 0 for padding."""
        return self.compact.to_array()

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the elements."""
        return self.compact.values.dtype

    @property
    def stacked(self) -> bool:
        """Whether the array holds several tables, with shape `[tables, rows, width]`."""
        return self.compact.values.ndim < self.ndim

    @property
    def depth(self) -> int:
        """The number of leading axes that index rows: 2 if `stacked`, and otherwise 1."""
        return 1 + self.stacked

    @property
    def height(self) -> int:
        """The number of rows in the dense array."""
        return math.prod(self.shape[: self.depth])

    def with_rows(self, rows: jax.Array | CompactRows) -> "SparseRows":
        """Returns a copy with the same indices and new `rows`. Padding rows must be 0."""
        new = copy.copy(self)
        new.compact = rows if isinstance(rows, CompactRows) else CompactRows(rows)
        return new

    def astype(self, dtype: Any) -> "SparseRows":
        """Returns a `SparseRows` whose rows are cast to the floating-point `dtype`."""
        return self if dtype == self.dtype else self.with_rows(self.rows.astype(dtype))

    def todense(self) -> jax.Array:
        """Returns the equivalent dense array, with zeros in all rows not in `indices`."""
        return set_rows(self, self.table.create_zeros(self.compact.values), self.rows)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int) and other == 0:  # The built-in `sum` starts from 0.
            return self
        if getattr(other, "shape", None) != self.shape:
            self._raise_dense_required()
        if isinstance(other, SparseRows):
            if other.stacked != self.stacked:
                return self.todense() + other
            indices = jnp.concatenate([replicate_rows(x.indices) for x in (self, other)])
            rows = jnp.concatenate([replicate_rows(x.rows) for x in (self, other)])
            options = {"sharding": self.table.sharding, "stacked": self.stacked}
            return SparseRows(indices, rows, self.shape, **options)
        other = jnp.asarray(other)
        if not is_inexact(other) or jnp.iscomplexobj(self.rows):
            other = other.astype(promote_dtypes(other.dtype, self.dtype))
        if other.dtype == promote_dtypes(other.dtype, self.dtype):
            return UncoalescedRows(self.indices, self.compact).add_to(
                other, distinct=True, sharding=self.table.sharding
            )
        # `other` has less precision than `self`. The result has the dtype of `other`, but
        # the addition uses the more precise `dtype`, so that the sum is rounded only once.
        dtype = get_compute_dtype(promote_dtypes(other.dtype, self.dtype))
        sums = get_rows(self, other).astype(dtype) + self.rows.astype(dtype)
        return set_rows(self, other, sums)

    def __mul__(self, factor: Any) -> "SparseRows":
        if jnp.result_type(self._check_scalar(factor), self.dtype) == self.dtype:
            return self.with_rows(self.compact.scale_rows(factor))
        return self.with_rows(self.rows * factor)

    def __truediv__(self, divisor: Any) -> "SparseRows":
        return self.with_rows(self.rows / self._check_scalar(divisor))

    def __neg__(self) -> "SparseRows":
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __repr__(self) -> str:
        return f"SparseRows({self.indices!r}, {self.rows!r}, shape={self.shape})"

    def _check_scalar(self, value: Any) -> Any:
        return value if getattr(value, "shape", ()) == () else self._raise_dense_required()

    def _raise_dense_required(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"This operation needs a dense array, got SparseRows of shape {self.shape}. "
            "Wrap the optimizer in optax_ext.lazy_rows, clip with "
            "optax_ext.clip_by_adaptive_norm, keep this leaf dense with where= of "
            "sparse_value_and_grad, or call optax_ext.densify first."
        )

    __radd__, __rmul__ = __add__, __mul__
    __array__ = __bool__ = __getitem__ = _raise_dense_required
    __abs__ = __pow__ = __rtruediv__ = _raise_dense_required
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = conj = _raise_dense_required
    __hash__ = object.__hash__
    real = imag = property(_raise_dense_required)


def convert_to_sparse_rows(
    grads: list[Any],
    params: list[Any],
    upcast: bool = False,
    shardings: Sequence[Any] = (),
) -> list[Any]:
    """Converts each `UncoalescedRows` in `grads` to `SparseRows`, summing duplicate rows.

    Other elements of `grads` are returned unchanged. The `SparseRows` for `grads[i]` has
    the dtype of `params[i]`, promoted to at least float32 if `upcast` is true. If
    `shardings` is given, `shardings[i]` is the sharding of `params[i]` on automatic mesh
    axes, or None.
    """
    positions = [index for index, grad in enumerate(grads) if is_uncoalesced(grad)]
    tables = [TableSpec.from_array(params[index]) for index in positions]
    if shardings:
        tables = [
            table._replace(sharding=table.sharding or shardings[index])
            for index, table in zip(positions, tables, strict=True)
        ]
    coalesced = coalesce_rows([grads[index] for index in positions], tables)
    results = list(grads)
    for index, rows, table in zip(positions, coalesced, tables, strict=True):
        dtype = jnp.result_type(params[index])
        # The constructor is bypassed because it would coalesce the rows again.
        results[index] = sparse = SparseRows.__new__(SparseRows)
        sparse._set_fields(rows, table, get_compute_dtype(dtype) if upcast else dtype)
    return results


def convert_stack_to_sparse(stack: jax.Array) -> SparseRows:
    """Converts a dense `[tables, rows, width]` array to an equivalent `SparseRows`."""
    rows = UncoalescedRows.from_dense(jnp.asarray(stack), 2)
    return convert_to_sparse_rows([rows], [stack])[0]


class LazyRowsState(NamedTuple):
    """State of `lazy_rows`.

    Attributes:
        inner_state: The inner optimizer's state, with the same structure and shapes as
            without `lazy_rows`.
    """

    inner_state: optax.OptState


def densify(tree: Any) -> Any:
    """Replaces each `SparseRows` in a tree with the equivalent dense array.

    Args:
        tree: Gradients or updates. Other leaves are returned unchanged.

    Returns:
        A tree of the same structure.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> print(ox.densify({"w": ox.SparseRows([1], jnp.array([7.0]), (3,))})["w"])
        [0. 7. 0.]
    """
    return jax.tree.map(lambda x: x.todense() if is_sparse(x) else x, tree)


def get_rows(leaf: Any, array: Any, indices: jax.Array | None = None) -> jax.Array:
    """Returns the rows of `array` that the sparse gradient `leaf` has values for.

    If `indices` is given, it selects the rows instead of `leaf.indices`. If `leaf` is a
    dense array rather than a `SparseRows`, all of `array` is returned.
    """
    if not is_sparse(leaf):
        return array
    indices = leaf.indices if indices is None else indices
    return apply_at_rows(
        gather_clipped, leaf.depth, array, indices, sharding=leaf.table.sharding
    )


def set_rows(
    leaf: Any, array: Any, rows: jax.Array, indices: jax.Array | None = None
) -> jax.Array:
    """Returns `array` with `rows` written at `indices`, which default to `leaf.indices`.

    If `leaf` is a dense array rather than a `SparseRows`, `rows` replaces all of `array`.
    """
    if not is_sparse(leaf):
        return rows
    indices = leaf.indices if indices is None else indices
    return apply_at_rows(
        scatter_set, leaf.depth, array, indices, rows, sharding=leaf.table.sharding
    )


def replace_values(leaf: Any, values: jax.Array) -> Any:
    """Returns a copy of the sparse gradient `leaf` whose rows are replaced by `values`.

    Padding rows are set to zero. If `leaf` is a dense array rather than a `SparseRows`,
    `values` is returned unchanged.
    """
    if not is_sparse(leaf):
        return values
    is_valid = broadcast_per_row(leaf.indices < leaf.height, values)
    return leaf.with_rows(jnp.where(is_valid, values, 0))


def is_sparse(leaf: Any) -> bool:
    return isinstance(leaf, SparseRows)
