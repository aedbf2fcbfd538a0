"""Checks the arguments of segment reductions.

Shapes and dtypes are always checked. Lengths and indices are checked here only if they are
concrete. If they are traced, `layout.py` marks the invalid segments instead.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._rows import row_shards
from optax_ext._rows.gather_scatter import clamp_to_int32
from optax_ext._segments.layout import Bags, SegmentsByIds, SegmentsByLengths
from optax_ext._segments.reductions import REDUCTIONS
from optax_ext._utils import shards, validation


def check_rows(name: str, value: Any) -> jax.Array:
    """Returns `value` as an array with at least one axis."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.size:
        # Without `jax_enable_x64`, JAX would silently wrap 64-bit integers to 32 bits.
        dtype = jax.dtypes.canonicalize_dtype(value.dtype)
        limits = np.iinfo(dtype)
        if (
            dtype != value.dtype
            and not limits.min <= value.min() <= value.max() <= limits.max
        ):
            raise ValueError(
                f"{name} has values from {value.min()} to {value.max()}, which do not fit "
                f"in {dtype}. Enable jax_enable_x64, or subtract an offset first."
            )
    array = jnp.asarray(value)
    if not array.ndim:
        raise ValueError(f"{name} must have an axis of rows, got the scalar {value!r}.")
    return array


def check_real_rows(name: str, value: Any) -> jax.Array:
    """Returns `value` as an array of floats or integers, with at least one axis."""
    array = check_rows(name, value)
    if jnp.iscomplexobj(array):
        raise ValueError(f"{name} must be real, got {array.dtype}.")
    return array.astype(float) if array.dtype == bool else array


def check_reduction(reduction: str, rows: jax.Array, weights: Any) -> None:
    """Checks that `reduction` exists, and that it accepts these `rows` and `weights`."""
    validation.check_choice("reduction", reduction, REDUCTIONS)
    if jnp.iscomplexobj(rows) and not REDUCTIONS[reduction].accepts_complex:
        names = [name for name, spec in REDUCTIONS.items() if spec.accepts_complex]
        raise ValueError(f"complex rows need a reduction in {names}, got {reduction!r}.")
    if weights is not None and not REDUCTIONS[reduction].accepts_weights:
        names = [name for name, spec in REDUCTIONS.items() if spec.accepts_weights]
        raise ValueError(f"weights need a reduction in {names}, got {reduction!r}.")


def check_weights(
    weights: Any, entry_shape: tuple[int, ...], rows: jax.Array
) -> jax.Array | None:
    """Validates `weights`, and returns it as an array, or None if it is None.

    The weights must be real. Their shape must be `entry_shape`, optionally followed by a
    prefix of `rows.shape[1:]`.
    """
    if weights is None:
        return None
    array, full_shape = jnp.asarray(weights), entry_shape + rows.shape[1:]
    shapes = [full_shape[:ndim] for ndim in range(len(entry_shape), len(full_shape) + 1)]
    if array.shape not in shapes or jnp.iscomplexobj(array):
        raise ValueError(
            f"weights must be real with shape {' or '.join(map(str, shapes))}, got "
            f"{array.dtype} with shape {array.shape}."
        )
    return array


def check_segment_ids(
    segment_ids: Any, num_segments: int, rows: jax.Array, is_sorted: bool = False
) -> SegmentsByIds:
    ids = _check_integers("segment_ids", segment_ids, ndim=1)
    if len(ids) != len(rows):
        raise ValueError(f"segment_ids has {len(ids)} ids for {len(rows)} rows of data.")
    return SegmentsByIds(
        _prepare_for_device(segment_ids, ids),
        validation.check_integer("num_segments", num_segments, at_least=0, static=True),
        validation.check_bool("indices_are_sorted", is_sorted),
    )


def check_lengths(lengths: Any, rows: jax.Array) -> SegmentsByLengths:
    array = _check_integers("lengths", lengths, ndim=1)
    _check_consecutive_lengths(array, len(rows), "rows")
    return SegmentsByLengths(_prepare_for_device(lengths, array), len(rows))


def check_bags(
    indices: Any, lengths: Any, row_count: int, padding_index: Any, on_invalid: str
) -> Bags:
    if isinstance(lengths, str):
        raise ValueError(f"lengths must hold integers. Write reduction={lengths!r}.")
    validation.check_choice("on_invalid", on_invalid, ("error", "ignore"))
    if padding_index is not None:
        padding_index = validation.check_integer(
            "padding_index", padding_index, static=True
        )
    index_array = _check_integers("indices", indices)
    if not index_array.ndim:
        raise ValueError("indices must have an axis to hold a bag, got a scalar.")
    is_used = True
    if lengths is not None:
        length_array = _check_integers("lengths", lengths)
        is_used = _check_bag_lengths(index_array, length_array)
        lengths = _prepare_for_device(lengths, length_array)
    if on_invalid == "error" and is_used is not None:
        _check_index_range(index_array, is_used, row_count, padding_index)
    if padding_index is not None and _is_concrete_64_bit(index_array):
        # Clamping 64-bit indices to int32 could make other indices equal to a very large
        # `padding_index`. To keep them distinct, replace `padding_index` by -1, and every
        # other negative index by -2, which is still invalid.
        others = np.where(index_array < 0, -2, clamp_to_int32(index_array))
        index_array, padding_index = np.where(index_array == padding_index, -1, others), -1
    indices = _prepare_for_device(indices, index_array)
    return Bags(indices, lengths, row_count, padding_index, on_invalid == "ignore")


def check_table_axis(table_axis: shards.AxisName, table: jax.Array) -> shards.Axes:
    """Validates `table_axis`, and returns it as a tuple of automatic mesh axes.

    The result is `()` if there is no mesh, if `table_axis` is None, or if it names the
    explicit mesh axes over which the rows of `table` are already sharded.
    """
    axes, mesh = shards.to_axes(table_axis), row_shards.get_mesh(table)
    if not axes or mesh.empty or axes == row_shards.get_row_axes(table):
        return ()
    if not set(axes) <= set(mesh.auto_axes):
        raise ValueError(
            f"table_axis must name automatic axes of the mesh, which has {mesh.auto_axes}, "
            f"got {table_axis!r}. Omit it on explicit axes and inside shard_map."
        )
    shard_count = math.prod(mesh.shape[axis] for axis in axes)
    if len(table) % shard_count:
        raise ValueError(
            f"table_axis={table_axis!r} has {shard_count} shards, which does not divide "
            f"the table's {len(table)} rows. Pad the table."
        )
    return axes


def _check_integers(name: str, value: Any, ndim: int | None = None) -> Any:
    """Returns `value` as an integer array, or raises `ValueError` for the argument `name`.

    If `ndim` is given, the array must have that many axes. A value that is not traced is
    returned as a NumPy array, because JAX might truncate int64 to int32.
    """
    is_traced = any(map(validation.is_traced, jax.tree.leaves(value)))
    try:
        array = jnp.asarray(value) if is_traced else np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{name} must be an array, but its rows differ in length. Pad them, or "
            "concatenate them into one list and pass lengths."
        ) from error
    if not array.size:
        array = array.astype(np.int32)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"{name} must hold integers, got {array.dtype}.")
    if ndim is not None and array.ndim != ndim:
        raise ValueError(f"{name} must be {ndim}-D, got shape {array.shape}.")
    return array


def _is_concrete_64_bit(array: Any) -> bool:
    return not validation.is_traced(array) and array.dtype.itemsize == 8


def _prepare_for_device(original: Any, checked: Any) -> Any:
    """Returns the array to pass to JAX for an integer argument, such as the indices.

    `original` is the value that the user passed, and `checked` is that value after
    validation and conversion to an array. If `original` is a JAX array with the same dtype,
    it is returned, which preserves its sharding. Otherwise `checked` is returned. Concrete
    64-bit values are clamped to the int32 range, so that an invalid index cannot wrap
    around to a valid one.
    """
    if isinstance(original, jax.Array) and original.dtype == checked.dtype:
        return original
    return clamp_to_int32(checked) if _is_concrete_64_bit(checked) else checked


def _check_bag_lengths(indices: Any, lengths: Any) -> Any:
    """Validates the bag `lengths`, and returns a mask of the `indices` that are in a bag.

    If `lengths` is traced, only its shape is validated, and the result is None.
    """
    capacity, is_consecutive = indices.shape[-1], indices.ndim == lengths.ndim == 1
    if not is_consecutive and lengths.shape != indices.shape[:-1]:
        raise ValueError(
            f"lengths must have shape {indices.shape[:-1]}, one for each bag of indices of "
            f"shape {indices.shape}, or both must be 1-D. Got shape {lengths.shape}."
        )
    if validation.is_traced(lengths):
        return None
    if is_consecutive:
        _check_consecutive_lengths(lengths, capacity, "indices")
        return np.arange(capacity) < lengths.sum()
    is_invalid = (lengths < 0) | (lengths > capacity)
    _raise_if_any("lengths", lengths, is_invalid, f"which is outside [0, {capacity}].")
    return np.arange(capacity) < lengths[..., None]


def _check_consecutive_lengths(lengths: Any, entry_count: int, entry_name: str) -> None:
    if validation.is_traced(lengths):
        return
    _raise_if_any("lengths", lengths, lengths < 0, "but lengths must not be negative.")
    total = lengths.sum(dtype=np.float64)
    if total > entry_count:
        raise ValueError(
            f"lengths sum to {total:.0f}, but there are only {entry_count} {entry_name}."
        )


def _check_index_range(
    indices: Any, is_used: Any, row_count: int, padding_index: int | None
) -> None:
    """Raises `ValueError` if any of `indices` is outside `[0, row_count)`.

    Indices that equal `padding_index`, or where `is_used` is false, are exempt. Traced
    indices are not checked.
    """
    if validation.is_traced(indices):
        return
    is_invalid = is_used & ((indices < 0) | (indices >= row_count))
    if padding_index is not None:
        is_invalid &= indices != padding_index
    reason = (
        f"which is outside the table's {row_count} rows. If that value marks padding, pass "
        "it as padding_index."
    )
    _raise_if_any("indices", indices, is_invalid, reason)


def _raise_if_any(
    name: str, values: np.ndarray, is_invalid: np.ndarray, reason: str
) -> None:
    """Raises a `ValueError` that names the first invalid element of `values`."""
    if is_invalid.any():
        index = np.unravel_index(is_invalid.argmax(), values.shape)
        raise ValueError(f"{name}{list(map(int, index))} is {values[index]}, {reason}")
