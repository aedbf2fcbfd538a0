"""The public segment reductions, embedding bags and segment normalizations.

Each function validates its arguments, describes its segments with one of the classes in
`layout.py`, and calls a jitted function that evaluates a formula from `reductions.py`.

To understand `embedding_bag`, read two other files. `layout.py` converts the indices and
lengths to a `Layout`, which holds a table row and a bag number for each index.
`reference.py` gathers those rows and reduces them by bag number. Its module docstring also
explains how the fast paths avoid storing `table[indices]`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from optax_ext._rows import row_shards
from optax_ext._rows.split_sums import MAX_BACKWARD_ADDENDS
from optax_ext._segments import reductions, validation
from optax_ext._segments.layout import ArrayAxis, Bags, Segments, get_array_axes
from optax_ext._segments.reductions import Reduction
from optax_ext._utils import shards
from optax_ext._utils.validation import check_bool, check_float_dtype, check_number
from optax_ext._xla.autodiff import select_by_gradient_format

Values: TypeAlias = ArrayLike | Sequence[Any]
OnInvalid: TypeAlias = Literal["error", "ignore"]


def lengths_reduce(
    data: Values,
    lengths: Values,
    reduction: Reduction = "sum",
    *,
    weights: Values | None = None,
) -> jax.Array:
    """Reduces consecutive segments of the rows of `data`, given the segments' lengths.

    `lengths` may be traced, so new lengths do not cause recompilation. Rows after the first
    `sum(lengths)` are padding. They do not affect the result, even if they are NaN, and
    their gradient is zero.

    | Reduction | Result for rows `x` with weights `w` | Empty segment |
    |---|---|---|
    | `"sum"` | `sum(w * x)` | 0 |
    | `"mean"` | `sum(w * x) / sum(w)` | 0, also if `sum(w)` is 0 |
    | `"sqrtn"` | `sum(w * x) / sqrt(sum(w**2))` | 0, also if all `w` are 0 |
    | `"var"`, `"std"` | `sum(w * (x - mean)**2) / sum(w)`, and its square root | 0 |
    | `"prod"` | `prod(x)` | 1 |
    | `"count"` | the number of rows, without padding | 0 |
    | `"max"`, `"min"` | element-wise; tied rows share the gradient equally | 0 |
    | `"argmax"`, `"argmin"` | element-wise, the index in `data` of the first one | -1 |
    | `"logsumexp"`, `"logmeanexp"` | `log(sum(exp(x)))`, `log(mean(exp(x)))` | -inf |

    Args:
        data: An array whose first axis enumerates the rows. Rows may have any shape.
        lengths: The number of rows in each segment.
        reduction: The name of a reduction in the table above.
        weights: The weights `w`, which default to 1. Their shape must be a prefix of
            `data.shape`, for example `[rows]` or `[rows, heads]`.

    Returns:
        One row for each segment. Floats keep their dtype and are summed in at least
        float32. For integer data, an unweighted sum and a product are promoted as in
        `jnp.sum`, `"max"` and `"min"` keep the dtype, and other reductions return floats.
        Counts and indices are always int32.

    Raises:
        ValueError: A length is negative, or the lengths sum to more than `len(data)`. If
            `lengths` is traced, that segment and all later ones are NaN instead, or the
            dtype's lowest value for integer results.

    Examples:
        >>> import optax_ext as ox
        >>> print(ox.lengths_reduce([2.0, 4.0, 3.0, 1.0, 2.0, 10.0], [2, 3, 1], "mean"))
        [ 3.  2. 10.]
    """
    rows = validation.check_rows("data", data)
    validation.check_reduction(reduction, rows, weights)
    segments = validation.check_lengths(lengths, rows)
    weights = validation.check_weights(weights, rows.shape[:1], rows)
    return _reduce_segments(rows, weights, segments, reduction)


def segment_reduce(
    data: Values,
    segment_ids: Values,
    num_segments: int,
    reduction: Reduction = "sum",
    *,
    weights: Values | None = None,
    indices_are_sorted: bool = False,
) -> jax.Array:
    """Reduces the rows of `data` that have the same segment id.

    Args:
        data: An array whose first axis enumerates the rows. Rows may have any shape.
        segment_ids: The segment of each row. An id outside `[0, num_segments)` marks
            padding.
        num_segments: The number of segments. It must be static under `jit`.
        reduction: One of the reductions listed in `lengths_reduce`.
        weights: As in `lengths_reduce`.
        indices_are_sorted: Whether `segment_ids` is guaranteed to be in ascending order.
            This hint is passed to XLA only if the ids have an unsigned dtype. Signed ids
            may be negative, and remapping those padding ids would change the order.

    Returns:
        One row for each segment, with the dtype that `lengths_reduce` describes.

    Examples:
        >>> import optax_ext as ox
        >>> print(ox.segment_reduce([5.0, 7.0, 9.0, 6.0], [2, 0, -1, 2], 3, "max"))
        [7. 0. 6.]
    """
    rows = validation.check_rows("data", data)
    validation.check_reduction(reduction, rows, weights)
    segments = validation.check_segment_ids(
        segment_ids, num_segments, rows, indices_are_sorted
    )
    weights = validation.check_weights(weights, rows.shape[:1], rows)
    return _reduce_segments(rows, weights, segments, reduction)


def embedding_bag(
    table: Values,
    indices: Values,
    lengths: Values | None = None,
    reduction: Reduction = "sum",
    *,
    weights: Values | None = None,
    padding_index: int | None = None,
    on_invalid: OnInvalid = "error",
    dtype: DTypeLike | None = None,
    table_axis: shards.AxisName = None,
) -> jax.Array:
    """Looks up bags of rows in `table`, and reduces each bag to one row.

    This computes `lengths_reduce(table[indices], lengths)`. The forward pass does not store
    `table[indices]`, except for `"var"` and `"std"` on an integer table.

    Args:
        table: An array whose first axis enumerates the rows. Rows may have any shape.
        indices: The rows to look up. Each bag lies along the last axis. If `indices` and
            `lengths` are both 1-D, the bags are consecutive runs of `indices` instead.
        lengths: The number of indices in each bag. The remaining indices are padding.
        reduction: One of the reductions listed in `lengths_reduce`. `"argmax"` and
            `"argmin"` return positions in `indices.ravel()`.
        weights: One or more weights for each index. Their shape must start with
            `indices.shape` and be a prefix of `table[indices].shape`.
        padding_index: An index that marks padding, such as -1. Padding does not affect the
            result, is not counted in a mean, and gets no gradient.
        on_invalid: How to handle an index outside the table. `"error"` raises `ValueError`
            or, if the index is traced, makes the bag's result NaN. `"ignore"` treats the
            index as padding.
        dtype: The floating-point dtype of the result. It defaults to the dtype that
            `lengths_reduce` would return. Counts and indices stay int32.
        table_axis: The automatic mesh axis, or tuple of axes, over which the rows of
            `table` are sharded. Each device then reduces its own rows first, so that
            devices exchange only one row for each bag. Omit it for explicit mesh axes. It
            is ignored if there is no mesh.

    Returns:
        One row for each bag.

    Raises:
        ValueError: A length is invalid, or an index is negative or too large. If the
            values are traced, the affected bags are NaN instead. The gradient of their
            rows is then NaN too, unless the loss does not depend on those bags.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> table = jnp.array([[1.0, 0.0], [0.0, 1.0], [4.0, 4.0]])
        >>> bags = [[0, 1], [2, -1]]
        >>> print(ox.embedding_bag(table, bags, reduction="mean", padding_index=-1))
        [[0.5 0.5]
         [4.  4. ]]
    """
    rows = validation.check_rows("table", table)
    validation.check_reduction(reduction, rows, weights)
    bags = validation.check_bags(indices, lengths, len(rows), padding_index, on_invalid)
    weights = validation.check_weights(weights, bags.indices.shape, rows)
    dtype = None if dtype is None else check_float_dtype("dtype", dtype)
    if auto_axes := validation.check_table_axis(table_axis, rows):
        return _reduce_bags_on_auto_axes(rows, weights, bags, reduction, dtype, auto_axes)
    return _reduce_bags(rows, weights, bags, reduction, dtype)


def segment_softmax(
    data: Values, segment_ids: Values, num_segments: int, *, log: bool = False
) -> jax.Array:
    """Computes an element-wise softmax over the rows that have the same segment id.

    The result is 0 for padding rows, and for a segment whose logits are all -inf. With
    `log=True`, it is -inf in both cases.

    Args:
        data: The logits. The first axis enumerates the rows, which may have any shape.
        segment_ids: The segment of each row. An id outside `[0, num_segments)` marks
            padding.
        num_segments: The number of segments. It must be static under `jit`.
        log: Whether to return the log-softmax, which is computed without underflow.

    Returns:
        Floats in the shape of `data`, computed in at least float32.

    Examples:
        >>> import optax_ext as ox
        >>> print(ox.segment_softmax([3.0, 7.0, 3.0, float("nan")], [0, 1, 0, -1], 2))
        [0.5 1.  0.5 0. ]
    """
    rows = validation.check_real_rows("data", data)
    segments = validation.check_segment_ids(segment_ids, num_segments, rows)
    return _compute_softmax(rows, segments, check_bool("log", log))


def lengths_softmax(data: Values, lengths: Values, *, log: bool = False) -> jax.Array:
    """Computes `segment_softmax` over consecutive segments, given their lengths.

    Args:
        data: The logits. The first axis enumerates the rows, which may have any shape.
        lengths: The number of rows in each segment. The remaining rows are padding.
        log: Whether to return the log-softmax.

    Returns:
        Floats in the shape of `data`, computed in at least float32.

    Raises:
        ValueError: A length is negative, or the lengths sum to more than `len(data)`. If
            `lengths` is traced, all rows from that segment on are NaN instead.

    Examples:
        >>> import optax_ext as ox
        >>> print(ox.lengths_softmax([3.0, 3.0, 7.0, 9.0], [2, 1]))
        [0.5 0.5 1.  0. ]
    """
    rows = validation.check_real_rows("data", data)
    segments = validation.check_lengths(lengths, rows)
    return _compute_softmax(rows, segments, check_bool("log", log))


def segment_normalize(
    data: Values, segment_ids: Values, num_segments: int, *, eps: float = 1e-5
) -> jax.Array:
    """Computes `(x - mean) / sqrt(var + eps)` element-wise within each segment.

    The result is 0 for padding rows, and for a segment whose rows are all equal.

    Args:
        data: An array whose first axis enumerates the rows. Rows may have any shape.
        segment_ids: The segment of each row. An id outside `[0, num_segments)` marks
            padding.
        num_segments: The number of segments. It must be static under `jit`.
        eps: The constant that is added to the population variance. It may be 0.

    Returns:
        Floats in the shape of `data`, computed in at least float32.

    Examples:
        >>> import optax_ext as ox
        >>> print(ox.segment_normalize([1999.0, 2001.0, 7.0], [0, 0, 1], 2, eps=0))
        [-1.  1.  0.]
    """
    rows = validation.check_real_rows("data", data)
    segments = validation.check_segment_ids(segment_ids, num_segments, rows)
    return _normalize_segments(rows, segments, check_number("eps", eps, at_least=0))


@functools.partial(jax.jit, static_argnames=("reduction", "dtype"))
def _reduce_bags(
    table: jax.Array, weights: Any, bags: Bags, reduction: Reduction, dtype: Any
) -> jax.Array:
    """Returns one reduced row for each of `bags`, looked up in `table`.

    The rows of `table` may be unsharded, or sharded over explicit mesh axes.
    """
    row_axes = row_shards.get_row_axes(table)
    batch_axes = shards.to_axes(next(iter(bags.get_result_axes()), ArrayAxis(1)).mesh_axes)
    if not set(row_axes) & set(batch_axes):
        return _reduce_segments(table, weights, bags, reduction, dtype, row_axes)
    # The bags are sharded over the same mesh axis as the table. Any bag may use the rows of
    # any device, so every device needs all indices.
    weights, bags = jax.tree.map(row_shards.gather_all_rows, (weights, bags))
    result = _reduce_segments(table, weights, bags, reduction, dtype, row_axes)
    return row_shards.shard_rows(result, batch_axes, jax.typeof(table).sharding.mesh)


@functools.partial(jax.jit, static_argnames=("reduction", "dtype", "row_axes"))
def _reduce_bags_on_auto_axes(
    table: jax.Array,
    weights: Any,
    bags: Bags,
    reduction: Reduction,
    dtype: Any,
    row_axes: shards.Axes,
) -> jax.Array:
    """Returns one reduced row for each of `bags`, looked up in a sharded `table`.

    The rows of `table` are sharded over the automatic mesh axes `row_axes`.
    """
    with jax.sharding.use_abstract_mesh(row_shards.get_mesh(table)):
        table = row_shards.constrain_rows(table, row_axes)
        weights, bags = jax.tree.map(row_shards.constrain_rows, (weights, bags))
        result = _reduce_segments(table, weights, bags, reduction, dtype, row_axes)
        # This replicates the first axis of `result`, and in the backward pass also that of
        # its cotangent. Devices then exchange one cotangent row for each bag, instead of a
        # copy of that row for each index in the bag.
        return row_shards.constrain_rows(result)


@functools.partial(jax.jit, static_argnames=("reduction", "dtype", "row_axes"))
def _reduce_segments(
    source: jax.Array,
    weights: jax.Array | None,
    segments: Segments,
    reduction: Reduction,
    dtype: Any = None,
    row_axes: shards.Axes = (),
) -> jax.Array:
    """Returns the `reduction` of the rows of `source` in each of `segments`.

    `source` is the `data` of a segment reduction or the `table` of an embedding bag.
    `row_axes` are the mesh axes over which a table's rows are sharded.
    """
    result_axes = segments.get_result_axes()
    if reductions.REDUCTIONS[reduction].is_per_element:
        result_axes += get_array_axes(source)[1:]

    def compute_result(source: jax.Array, weights: Any, segments: Segments) -> jax.Array:
        layout = dataclasses.replace(segments.build_layout(), row_axes=row_axes)
        if weights is not None:
            weights = lax.collapse(weights, 0, segments.entry_ndim)
        result = reductions.compute_reduction(reduction, layout, source, weights, dtype)
        if isinstance(segments, Bags) and layout.entry_count > MAX_BACKWARD_ADDENDS:
            # With more than `MAX_BACKWARD_ADDENDS` indices, the derivative of `result` uses
            # partial sums to limit rounding error. They are redundant for a sparse
            # gradient, because `coalesce_rows` also uses partial sums. `variant` has the
            # same value as `result`, but its derivative omits them and is faster.
            # `select_by_gradient_format` returns `result`, which `sparse_value_and_grad`
            # can replace by `variant`.
            layout = dataclasses.replace(layout, has_sparse_gradient=True)
            variant = reductions.compute_reduction(
                reduction, layout, source, weights, dtype
            )
            result = select_by_gradient_format(source, result, variant)
        return result.reshape([axis.size for axis in result_axes])

    return _call_with_auto_axes(compute_result, result_axes, source, weights, segments)


@functools.partial(jax.jit, static_argnames="log")
def _compute_softmax(rows: jax.Array, segments: Segments, log: bool) -> jax.Array:
    def compute_result(rows: jax.Array, segments: Segments) -> jax.Array:
        return reductions.compute_softmax(segments.build_layout(), rows, log)

    return _call_with_auto_axes(compute_result, get_array_axes(rows), rows, segments)


@jax.jit
def _normalize_segments(rows: jax.Array, segments: Segments, eps: jax.Array) -> jax.Array:
    def compute_result(rows: jax.Array, segments: Segments, eps: jax.Array) -> jax.Array:
        return reductions.normalize_rows(segments.build_layout(), rows, eps)

    return _call_with_auto_axes(compute_result, get_array_axes(rows), rows, segments, eps)


def _call_with_auto_axes(
    function: Callable[..., jax.Array], result_axes: Sequence[ArrayAxis], *arguments: Any
) -> jax.Array:
    """Returns `function(*arguments)`, with explicit mesh axes made automatic inside it.

    On explicit axes, every gather and scatter in `function` would have to specify its
    output sharding. On automatic axes, XLA chooses those shardings. Only the final result
    has a specified sharding: `result_axes` gives the mesh axes for each of its array axes.
    If two array axes name the same mesh axis, only the first is sharded over it.
    """
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arguments))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    spec: list[Any] = []
    for axis in result_axes:
        is_taken = set(jax.tree.leaves(axis.mesh_axes)) & set(jax.tree.leaves(spec))
        spec.append(None if is_taken else axis.mesh_axes)
    sharding = jax.NamedSharding(mesh, jax.P(*spec))
    with jax.sharding.use_abstract_mesh(mesh):
        auto_fn = jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=sharding
        )
        return auto_fn(*arguments)
