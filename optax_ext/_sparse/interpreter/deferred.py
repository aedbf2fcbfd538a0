"""Stores a table's gradient as indexed rows, and computes a dense array only on demand."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from optax_ext._rows.coalescing import TableSpec, sum_into_table
from optax_ext._rows.uncoalesced import CompactRows, UncoalescedRows, concatenate_rows
from optax_ext._utils.pytrees import get_compute_dtype


class Addend:
    """One term of a table's gradient: the indexed rows that a single operation adds.

    A typical operation is the scatter-add in the backward pass of `table[ids]`.

    Attributes:
        get_rows: A cached function that returns the rows and their indices. The rows are
            computed lazily, because a gradient that ends up dense usually does not need
            them.
        size: The number of rows.
        row_ndim: The number of axes of one row, or None if it is unknown.
        is_lookup: True if the rows are the gradient of an indexed lookup such as
            `table[ids]`, and false for a static slice such as `table[2:5]`.
    """

    def __init__(
        self,
        get_rows: Callable[[], UncoalescedRows],
        size: int,
        row_ndim: int | None,
        is_lookup: bool = True,
    ) -> None:
        self.get_rows = functools.cache(get_rows)
        self.size, self.row_ndim, self.is_lookup = size, row_ndim, is_lookup


# A sum of `Addend` terms, stored as the number of times that each term occurs. A term
# occurs twice if the same cotangent is added to a table's gradient along two paths.
Addends = collections.Counter[Addend]


@dataclasses.dataclass(frozen=True)
class DeferredArray:
    """An array that has not been computed yet, and can be obtained in sparse or dense form.

    Attributes:
        aval: The array's abstract value.
        addends: The sparse form. Each `Addend` holds rows and their indices, and adding all
            of them to zeros gives the array. If it is empty, the array is all zeros.
        dense_fns: The dense form. It has one cached function for each jaxpr equation that
            the array depends on, in order of execution. The last function returns the
            array.
        row_sharding: The sharding of its rows over automatic mesh axes, if it is known.
    """

    aval: Any
    addends: Addends
    dense_fns: tuple[Callable[[], jax.Array], ...]
    row_sharding: Any = None

    @classmethod
    def create(
        cls,
        aval: Any,
        addends: Addends,
        compute_fn: Callable[..., jax.Array],
        operands: Iterable[Any] = (),
    ) -> "DeferredArray":
        """Returns an array whose dense form is `compute_fn(*operands)`."""
        operands = list(operands)

        @functools.cache
        def compute_dense() -> jax.Array:
            return compute_fn(
                *(x.dense_fns[-1]() if is_deferred(x) else x for x in operands)
            )

        # `dense_fns` lists the functions of all operands before `compute_dense`, and
        # `to_dense` calls them in that order. When a function runs, its operands are
        # therefore already cached. Computing the operands recursively instead would exceed
        # Python's recursion limit in a deep model.
        earlier_fns = (fn for x in filter(is_deferred, operands) for fn in x.dense_fns)
        return cls(aval, addends, (*dict.fromkeys(earlier_fns), compute_dense))

    @property
    def sparse_size(self) -> int:
        """The number of rows in the sparse form, summed over `self.addends`."""
        return sum(addend.size for addend in self.addends)

    @property
    def has_lookup(self) -> bool:
        """Whether any of `self.addends` comes from a lookup such as `table[ids]`."""
        return any(addend.is_lookup for addend in self.addends)

    @property
    def index_ndim(self) -> int:
        """The number of leading axes that enumerate rows.

        It is 2 for a stack of tables with shape `[tables, rows, width]`, and otherwise 1.
        """
        known = (x.row_ndim for x in self.addends if x.row_ndim is not None)
        return self.aval.ndim - next(known, self.aval.ndim - 1)

    @property
    def row_count(self) -> int:
        """The number of rows in the dense array."""
        return math.prod(self.aval.shape[: self.index_ndim])

    @property
    def is_full(self) -> bool:
        """Whether the sparse form has at least as many rows as the dense array."""
        return self.sparse_size >= self.row_count > 0

    def derive_addends(self, get_rows: Callable[[], UncoalescedRows], size: int) -> Addends:
        """Returns the `addends` for a new `DeferredArray` that is computed from `self`.

        The result holds a single `Addend`, whose `size` rows are computed by `get_rows`.
        Its `row_ndim` (the number of axes of one row) and its `is_lookup` flag are
        inherited from `self`.
        """
        row_ndim = self.aval.ndim - self.index_ndim
        return Addends([Addend(get_rows, size, row_ndim, self.has_lookup)])

    def to_rows(self) -> UncoalescedRows:
        """Returns the array as row indices and rows, in at least float32."""
        parts = []
        for addend, multiplicity in self.addends.items():
            indices, rows = addend.get_rows()
            rows = rows.upcast_rows()
            rows = rows if multiplicity == 1 else rows.scale_rows(float(multiplicity))
            parts.append(UncoalescedRows(indices, rows))
        shape, sharding = self.aval.shape, self.aval.sharding
        if self.is_full:
            return sum_into_table(
                parts, TableSpec(shape, sharding if any(sharding.spec) else None)
            )
        if not parts:
            no_rows = jnp.zeros((0, *shape[1:]), get_compute_dtype(self.aval.dtype))
            return UncoalescedRows(jnp.zeros(0, jnp.int32), CompactRows(no_rows))
        return concatenate_rows(parts)


def is_deferred(value: Any) -> bool:
    return isinstance(value, DeferredArray)


def to_dense(value: Any) -> Any:
    """Computes the dense form of a `DeferredArray`. Other values are left unchanged."""
    return [fn() for fn in value.dense_fns][-1] if is_deferred(value) else value
