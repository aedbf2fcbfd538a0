"""Evaluates the jaxpr of a backward pass without computing dense gradients for tables."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from optax_ext._rows import row_shards
from optax_ext._rows.split_sums import MAX_BACKWARD_ADDENDS
from optax_ext._rows.uncoalesced import UncoalescedRows
from optax_ext._sparse.interpreter.deferred import (
    Addend,
    Addends,
    DeferredArray,
    is_deferred,
    to_dense,
)
from optax_ext._sparse.interpreter.patterns import Producers, has_contiguous_shards
from optax_ext._sparse.interpreter.rules import LOOKUP_RULES, RULES, has_same_rows
from optax_ext._utils.pytrees import upcast_array
from optax_ext._xla import hints, jaxprs


def evaluate_backward(
    jaxpr: Any,
    arguments: Sequence[Any],
    is_table: Sequence[bool],
    producers: Producers | None = None,
) -> list[Any]:
    """Evaluates the backward pass `jaxpr` on `arguments`, and returns its outputs.

    `is_table` has one flag for each output. An output whose flag is true may be returned as
    a `DeferredArray`, from which a sparse gradient can be computed. `producers` records how
    intermediate arrays were computed, and is shared with recursive calls.
    """
    producers = Producers() if producers is None else producers
    gradient_variables = _find_gradient_variables(jaxpr, is_table)

    def evaluate_equation(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        name = equation.primitive.name
        is_gradient = [var in gradient_variables for var in equation.outvars]
        if _is_call(equation) and _should_inline(
            equation, operands, is_gradient, producers
        ):
            body, operands = (
                equation.params["jaxpr"],
                _add_remat_barrier(equation, operands),
            )
            return evaluate_backward(body, operands, is_gradient, producers)
        if name == "scan" and any(is_gradient) and _has_lookup(equation):
            return _Scan(equation, operands, is_gradient).evaluate()
        has_rule = name in RULES and is_gradient == [True]
        if not has_rule or (addends := RULES[name](equation, operands, producers)) is None:
            return producers.bind_equation(equation, list(map(to_dense, operands)))
        dense_fn = functools.partial(_compute_dense_result, equation, addends)
        result = DeferredArray.create(equation.outvars[0].aval, addends, dense_fn, operands)
        sharding = _infer_row_sharding(equation, operands)
        return [dataclasses.replace(result, row_sharding=sharding)]

    return jaxprs.evaluate_jaxpr(jaxpr, arguments, evaluate_equation)


def _find_gradient_variables(jaxpr: Any, is_table: Sequence[bool]) -> set[Any]:
    """Returns the variables of `jaxpr` that are intermediate gradients of a table.

    `is_table` marks the outputs of `jaxpr` that are gradients of tables. Starting from
    those outputs, this function follows the data flow backward through calls, `scan`
    carries and the primitives in `RULES`. The caller keeps only the returned variables in
    sparse form, because no other variable can make a table's gradient sparse.
    """

    def select_variables(atoms: Sequence[Any], mask: Sequence[bool]) -> set[Any]:
        pairs = zip(atoms, mask, strict=True)
        return {atom for atom, is_set in pairs if is_set and not jaxprs.is_literal(atom)}

    variables = select_variables(jaxpr.outvars, is_table)
    for equation in reversed(jaxpr.eqns):
        is_gradient = [var in variables for var in equation.outvars]
        if not any(is_gradient):
            continue
        name, inputs = equation.primitive.name, equation.invars
        if _is_call(equation):
            body = equation.params["jaxpr"]
            inner = _find_gradient_variables(body, is_gradient)
            variables |= select_variables(inputs, [var in inner for var in body.invars])
        elif name == "scan":
            carry = _locate_carry(equation)
            variables |= select_variables(inputs[carry], is_gradient[: len(inputs[carry])])
        elif name in RULES:
            # Follow only the first operand of a scatter-add. Its `updates` operand holds
            # looked-up rows, and is not a table's gradient even if it has the same shape.
            inputs = inputs[:1] if name == "scatter-add" else inputs
            aval = equation.outvars[0].aval
            variables |= select_variables(
                inputs, [has_same_rows(aval, x.aval) for x in inputs]
            )
    return variables


def _infer_row_sharding(equation: Any, operands: list[Any]) -> Any:
    """Returns how the rows of the result of `equation` are sharded over automatic axes.

    A `sharding_constraint` equation specifies that itself. Otherwise the result inherits
    the `row_sharding` of a `DeferredArray` operand of the same shape. Returns None if
    neither applies.
    """
    aval = equation.outvars[0].aval
    if equation.primitive.name == "sharding_constraint":
        sharding = equation.params["sharding"]
        axes = row_shards.get_auto_row_axes(sharding)
        if axes and aval.shape[0] % row_shards.count_row_shards(sharding) == 0:
            return jax.NamedSharding(sharding.mesh.abstract_mesh, jax.P(axes))
    arrays = (x for x in operands if is_deferred(x) and x.aval.shape == aval.shape)
    return next((x.row_sharding for x in arrays if x.row_sharding is not None), None)


def _compute_dense_result(equation: core.JaxprEqn, addends: Addends, *operands: Any) -> Any:
    """Executes `equation` on dense `operands`, and returns its dense result.

    `addends` is the sparse form of the same result. If `equation` is a scatter-add, the
    last addend holds the rows that it adds.
    """
    if equation.primitive.name == "scatter-add":
        addend = list(addends)[-1]
        if addend.size > MAX_BACKWARD_ADDENDS:
            # Unlike the scatter-add in `equation`, `add_to` computes partial sums for very
            # frequent indices, which limits rounding error.
            with equation.ctx.manager:
                return addend.get_rows().add_to(operands[0])
    return jaxprs.bind_equation(equation, operands)[0]


def _is_call(equation: core.JaxprEqn) -> bool:
    return equation.primitive.name == "jit" or jaxprs.is_checkpoint(equation)


def _has_lookup(equation: core.JaxprEqn) -> bool:
    """Returns whether `equation` or a nested jaxpr has a primitive in `LOOKUP_RULES`.

    Those primitives compute the gradient of a table lookup such as `table[ids]`.
    """
    return any(x.primitive.name in LOOKUP_RULES for x in jaxprs.walk_equations(equation))


def _should_inline(
    call: Any, operands: list[Any], is_gradient: list[bool], producers: Producers
) -> bool:
    """Returns whether to interpret the body of `call`, a `jit` or checkpoint equation.

    Otherwise `call` is executed as a whole, and its results are dense. `is_gradient` marks
    the outputs of `call` that are gradients of tables.
    """
    if any(is_gradient) and (any(map(is_deferred, operands)) or _has_lookup(call)):
        return True
    # The backward pass of a weighted `embedding_bag` copies each bag's cotangent for every
    # index, and multiplies the copies by the weights inside a checkpoint. Inlining that
    # checkpoint lets `producers` record the multiplication, so that the gradient can store
    # one row for each bag and one factor for each index instead of all the copies.
    output_shapes = {var.aval.shape for var in call.outvars}
    return jaxprs.is_checkpoint(call) and any(
        producers.has_repeated_rows(x) and x.shape in output_shapes for x in operands
    )


def _add_remat_barrier(call: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    """Applies an optimization barrier to `operands` if `call` has `prevent_cse` set.

    `call` is about to be inlined, which drops the barrier that `jax.checkpoint` would add.
    Without a barrier, XLA would keep the values of the forward pass in memory instead of
    recomputing them.
    """
    if not call.params.get("prevent_cse"):
        return operands
    arrays = iter(hints.add_barrier([x for x in operands if isinstance(x, jax.Array)]))
    return [next(arrays) if isinstance(x, jax.Array) else x for x in operands]


def _locate_carry(scan: Any) -> slice:
    """Returns the slice of the operands of the equation `scan` that holds its carry."""
    # The keys of `scan.params` differ between JAX versions, so the carry is located by
    # rank. Scanned inputs and stacked outputs have one more axis outside the body than
    # inside it, whereas constants and the carry have the same rank in both.
    body = scan.params["jaxpr"]
    outputs = zip(scan.outvars, body.out_avals, strict=True)
    carry_count = sum(outer.aval.ndim == inner.ndim for outer, inner in outputs)
    inputs = zip(scan.invars, body.in_avals, strict=True)
    end = sum(outer.aval.ndim == inner.ndim for outer, inner in inputs)
    return slice(end - carry_count, end)


class _NotSparseError(Exception):
    """Raised if an output of a `scan` must be dense. `args[0]` is that output's index."""


class _Scan:
    """Evaluates a `scan` in a backward pass, keeping the gradients of tables sparse.

    Instead of building a dense gradient, each iteration outputs its rows and their indices.
    This applies to two kinds of `scan` results. The first is a carry to which the body only
    adds rows, which is the gradient of a table that every iteration looks up. The second is
    a stacked output, which is the gradient of a `[tables, rows, width]` array if each
    iteration looks up one of those tables.

    The methods identify a result by its index among the outputs of the `scan` equation. The
    carry outputs come first.
    """

    def __init__(self, equation: Any, operands: list[Any], is_gradient: list[bool]) -> None:
        self._equation, self._is_gradient = equation, is_gradient
        self._body, self._length = equation.params["jaxpr"], equation.params["length"]
        self._carry_slice = carry = _locate_carry(equation)
        self._constants = list(map(to_dense, operands[: carry.start]))
        self._initial_carry = operands[carry]
        self._scanned_inputs = list(map(to_dense, operands[carry.stop :]))

    def evaluate(self) -> list[Any]:
        """Runs the loop, and returns the results of the equation."""
        increments = self._find_increments()
        # A result stays sparse only if all iterations together produce fewer rows than its
        # dense form has. Otherwise the loop computes it as a dense array.
        sparse_outputs = {
            i
            for i, increment in increments.items()
            if self._length * increment.sparse_size < self._count_rows(i, increment)
        }

        def run_body(carry: dict[int, Any], inputs: list[Any]) -> Any:
            results = self._evaluate_body(sparse_outputs, carry, inputs)
            carry = {i: results.pop(i) for i in carry}
            return carry, {
                i: x.to_rows() if i in sparse_outputs else x for i, x in results.items()
            }

        initial = enumerate(self._initial_carry)
        carry = {i: to_dense(x) for i, x in initial if i not in sparse_outputs}
        options = {
            key: self._equation.params[key] for key in ("length", "reverse", "unroll")
        }
        with self._equation.ctx.manager:
            carry, outputs = lax.scan(run_body, carry, self._scanned_inputs, **options)
            return [
                self._defer_result(i, x, increments[i]) if i in increments else x
                for i, x in sorted((carry | outputs).items())
            ]

    def _is_carry(self, index: int) -> bool:
        return index < len(self._initial_carry)

    def _find_increments(self) -> dict[int, DeferredArray]:
        """Finds the `scan` results that can be sparse, and what one iteration adds to each.

        Returns a dict from a result's index to that per-iteration increment. The loop body
        is only traced with `jax.eval_shape`, so callers may use the sizes of the increments
        but not their values. If tracing shows that a candidate result must be dense, it is
        removed from the candidates, and the body is traced again.
        """
        candidates = {
            i
            for i, var in enumerate(self._equation.outvars)
            if self._is_gradient[i]
            and (
                is_deferred(self._initial_carry[i])
                if self._is_carry(i)
                else var.aval.ndim == 3
            )
        }
        increments: dict[int, DeferredArray] = {}

        def trace_body(*arguments: Any) -> None:
            carry = dict(enumerate(arguments[self._carry_slice]))
            inputs = arguments[self._carry_slice.stop :]
            results = self._evaluate_body(candidates, carry, inputs)
            increments.update({i: results[i] for i in candidates})
            for increment in increments.values():
                increment.to_rows()  # This raises if the rows depend on a sparse carry.

        while candidates:
            try:
                with self._equation.ctx.manager:
                    # The new `partial` object prevents JAX from reusing an earlier trace.
                    jax.eval_shape(functools.partial(trace_body), *self._body.in_avals)
                break
            except _NotSparseError as error:
                candidates -= set(error.args)
                increments.clear()
        return increments

    def _evaluate_body(
        self, sparse_outputs: Collection[int], carry: dict[int, Any], inputs: Any
    ) -> dict[int, Any]:
        """Evaluates one iteration of the `scan` body, and returns its results by index.

        `sparse_outputs` holds the indices of the results to keep sparse, and `carry` maps
        the index of every other carry to its value. Each sparse result is a `DeferredArray`
        of only the rows that this iteration adds. All other results are dense arrays.
        Raises `_NotSparseError` if one of `sparse_outputs` cannot be sparse.
        """
        placeholders = {
            i: self._create_placeholder(i) for i in sparse_outputs if self._is_carry(i)
        }
        full_carry = [x for _, x in sorted((carry | placeholders).items())]
        arguments = [*self._constants, *full_carry, *inputs]
        results = dict(
            enumerate(evaluate_backward(self._body, arguments, self._is_gradient))
        )
        for i in sparse_outputs:
            # A carry can be sparse only if the body computes `old_carry + new_rows`. So the
            # placeholder for the old carry must occur exactly once in `result.addends`, and
            # removing it leaves the new rows.
            old_addends = placeholders[i].addends if self._is_carry(i) else Addends()
            result = results[i]
            if not is_deferred(result) or any(result.addends[x] != 1 for x in old_addends):
                raise _NotSparseError(i)
            results[i] = result = dataclasses.replace(
                result, addends=result.addends - old_addends
            )
            if self._is_carry(i):
                initial = self._initial_carry[i]
                is_compatible = (
                    not initial.addends or initial.index_ndim == result.index_ndim
                )
            else:
                is_compatible = has_contiguous_shards(self._equation.outvars[i].aval, 2)
            if not result.has_lookup or not is_compatible:
                raise _NotSparseError(i)
        return {i: x if i in sparse_outputs else to_dense(x) for i, x in results.items()}

    def _create_placeholder(self, index: int) -> DeferredArray:
        """Returns a `DeferredArray` that represents the incoming value of carry `index`.

        The loop body may add rows to it. Any attempt to compute its value raises
        `_NotSparseError`, because a carry that the body reads cannot be sparse.
        """

        def raise_not_sparse() -> Any:
            raise _NotSparseError(index)

        addends = Addends([Addend(raise_not_sparse, 0, None, is_lookup=False)])
        return DeferredArray(self._initial_carry[index].aval, addends, (raise_not_sparse,))

    def _count_rows(self, index: int, increment: DeferredArray) -> int:
        """Returns the number of rows in the dense form of result `index` of the `scan`.

        `increment` is one iteration's contribution. A carry has as many rows as
        `increment`, and a stacked output has that many for each iteration.
        """
        return increment.row_count * (1 if self._is_carry(index) else self._length)

    def _defer_result(
        self, index: int, value: Any, increment: DeferredArray
    ) -> DeferredArray:
        """Returns result `index` of the `scan` as a `DeferredArray`.

        `value` is what the rewritten loop produced: either a dense array, or
        `UncoalescedRows` with a leading axis of iterations. `increment` describes one
        iteration's contribution.
        """
        aval, row_count = (
            self._equation.outvars[index].aval,
            self._count_rows(index, increment),
        )
        if not isinstance(value, UncoalescedRows):
            index_ndim = aval.ndim - increment.aval.ndim + increment.index_ndim
            addends = increment.derive_addends(
                lambda: UncoalescedRows.from_dense(upcast_array(value), index_ndim),
                row_count,
            )
            return DeferredArray.create(aval, addends, lambda: value)
        if self._is_carry(index):
            initial = self._initial_carry[index]
        else:
            initial = DeferredArray.create(aval, Addends(), lambda: jnp.zeros_like(aval))
            offsets = (
                jnp.arange(self._length, dtype=jnp.int32)[:, None] * increment.row_count
            )
            value = value.shift_indices(offsets, increment.row_count, row_count)
        gradient = value.flatten_stack()

        def compute_dense(initial: jax.Array) -> jax.Array:
            return gradient.add_to(upcast_array(initial)).astype(aval.dtype)

        addends = initial.addends + increment.derive_addends(
            lambda: gradient, gradient.rows.size
        )
        return DeferredArray.create(aval, addends, compute_dense, [initial])
