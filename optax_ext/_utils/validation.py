"""Validates arguments. Each check raises a ValueError that names the argument `name`.

Concrete numbers are checked and returned as Python numbers. For a traced value, such as one
that `optax.inject_hyperparams` passes under `jit`, only the shape is checked.
"""

import contextlib
import difflib
import math
import numbers
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._utils.states import RESERVED_NAMES

Scalar = float | jax.Array

# Every integer up to this magnitude is exactly representable as a Python float.
_MAX_INTEGER = 2**53


def is_traced(value: object) -> bool:
    """Returns whether `value` is a tracer, as under `jit`, `grad` or `vmap`."""
    return isinstance(value, jax.core.Tracer)


def check_number(
    name: str,
    value: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    finite: bool = True,
) -> Any:
    """Returns `value` as a float, after checking that it is within the bounds."""
    if is_traced(value):
        return check_scalar(name, value)
    limits: dict[str, Any] = {
        "at least": (at_least, operator.ge),
        "above": (above, operator.gt),
        "at most": (at_most, operator.le),
        "below": (below, operator.lt),
    }
    bounds = {word: pair for word, pair in limits.items() if pair[0] is not None}
    real = _to_python_number(value)
    if (
        real is None
        or (finite and abs(real) == math.inf)
        or not all(compare(real, bound) for bound, compare in bounds.values())
    ):
        expected = "a finite number" if finite else "a number"
        conditions = " and".join(f" {word} {bound}" for word, (bound, _) in bounds.items())
        raise ValueError(f"{name} must be {expected}{conditions}, got {value!r}.")
    return float(real)


def check_integer(
    name: str, value: Any, *, at_least: int | None = None, static: bool = False
) -> Any:
    """Returns `value` as an int, after checking that it is at least `at_least`.

    A float that differs from an integer only by rounding, such as `0.07 * 100`, is
    accepted. If `static` is true, a traced value is an error.
    """
    if is_traced(value):
        if static:
            raise ValueError(
                f"{name} cannot be traced, got {value!r}. Make it a static argument of "
                "jax.jit or optax.inject_hyperparams."
            )
        return check_scalar(name, value)
    real = _to_python_number(value)
    lowest = -_MAX_INTEGER if at_least is None else at_least
    if real is None or not lowest <= real <= _MAX_INTEGER or not _is_nearly_integer(real):
        start = "-2^53" if at_least is None else at_least
        raise ValueError(
            f"{name} must be a whole number from {start} to 2^53, got {value!r}."
        )
    return round(real)


def check_scalar(name: str, value: Any, dtype: Any = None) -> jax.Array:
    """Returns the concrete or traced `value` as an array, and checks that it is 0-d."""
    array = jnp.asarray(value, dtype)
    if array.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {array.shape}.")
    return array


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}.")


def check_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise ValueError(f"{name} must be a function, got {value!r}.")


def check_float_dtype(name: str, value: Any) -> np.dtype:
    """Returns `value` as a canonical dtype, after checking that it is floating point."""
    try:
        if jnp.issubdtype(value, jnp.floating):
            return jax.dtypes.canonicalize_dtype(value)
    except TypeError:
        pass
    raise ValueError(f"{name} must be a floating-point type, got {value!r}.")


def check_state_name(name: object) -> None:
    """Checks that a transformation's `name` is a non-empty, non-reserved string."""
    if not isinstance(name, str) or not name or name in RESERVED_NAMES:
        raise ValueError(
            f"name must be a non-empty string other than {RESERVED_NAMES}, got {name!r}."
        )


def check_not_factory(name: str, value: Any, expected_type: type) -> None:
    """Raises ValueError if `value` is a function that returns `expected_type`.

    This detects a user who passes `spike_threshold` instead of calling `spike_threshold()`.
    """
    if getattr(value, "__annotations__", {}).get("return") is expected_type:
        raise ValueError(
            f"{name} must be a {expected_type.__name__}, not a function that creates one: "
            f"write {value.__name__}(), with any arguments."
        )


def check_keyword_spelling(
    name: str, actual: Collection[str], expected: Collection[str]
) -> None:
    """Checks that no `actual` keyword is a misspelling of an `expected` one.

    Optax ignores unknown keyword arguments, so a misspelling would otherwise be silent.
    """
    for argument in set(expected).difference(actual):
        # The first letters must match, so that `height` is not taken for `weight`.
        candidates = [other for other in actual if other[0].lower() == argument[0]]
        for other in difflib.get_close_matches(argument, candidates, cutoff=0.8):
            raise ValueError(
                f"{name!r} got {other}=, but its argument is {argument}=. Rename it."
            )


def evaluate_at_step(
    name: str, function: Callable[[jax.Array], Any], step: jax.Array
) -> Any:
    """Calls a user's `function(step)`, and explains the error if it cannot be traced."""
    try:
        return function(step)
    except jax.errors.ConcretizationTypeError as error:
        raise ValueError(
            f"{name} needs a concrete step count, but under jit it is traced. Write "
            "(a) & (b) for `a and b`, (a) | (b) for `a or b`, (a <= step) & (step < b) for "
            "`a <= step < b`, and jnp.where(c, a, b) for `a if c else b`."
        ) from error


def check_no_truncation(name: str, old: Any, new: Any) -> None:
    """Checks that casting the `new` state to the dtypes of `old` truncates no value."""
    for leaves in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=False):
        old_index, new_index = map(_get_category_index, leaves)
        if old_index < new_index:
            _, old_category, _ = _DTYPE_CATEGORIES[old_index]
            _, new_category, example = _DTYPE_CATEGORIES[new_index]
            raise ValueError(
                f"{name} turned {old_category} in its state into {new_category}. A state "
                f"keeps its dtypes, so have init return {new_category}, such as {example}."
            )


# For each category of dtype: its abstract type, its name in error messages, and an example
# value. Each category can represent the values of all earlier ones.
_DTYPE_CATEGORIES = [
    (jnp.bool_, "a boolean", False),
    (jnp.integer, "an integer", 0),
    (jnp.floating, "a float", 0.0),
    (jnp.complexfloating, "a complex number", 0j),
]


def _get_category_index(leaf: Any) -> int:
    """Returns the index of the dtype of `leaf` in `_DTYPE_CATEGORIES`, or else 0."""
    for index, (category, _, _) in enumerate(_DTYPE_CATEGORIES):
        if jnp.issubdtype(jax.typeof(leaf).dtype, category):
            return index
    return 0


def require_params(name: str, params: Any) -> None:
    if params is None:
        raise ValueError(f"{name} needs the parameters: call update(grads, state, params).")


def check_state_type(name: str, state: Any, state_type: type, advice: str = "") -> None:
    """Checks that `state` is a `state_type`. `advice` is appended to the error message."""
    if not isinstance(state, state_type):
        raise ValueError(
            f"{name} needs the state that its own init returned, got "
            f"{type(state).__name__}. The order of arguments is update(grads, state, "
            f"params). {advice}".strip()
        )


def check_unbatched(name: str, count: Any) -> None:
    """Checks that `count`, a scalar counter in a state, has no batch axes."""
    if shape := np.shape(count):
        raise ValueError(
            f"The state of {name!r} has leading axes {shape}, as from vmap or pmap. Pass "
            "one run at a time: jax.tree.map(lambda x: x[0], state)."
        )


def _is_nearly_integer(real: float) -> bool:
    return abs(real - round(real)) <= min(4 * math.ulp(real), 1e-3)


def _to_python_number(value: Any) -> Any:
    """Returns a real scalar as a Python number, and None for NaN or any other value."""
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.ndim == 0:
        value = jax.device_get(value).item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    try:
        return None if math.isnan(value) else value
    except OverflowError:  # The value is an int that is too large for a float.
        return None


@contextlib.contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Re-raises a ModuleNotFoundError with advice to install `optax-ext[extra]`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This module needs {error.name}: install optax-ext[{extra}].", name=error.name
        ) from error
