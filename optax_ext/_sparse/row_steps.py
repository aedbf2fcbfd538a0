"""Runs an optimizer so that it changes only the rows whose gradient is not zero.

A row is *touched* if its gradient is not zero. For a sparse gradient, the touched rows of
the parameter and of the optimizer state are gathered, updated, and scattered back. For a
dense gradient, all rows are computed, and the results for untouched rows are discarded.

A table is identified by its index among the leaves of the gradients. `state_tables` gives,
for each leaf of the optimizer state, the index of the table it belongs to, or None.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext._gradients.update_collector import UpdateCollector
from optax_ext._gradients.wrapping import InnerUpdate
from optax_ext._rows import chunks
from optax_ext._rows.gather_scatter import (
    broadcast_per_row,
    gather_clipped,
    scatter_add,
    scatter_set,
)
from optax_ext._rows.row_shards import apply_at_rows, get_auto_row_axes, get_row_axes
from optax_ext._rows.sparse_rows import SparseRows, get_rows, is_sparse, set_rows
from optax_ext._rows.uncoalesced import CompactRows
from optax_ext._utils import pytrees, shards
from optax_ext._xla import conditional, hints, jaxprs

# Arrays keyed by their index among the leaves of the gradients or of the state.
_Leaves = dict[int, jax.Array]


@functools.partial(jax.jit, static_argnames="axes")
def _is_row_touched(rows: jax.Array, axes: shards.Axes) -> jax.Array:
    """Returns whether each row of `rows` has a nonzero element.

    `axes` are the manual mesh axes over which the columns of `rows` are sharded.
    """
    # Summing the magnitudes is faster than `(rows != 0).any()` on a CPU: XLA fuses the sum
    # into one pass, whereas `any` first writes its boolean operand to memory.
    magnitudes = jnp.abs(pytrees.upcast_array(jax.lax.stop_gradient(rows)))
    sums = magnitudes.sum(range(1, rows.ndim))
    return jax.lax.psum(sums, axes if rows.ndim > 1 else ()) != 0


def _get_touched_indices(grad: SparseRows, axes: shards.Axes) -> jax.Array:
    """Returns `grad.indices`, with the index of each all-zero row marked as padding.

    The padding index is `grad.height`, which is out of range, so scatters skip those rows.
    """
    values, sources, factors = grad.compact
    is_touched = CompactRows(_is_row_touched(values, axes), sources).to_array()
    if factors is not None:
        is_touched &= factors != 0
    return jnp.where(is_touched, grad.indices, grad.height)


def mask_untouched_rows(
    inner: optax.GradientTransformationExtraArgs,
    table_indices: list[int],
    state_tables: list[int | None],
    axes: shards.Axes,
) -> optax.GradientTransformationExtraArgs:
    """Wraps the optimizer `inner` so that it skips the all-zero rows of dense gradients.

    A skipped row gets an update of zero and keeps its old optimizer state. This applies to
    the gradient leaves whose indices are in `table_indices`. `state_tables` gives, for each
    leaf of the state, the index of the gradient leaf that it belongs to, or None. `axes`
    are the manual mesh axes over which the columns are sharded.
    """

    # `functools.wraps` preserves the signature of `inner.update`, which `InnerUpdate`
    # inspects to decide which extra arguments to pass.
    @functools.wraps(inner.update)
    def update(grads: optax.Updates, state: Any, params: Any, **extra_args: Any) -> Any:
        leaves = jax.tree.leaves(grads)
        is_touched = {i: _is_row_touched(leaves[i], axes) for i in table_indices}
        # `fallbacks` has one pair for each leaf of `(updates, new_state)`: the index of the
        # gradient leaf that it belongs to, and the value to use in rows whose gradient is
        # zero. That value is 0 for an update, and the old value for a state leaf.
        fallbacks = [
            *((index, 0) for index in range(len(leaves))),
            *zip(state_tables, jax.tree.leaves(state), strict=True),
        ]

        def select_rows(output_index: int, output: jax.Array) -> jax.Array:
            table, fallback = fallbacks[output_index]
            if table not in is_touched:
                return output
            mask = broadcast_per_row(is_touched[table], output)
            return jnp.where(mask, output, jnp.asarray(fallback, output.dtype))

        jaxpr, output_shapes = jax.make_jaxpr(
            lambda: inner.update(grads, state, params, **extra_args), return_shape=True
        )()
        outputs = jaxprs.evaluate_with_selection(jaxpr, [], select_rows)
        return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def run_dense_step(
    call: InnerUpdate, grads: optax.Updates, state: Any
) -> tuple[optax.Updates, optax.OptState]:
    """Runs the optimizer `call` on dense `grads`, and returns the updates and new state.

    The updates are cast to the dtypes of `grads`, and the new state to those of `state`.
    """

    def run_inner(carry: tuple[list[jax.Array], Any]) -> tuple[list[jax.Array], Any]:
        updates, new_state = call(pytrees.replace_inexact_leaves(grads, carry[0]), carry[1])
        return pytrees.get_inexact_leaves(updates), new_state

    carry = pytrees.get_inexact_leaves(grads), state
    leaves, new_state = conditional.run_step(run_inner, carry)
    return pytrees.replace_inexact_leaves(grads, leaves), new_state


def run_sparse_step(
    call: InnerUpdate,
    grads: optax.Updates,
    state: Any,
    state_tables: list[int | None],
    axes: shards.Axes,
    collector: UpdateCollector | None,
) -> tuple[optax.Updates, optax.OptState]:
    """Runs the optimizer `call` on `grads`, and returns the updates and the new state.

    For each `SparseRows` in `grads`, only the nonzero rows are processed. Dense leaves are
    processed in full. `state_tables` gives, for each leaf of `state`, the index of the leaf
    of `grads` that it belongs to, or None.

    If `collector` is not None, the sparse updates are also added to their parameters while
    the rows are still in the cache, and the new parameters are recorded in `collector`.
    """
    step = _SparseStep(call, grads, state, state_tables, axes, collector is not None)
    tables, others = step.update_tables()
    sparse_updates = {
        table: step.sparse_grads[table].with_rows(rows)
        for table, rows in tables.update_rows.items()
    }
    if collector is not None:
        paths = [path for path, _ in jax.tree.leaves_with_path(grads)]
        for table, new_param in tables.params.items():
            collector.record_param(
                paths[table], step.params[table], sparse_updates[table], new_param
            )
    return (
        pytrees.replace_leaves_at(grads, others.updates | sparse_updates),
        pytrees.replace_leaves_at(state, tables.state | others.state),
    )


class _TableOutputs(NamedTuple):
    """The outputs of an optimizer step that belong to parameters with sparse gradients.

    Each field is a dict keyed by leaf index: in the optimizer state for `state`, and in the
    gradients for the other two.

    Attributes:
        update_rows: The rows of the update for each sparse gradient.
        state: The leaves of the optimizer state that have one row for each row of such a
            parameter.
        params: The parameters with their sparse updates already added. It is empty unless
            `run_sparse_step` was given a `collector`.
    """

    update_rows: _Leaves
    state: _Leaves
    params: _Leaves


class _OtherOutputs(NamedTuple):
    """The outputs of an optimizer step that do not belong to a sparse gradient.

    `updates` holds the updates for dense gradients. `state` holds their optimizer state,
    and shared state such as step counts. Both are keyed by leaf index.
    """

    updates: _Leaves
    state: _Leaves


class _SparseStep:
    """One optimizer step on sparse gradients, for all rows at once or in chunks of rows."""

    def __init__(
        self,
        call: InnerUpdate,
        grads: optax.Updates,
        state: Any,
        state_tables: list[Any],
        axes: shards.Axes,
        should_apply_updates: bool,
    ) -> None:
        self.call, self.grads, self.state = call, grads, state
        self.state_tables = state_tables
        structure: Any = jax.tree.structure(grads)
        self.structure = structure
        self.sparse_grads: dict[int, SparseRows] = {
            table: grad
            for table, grad in enumerate(jax.tree.leaves(grads))
            if is_sparse(grad)
        }
        self.params = [] if call.params is None else structure.flatten_up_to(call.params)
        self.touched_indices = {
            table: _get_touched_indices(grad, axes)
            for table, grad in self.sparse_grads.items()
        }
        table_state = {
            index: leaf
            for index, leaf in enumerate(jax.tree.leaves(state))
            if state_tables[index] in self.sparse_grads
        }
        updated_params = {
            table: self.params[table]
            for table, grad in self.sparse_grads.items()
            if should_apply_updates
            and self.params
            and self.params[table].dtype == grad.dtype
        }
        self.initial_tables = _TableOutputs({}, table_state, updated_params)

    def update_tables(self) -> tuple[_TableOutputs, _OtherOutputs]:
        """Runs the optimizer, in a loop over chunks of rows if that is faster.

        Returns the outputs that belong to sparse gradients, and all other outputs.
        """
        grads = self.sparse_grads.values()
        if any(map(_is_row_sharded, grads)):
            return self._update_all_rows()
        spans = [
            chunks.Span.from_rows(
                grad.compact, 0, chunks.count_used_rows(grad.indices, grad.height)
            )
            for grad in grads
        ]
        written_arrays = [grad.compact for grad in grads], self.initial_tables.state
        update_in_chunks = functools.partial(self._update_in_chunks, spans)
        return chunks.dispatch_chunked(
            update_in_chunks, self._update_all_rows, spans, written_arrays
        )

    def _update_all_rows(self) -> tuple[_TableOutputs, _OtherOutputs]:
        grad_rows = {table: grad.rows for table, grad in self.sparse_grads.items()}
        return self._update_rows(self.touched_indices, grad_rows, self.initial_tables)

    def _update_rows(
        self, indices: _Leaves, grad_rows: _Leaves, tables: _TableOutputs
    ) -> tuple[_TableOutputs, _OtherOutputs]:
        """Runs the optimizer on the rows at `indices` of each table with a sparse gradient.

        `indices` and `grad_rows` map a gradient's leaf index to row indices and to the
        gradient of those rows. The matching rows of the state and the parameters are
        gathered, and the new rows are scattered back into the arrays of `tables`. Returns
        those arrays with the update rows, and separately all other outputs.
        """

        def gather_rows(table: int, array: jax.Array) -> jax.Array:
            return get_rows(self.sparse_grads[table], array, indices[table])

        state_rows = {
            index: gather_rows(self.state_tables[index], leaf)
            for index, leaf in tables.state.items()
        }
        params = None
        if self.params:
            params = self.structure.unflatten(
                gather_rows(i, tables.params.get(i, param)) if i in indices else param
                for i, param in enumerate(self.params)
            )
        outputs = run_dense_step(
            self.call._replace(params=params),
            pytrees.replace_leaves_at(self.grads, grad_rows),
            pytrees.replace_leaves_at(self.state, state_rows),
        )
        updates, new_state = (dict(enumerate(jax.tree.leaves(tree))) for tree in outputs)

        results = _TableOutputs({}, {}, {})
        for table, grad in self.sparse_grads.items():
            is_valid = broadcast_per_row(indices[table] < grad.height, updates[table])
            results.update_rows[table] = jnp.where(is_valid, updates.pop(table), 0)
        for index, leaf in tables.state.items():
            table, old_rows = self.state_tables[index], state_rows[index]
            # `write_indices` equals `indices[table]`, but has a data dependency on
            # `old_rows`. XLA then reads `leaf` before it writes to it, and so can update it
            # without a copy.
            is_sharded = _is_row_sharded(self.sparse_grads[table])
            write_indices = hints.add_dependency(
                old_rows if is_sharded else old_rows[0], indices[table]
            )
            results.state[index] = set_rows(
                self.sparse_grads[table], leaf, new_state.pop(index), write_indices
            )
        for table, param in tables.params.items():
            grad, rows = self.sparse_grads[table], results.update_rows[table]
            results.params[table] = apply_at_rows(
                scatter_add,
                grad.depth,
                param,
                indices[table],
                rows,
                sharding=grad.table.sharding,
            )
        dense_updates = {i: x for i, x in updates.items() if pytrees.is_inexact(x)}
        return results, _OtherOutputs(dense_updates, new_state)

    def _update_in_chunks(
        self, spans: list[chunks.Span]
    ) -> tuple[_TableOutputs, _OtherOutputs]:
        update_rows = {
            table: grad.rows if self._is_in_place(table) else jnp.zeros_like(grad.rows)
            for table, grad in self.sparse_grads.items()
        }
        tables = self.initial_tables._replace(update_rows=update_rows)
        # Dense gradients and shared state, such as step counts, must be updated only once,
        # not once per chunk. This extra call, on a single row of each table, computes those
        # results (`others`). Each iteration of the loop below starts from the old shared
        # state, and keeps only the results for the sparse gradients.
        _, others = self._update_chunk([span.get_positions(1) for span in spans], tables)
        tables = chunks.iterate_chunks(
            lambda positions, tables: self._update_chunk(positions, tables)[0],
            spans,
            tables,
        )
        return tables, others

    def _update_chunk(
        self, chunk_positions: list[jax.Array], tables: _TableOutputs
    ) -> tuple[_TableOutputs, _OtherOutputs]:
        """Runs the optimizer on one chunk of the rows of each sparse gradient.

        `chunk_positions` has one array of positions in `grad.indices` for each sparse
        gradient `grad`. Returns `tables` with the results for those rows written to it, and
        the optimizer's outputs that belong to no sparse gradient.
        """
        positions = dict(zip(self.sparse_grads, chunk_positions, strict=True))
        indices, grad_rows = {}, {}
        for table, grad in self.sparse_grads.items():
            indices[table] = jnp.where(
                positions[table] < len(grad.indices),
                gather_clipped(self.touched_indices[table], positions[table]),
                grad.height,
            )
            if self._is_in_place(table):
                grad_rows[table] = gather_clipped(
                    tables.update_rows[table], positions[table]
                )
            else:
                grad_rows[table] = grad.compact.gather_unmasked(positions[table])
        results, others = self._update_rows(indices, grad_rows, tables)
        update_rows = {
            table: scatter_set(tables.update_rows[table], positions[table], rows)
            for table, rows in results.update_rows.items()
        }
        return results._replace(update_rows=update_rows), others

    def _is_in_place(self, table: int) -> bool:
        """Returns whether a sparse gradient's buffer is reused to store its updates.

        `table` is the leaf index of the gradient. Reusing the buffer saves memory, but
        requires that the gradient stores every row explicitly (`sources` is None). The
        buffer is not reused if this step also adds the updates to the parameter, because
        XLA can then avoid storing the updates at all.
        """
        is_expanded = self.sparse_grads[table].compact.sources is None
        return is_expanded and table not in self.initial_tables.params


def _is_row_sharded(grad: SparseRows) -> bool:
    """Returns whether the rows of the sparse gradient `grad` are sharded across devices."""
    return bool(get_row_axes(grad.indices) or get_auto_row_axes(grad.table.sharding))
