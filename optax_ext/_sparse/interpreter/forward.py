"""Rewrites a loss function before it is differentiated, without changing its value.

The rewrite tracks which values are derived from table parameters, and makes two
optimizations:

- `table.astype(bfloat16)[ids]` becomes `table[ids].astype(bfloat16)`. Flax's `Embed` casts
  the entire table to its compute dtype. XLA fuses that cast into a single lookup, but for
  two lookups it writes a second table to memory.
- A very large `embedding_bag` uses the derivative that is faster for a sparse gradient. See
  `select_by_gradient_format`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from optax_ext._sparse.interpreter.rules import COPY_PRIMITIVES, has_same_rows
from optax_ext._utils.validation import is_traced
from optax_ext._xla import jaxprs
from optax_ext._xla.autodiff import is_gradient_format_marker

# The result of applying one of these primitives to a table is also treated as a table,
# provided that `has_same_rows(table, result)` is true. In the backward pass, each primitive
# is replaced by its transpose, for which `rules.RULES` must have a rule.
TABLE_PRIMITIVES = (
    *COPY_PRIMITIVES,
    *("div", "mul", "neg", "select_n"),
    *("dynamic_slice", "slice", "squeeze"),
)


@dataclasses.dataclass(frozen=True)
class _Table:
    """Marks an array as a table parameter, or as a copy or a multiple of one.

    Attributes:
        array: The array.
        uncast: If `array` was produced by a cast to lower precision, this is the array
            before that cast. Otherwise it is None.
    """

    array: jax.Array
    uncast: jax.Array | None = None


def rewrite_forward(
    forward: Callable[[Any], Any], is_table: Sequence[bool]
) -> Callable[[Any], Any]:
    """Returns a function equivalent to `forward(params)`, with faster table lookups.

    The returned function casts the looked-up rows to lower precision instead of casting the
    entire table. It also selects, for large `embedding_bag` calls, the derivative that is
    faster for sparse gradients. `is_table[i]` is true if leaf `i` of `params` is a table.
    """

    def run_rewritten(params: Any) -> Any:
        leaves, structure = jax.tree.flatten(params)
        tables = {i: leaf for i, leaf in enumerate(leaves) if is_table[i]}
        results: list[Any] = []

        # A jaxpr can only return arrays, but `forward` may also return other objects. So
        # its full result is saved in `results`, and only the traced leaves are returned.
        def trace_forward(tables: dict[int, jax.Array]) -> list[jax.Array]:
            inputs = (tables.get(i, leaf) for i, leaf in enumerate(leaves))
            results.append(forward(jax.tree.unflatten(structure, inputs)))
            return list(filter(is_traced, jax.tree.leaves(results)))

        jaxpr = jax.make_jaxpr(trace_forward)(tables)
        arrays = iter(_evaluate_to_arrays(jaxpr, list(map(_Table, tables.values()))))
        return jax.tree.map(lambda x: next(arrays) if is_traced(x) else x, results[0])

    return run_rewritten


def _evaluate_to_arrays(jaxpr: Any, operands: list[Any]) -> list[Any]:
    return list(
        map(_unwrap_table, jaxprs.evaluate_jaxpr(jaxpr, operands, _evaluate_equation))
    )


def _unwrap_table(value: Any) -> Any:
    return value.array if isinstance(value, _Table) else value


def _evaluate_equation(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    tables = [x for x in operands if isinstance(x, _Table)]
    if not tables:
        return jaxprs.bind_equation(equation, operands)
    table, arrays = tables[0], list(map(_unwrap_table, operands))
    if is_gradient_format_marker(equation) and table is operands[0]:
        _, _, sparse_variant = arrays
        return [sparse_variant]
    if name == "gather" and table.uncast is not None:
        (rows,) = jaxprs.bind_equation(equation, [table.uncast, operands[1]])
        return [rows.astype(table.array.dtype)]
    if name == "jit" and _has_gather(equation):
        return jaxprs.evaluate_jaxpr(params["jaxpr"], operands, _evaluate_equation)
    if jaxprs.is_checkpoint(equation) and _has_gather(equation):
        return jax.checkpoint(
            lambda: _evaluate_to_arrays(params["jaxpr"], operands),
            policy=params["policy"],
            prevent_cse=bool(np.any(params["prevent_cse"])),
        )()
    results = jaxprs.bind_equation(equation, arrays)
    if name == "convert_element_type" and _is_downcast(table.array, results[0]):
        return [_Table(results[0], uncast=table.array)]
    if name in TABLE_PRIMITIVES and len(results) == 1:
        return [_Table(*results)] if has_same_rows(table.array, results[0]) else results
    return results


def _has_gather(call: core.JaxprEqn) -> bool:
    return any(x.primitive.name == "gather" for x in jaxprs.walk_equations(call))


def _is_downcast(operand: jax.Array, result: jax.Array) -> bool:
    # Only a cast to a smaller dtype may be moved after a lookup. A cast to a larger dtype
    # must stay before it, so that the lookup's gradient is summed in the larger dtype.
    are_floats = all(jnp.isdtype(x.dtype, "real floating") for x in (operand, result))
    return are_floats and result.dtype.itemsize < operand.dtype.itemsize
