"""Checks that an optimizer updates each row of a table independently.

This module also determines which leaves of the optimizer state belong to which table. For
both purposes, it traces the optimizer with a symbolic row count for each table. The shapes
in the jaxpr then show which arrays have an axis of rows, and which operations combine rows.
"""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend import core

from optax_ext._gradients.wrapping import InnerUpdate, is_accumulation_state
from optax_ext._rows.sparse_rows import is_sparse
from optax_ext._utils import states
from optax_ext._utils.pytrees import get_inexact_leaves
from optax_ext._xla import jaxprs

# The strings below list the JAX primitives that an optimizer may apply to a table. They
# include the names from all supported JAX versions. Any other primitive is rejected, so
# that a new or renamed primitive raises an error instead of giving a wrong result.

# Primitives that either return their operands unchanged, or call a nested jaxpr whose
# equations are checked separately.
_CALLS = """jit cond while scan closed_call eval_jaxpr custom_jvp_call custom_vjp_call
    checkpoint remat2 name optimization_barrier device_put"""
_ELEMENT_WISE = """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2
    atan2pi atanh atanpi bessel_i0e bessel_i1e bitcast_convert_type cbrt ceil clamp clz
    complex conj convert_element_type copy cos cosh cospi digamma div eq erf erf_inv erfc
    exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igammac imag integer_pow is_finite
    le lgamma log log1p log2 log2p1 logistic lt max min mul mulhi ne neg nextafter not
    one_minus_square or polygamma polynomial population_count pow real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan tanh tanpi xor
    zeta"""
_SHARDING = "pmax pmin psum psum_invariant pvary reshard sharding_constraint"
# Primitives that operate along chosen axes. If one combines the rows of a table, the row
# count is missing or changed in its output shape, which `_check_equation` detects.
_ALONG_AXES = """argmax argmin broadcast_in_dim concatenate dot_general reduce_and
    reduce_max reduce_min reduce_or reduce_prod reduce_sum reshape slice split squeeze stack
    transpose unstack"""
_CALL_PRIMITIVES = frozenset(_CALLS.split())
_ROW_WISE_PRIMITIVES = frozenset(f"{_ELEMENT_WISE} {_SHARDING} {_ALONG_AXES}".split())


def match_state_to_tables(
    call: InnerUpdate, grads: Any, table_indices: list[int], state: Any
) -> list[int | None]:
    """Finds the table that each leaf of `state` belongs to, and validates the optimizer.

    Args:
        call: The optimizer, with its parameters and extra arguments.
        grads: The gradients.
        table_indices: The indices of the leaves of `grads` that are tables.
        state: The optimizer's state.

    Returns:
        A list with one element for each leaf of `state`. If the leaf holds a value for each
        row of a table, the element is that table's index among the leaves of `grads`. For
        any other leaf, such as a step count, it is None.

    Raises:
        ValueError: Running the optimizer on a subset of the rows would change its result.
    """
    if not table_indices:
        return [None] * len(jax.tree.leaves(state))
    if any(states.find_nodes(state, is_accumulation_state)):
        _raise_not_row_wise("it accumulates gradients for a later step")
    leaves = jax.tree.leaves(grads)
    names = ", ".join(f"rows{table}" for table in table_indices)
    symbols = dict(zip(table_indices, jax.export.symbolic_shape(names), strict=True))
    tables_by_symbol = {str(symbol): table for table, symbol in symbols.items()}

    with _convert_shape_errors():
        params = _to_abstract_tree(
            grads if call.params is None else call.params, grads, symbols
        )
        symbolic_state = jax.tree.leaves(jax.eval_shape(call.inner.init, params))
    state_tables = [_find_table(leaf.shape, tables_by_symbol) for leaf in symbolic_state]
    _check_state_shapes(state, symbolic_state, state_tables, leaves)

    # A dense 1-D gradient, such as that of a bias, is passed to the optimizer in full, so
    # the optimizer may combine its elements. Its length is therefore not made symbolic,
    # which exempts it from the checks below.
    symbols = {
        i: x for i, x in symbols.items() if is_sparse(leaves[i]) or leaves[i].ndim > 1
    }
    concrete_equations = _trace_update(call, grads, state, state_tables, {})
    with _convert_shape_errors():
        symbolic_equations = _trace_update(call, grads, state, state_tables, symbols)
        all_equations = list(_walk_expanded_equations(symbolic_equations))
    for equation in all_equations:
        _check_equation(equation, tables_by_symbol)
    # A symbolic row count compares unequal to every integer without raising an error, so
    # the optimizer could silently branch on a test such as `shape[0] == 12`. Detect that by
    # comparing the primitives traced with actual and with symbolic row counts.
    if _list_primitives(concrete_equations) != _list_primitives(symbolic_equations):
        _raise_not_row_wise("it depends on the number of rows")
    return state_tables


def _trace_update(
    call: InnerUpdate,
    grads: Any,
    state: Any,
    state_tables: list[int | None],
    symbols: dict[Any, Any],
) -> list[core.JaxprEqn]:
    """Traces the optimizer update `call`, and returns the equations of its jaxpr.

    `symbols` maps the index of a leaf of `grads` to a symbolic dimension. That dimension
    replaces the row count of the gradient, of its parameter, and of the leaves of `state`
    that `state_tables` assigns to it. All other arrays keep concrete shapes.
    """

    def update(grads: Any, state: Any, params: Any) -> Any:
        updates, new_state = call._replace(params=params)(grads, state)
        return get_inexact_leaves(updates), new_state

    grad_leaves = jax.tree.leaves(grads)
    state_leaves, structure = jax.tree.flatten(state)
    abstract_state = [
        _to_abstract_leaf(
            leaf, None if table is None else grad_leaves[table], symbols.get(table)
        )
        for leaf, table in zip(state_leaves, state_tables, strict=True)
    ]
    return jax.make_jaxpr(update)(
        _to_abstract_tree(grads, grads, symbols),
        jax.tree.unflatten(structure, abstract_state),
        None if call.params is None else _to_abstract_tree(call.params, grads, symbols),
    ).eqns


def _to_abstract_tree(tree: Any, grads: Any, symbols: dict[int, Any]) -> Any:
    """Returns `tree` with each leaf replaced by a `ShapeDtypeStruct`.

    `tree` has the structure of `grads`. `symbols` maps the indices of some leaves to
    symbolic dimensions, which replace the row counts of those leaves.
    """
    indices = itertools.count()
    return jax.tree.map(
        lambda grad, leaf: _to_abstract_leaf(leaf, grad, symbols.get(next(indices))),
        grads,
        tree,
    )


def _to_abstract_leaf(leaf: Any, grad: Any, row_count: Any) -> Any:
    """Returns a `ShapeDtypeStruct` for `leaf`, whose first axis enumerates its rows.

    `grad` is the gradient that `leaf` belongs to. If it is a `SparseRows` of shape
    `[tables, rows, width]` with `stacked=True`, the first two axes of `leaf` are merged. If
    `row_count` is not None, it replaces the size of the resulting first axis.
    """
    if leaf is None:
        return None
    shape = leaf.shape if is_sparse(leaf) else jnp.shape(leaf)
    dtype = leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)
    index_ndim = _get_index_ndim(grad)
    if row_count is not None:
        shape = row_count, *shape[index_ndim:]
    elif index_ndim > 1:
        shape = math.prod(shape[:index_ndim]), *shape[index_ndim:]
    return jax.ShapeDtypeStruct(shape, dtype)


def _get_index_ndim(grad: Any) -> int:
    return grad.depth if is_sparse(grad) else 1


def _get_symbolic_dims(shape: tuple[Any, ...]) -> list[Any]:
    return list(filter(jax.export.is_symbolic_dim, shape))


def _find_table(shape: tuple[Any, ...], tables_by_symbol: dict[str, int]) -> int | None:
    """Returns the index of the table that a state array of this `shape` belongs to.

    `tables_by_symbol` maps the name of each table's symbolic row count to the table's
    index. The result is None if `shape` has no symbolic dimension. Raises `ValueError` if
    it has one that is not the first dimension, or is not exactly a table's row count.
    """
    if not _get_symbolic_dims(shape):
        return None
    if _get_symbolic_dims(shape[1:]) or str(shape[0]) not in tables_by_symbol:
        _raise_not_row_wise(f"its state has an array of shape {shape}")
    return tables_by_symbol[str(shape[0])]


def _check_state_shapes(
    state: Any, symbolic_state: list[Any], state_tables: list[int | None], grads: list[Any]
) -> None:
    """Raises `ValueError` unless the leaves of `state` have the shapes that `grads` need.

    `symbolic_state` holds the expected leaves, with symbolic row counts. `state_tables`
    gives, for each of them, the index in `grads` that has its actual row count, or None if
    its shape has no row count.
    """
    expected = [
        leaf.shape
        if table is None
        else (*grads[table].shape[: _get_index_ndim(grads[table])], *leaf.shape[1:])
        for leaf, table in zip(symbolic_state, state_tables, strict=True)
    ]
    if expected != (actual := list(map(jnp.shape, jax.tree.leaves(state)))):
        raise ValueError(
            f"For these gradients, lazy_rows needs a state with the shapes {expected}, got "
            f"{actual}. The state was made for other parameters, or inner is not row-wise."
        )


def _walk_expanded_equations(equations: list[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
    """Yields `equations` and all nested equations, with composite primitives expanded.

    Since JAX 0.12, functions such as `jnp.ldexp` and `jnp.einsum` trace to one equation,
    which is replaced by ordinary primitives only when the program is lowered.
    """
    for equation in itertools.chain.from_iterable(map(jaxprs.walk_equations, equations)):
        if equation.primitive.name != "call_hi_primitive":
            yield equation
            continue
        composite = equation.params["_prim"]
        args = jax.tree.unflatten(composite.in_tree, [x.aval for x in equation.invars])
        yield from _walk_expanded_equations(jax.make_jaxpr(composite.expand)(*args).eqns)


def _check_equation(equation: core.JaxprEqn, symbol_names: Collection[str]) -> None:
    """Raises `ValueError` if `equation` may combine a table's rows or use their number.

    `equation` was traced with a symbolic dimension as each table's row count.
    `symbol_names` holds the names of those dimensions.
    """
    name = equation.primitive.name
    if name == "dim_as_value":
        _raise_not_row_wise("it depends on the number of rows")
    if name == "scan" and jax.export.is_symbolic_dim(equation.params["length"]):
        _raise_not_row_wise("it loops over the rows")
    input_shapes, output_shapes = (
        [getattr(var.aval, "shape", ()) for var in variables]
        for variables in (equation.invars, equation.outvars)
    )
    has_rows = any(map(_get_symbolic_dims, input_shapes + output_shapes))
    if not has_rows or name in _CALL_PRIMITIVES:
        return
    keeps_rows = all(
        len(dims) == 1 and str(dims[0]) in symbol_names
        for dims in map(_get_symbolic_dims, output_shapes)
    )
    if name == "reshape":
        # A reshape mixes rows unless they are the first axis before and after it.
        first_dim = output_shapes[0][:1]
        keeps_rows &= input_shapes[0][:1] == first_dim and bool(
            _get_symbolic_dims(first_dim)
        )
    if not (name in _ROW_WISE_PRIMITIVES and keeps_rows):
        _raise_not_row_wise(f"it applies {name} to an entire table")


def _list_primitives(equations: list[core.JaxprEqn]) -> list[str]:
    """Returns the primitive name of each of `equations`, except `broadcast_in_dim`.

    JAX omits some broadcasts if a table has exactly one row. Including them would make two
    traces of the same optimizer with different row counts look different.
    """
    names = (equation.primitive.name for equation in equations)
    return [name for name in names if name != "broadcast_in_dim"]


@contextlib.contextmanager
def _convert_shape_errors() -> Iterator[None]:
    """Converts errors from tracing with symbolic row counts to a `ValueError`.

    The new error says that `lazy_rows` does not support the inner optimizer, because that
    optimizer needs a concrete row count.
    """
    try:
        yield
    except (core.InconclusiveDimensionOperation, TypeError, ValueError) as error:
        _raise_not_row_wise("it needs to know the number of rows", error)


def _raise_not_row_wise(reason: str, cause: Exception | None = None) -> NoReturn:
    raise ValueError(
        "lazy_rows needs an inner optimizer that updates each row independently, but "
        f"{reason}. Put clipping, statistics and optax_ext.accumulate outside lazy_rows. "
        "To keep this optimizer for the other parameters, give the tables a separate "
        "optimizer with optax.partition, or select the tables with where=."
    ) from cause
