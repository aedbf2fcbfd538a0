"""Traverses and evaluates jaxprs, for features that inspect or rewrite a function."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

# The import below registers JAX settings, which are part of the cache key of `jit`. If it
# happened lazily during tracing, the traced function would be traced a second time.
from jax.extend import core, source_info_util

# A function that takes an equation and the values of its operands, and returns its results.
Step = Callable[[core.JaxprEqn, list[Any]], Sequence[Any]]


def is_literal(atom: Any) -> bool:
    """Returns whether an operand of an equation is a constant rather than a variable."""
    return isinstance(atom, core.Literal)


def is_checkpoint(equation: core.JaxprEqn) -> bool:
    """Returns whether `equation` is a call of a `jax.checkpoint` function."""
    return equation.primitive is core.primitives.remat_p


def bind_equation(equation: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Applies the primitive of `equation` to `operands`, keeping its source location."""
    primitive, source = equation.primitive, equation.source_info
    name_stack = source_info_util.current_name_stack() + source.name_stack
    context = source_info_util.user_context(source.traceback, name_stack=name_stack)
    with context, equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def evaluate_jaxpr(
    jaxpr: Any, arguments: Sequence[Any], step: Step, constants: Sequence[Any] | None = None
) -> list[Any]:
    """Evaluates `jaxpr`, with `step(equation, operands)` computing each equation.

    `constants` defaults to the constants of a closed jaxpr.
    """
    if constants is None:
        constants = getattr(jaxpr, "consts", ())
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(variables, [*constants, *arguments], strict=True))

    def read_atom(atom: Any) -> Any:
        return atom.val if is_literal(atom) else values[atom]

    for equation in jaxpr.eqns:
        results = step(equation, list(map(read_atom, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read_atom, jaxpr.outvars))


def evaluate_with_selection(
    jaxpr: Any,
    arguments: Sequence[Any],
    select_fn: Callable[[int, Any], Any],
    constants: Sequence[Any] | None = None,
) -> list[Any]:
    """Evaluates `jaxpr`, and replaces each output by `select_fn(output_index, value)`.

    An output is replaced as soon as it is computed, so later equations read the new value.
    This avoids copies when `select_fn` chooses between a new and an old optimizer state. If
    `select_fn` ran after all equations, Adam would compute its update from the new moments
    while the old moments were still needed. XLA could not overwrite them in place.
    """
    output_indices = {var: i for i, var in enumerate(jaxpr.outvars) if not is_literal(var)}
    selected_indices = set()

    def bind_and_select(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        results = list(bind_equation(equation, operands))
        for position, var in enumerate(equation.outvars):
            if var in output_indices:
                results[position] = select_fn(output_indices[var], results[position])
                selected_indices.add(output_indices[var])
        return results

    outputs = evaluate_jaxpr(jaxpr, arguments, bind_and_select, constants)
    # `bind_and_select` does not handle outputs that are inputs, literals or duplicates of
    # another output, so `select_fn` is applied to those here.
    return [x if i in selected_indices else select_fn(i, x) for i, x in enumerate(outputs)]


def walk_equations(equation: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """Yields `equation`, and recursively every equation of the jaxprs in its parameters."""
    yield equation
    for body in core.jaxprs_in_params(equation.params):
        for inner in body.eqns:
            yield from walk_equations(inner)


def find_forwarded_inputs(jaxpr: Any) -> list[int | None]:
    """Returns for each output of `jaxpr` the index of the input that it equals, or None.

    Equations such as `jit`, `checkpoint` and `scan` define a new variable even for a value
    that they return unchanged. Their bodies are searched recursively to detect this case.
    """
    sources: dict[Any, int | None] = {var: i for i, var in enumerate(jaxpr.invars)}

    def find_source(atom: Any) -> int | None:
        return None if is_literal(atom) else sources.get(atom)

    for equation in jaxpr.eqns:
        body = equation.params.get("jaxpr")
        if body is None or len(body.invars) != len(equation.invars):
            continue
        if len(body.outvars) == len(equation.outvars):
            for var, index in zip(
                equation.outvars, find_forwarded_inputs(body), strict=True
            ):
                if (
                    index is not None
                    and equation.invars[index].aval.shape == var.aval.shape
                ):
                    sources[var] = find_source(equation.invars[index])
    return list(map(find_source, jaxpr.outvars))
