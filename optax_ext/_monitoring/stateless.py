"""Determines what a stateless transformation in an optimizer does, by running it.

`optax.identity`, `optax.scale`, `optax.clip_by_global_norm` and `optax.add_decayed_weights`
all have the same empty state. Some of them are correct in a position where others give a
wrong result, so the state alone cannot decide whether to raise an error.

Optax has no API that lists the members of a chain. This module reads them from the closures
of optax's `update` functions. If a member cannot be found or run, `measure_behavior`
returns None. The tests fail if a release of optax changes those closures.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._monitoring.stages import Link, Stage, is_chain

UpdateFn = Callable[..., Any]

_SMALL_UPDATES = np.array([[1, -2], [3, 5]], np.float32) * 2.0**-20
_LARGE_FACTOR = 2.0**60


class Behavior(NamedTuple):
    """What a stateless transformation did to sample updates.

    Attributes:
        preserves_zeros: Zero updates stayed zero.
        commutes_with_scaling: Multiplying the input updates by a large factor multiplied
            the output by the same factor.
        preserves_small_updates: Small updates were returned unchanged.
        returns_zeros: All results were zero, as for frozen parameters.
    """

    preserves_zeros: bool
    commutes_with_scaling: bool
    preserves_small_updates: bool
    returns_zeros: bool

    @property
    def is_learning_rate(self) -> bool:
        """Whether the transformation multiplies updates by a constant other than 0 or 1."""
        is_trivial = self.preserves_small_updates or self.returns_zeros
        return self.commutes_with_scaling and not is_trivial


def measure_behavior(tx: optax.GradientTransformation, stage: Stage) -> Behavior | None:
    """Runs one stateless transformation on sample updates, and returns what it did.

    `stage` identifies the transformation within the optimizer `tx`. The result is None if
    the transformation cannot be found or raises an exception.
    """

    def run_update(update: UpdateFn, factor: float) -> np.ndarray:
        updates, params = _SMALL_UPDATES * np.float32(factor), np.ones_like(_SMALL_UPDATES)
        result, _ = update(jnp.asarray(updates), stage.state, jnp.asarray(params))
        return np.asarray(result, np.float64)

    try:
        with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
            update = _find_update_fn(tx.update, stage.path)
            zero, small, large = (run_update(update, x) for x in (0, 1, _LARGE_FACTOR))
    except Exception:
        # A user-defined transformation can fail on the sample arrays, because it may need
        # the real parameter tree, a mesh axis or a traced value. Its behavior is then
        # unknown.
        return None
    preserves_zeros = not zero.any()
    return Behavior(
        preserves_zeros,
        preserves_zeros and np.allclose(large, small * _LARGE_FACTOR, rtol=1e-2, atol=0),
        preserves_zeros and np.array_equal(small, _SMALL_UPDATES),
        preserves_zeros and not (small.any() or large.any()),
    )


def _find_update_fn(update: UpdateFn, path: tuple[Link, ...]) -> UpdateFn:
    """Returns the `update` function of the transformation whose state is at `path`."""
    for parent, key in path:
        if type(parent) is tuple:
            update = _get_closure(_unwrap_update_fn(update))["update_fns"][key]
        elif is_chain(parent) or isinstance(parent, optax.PartitionState):
            update = dict(_get_closure(_unwrap_update_fn(update))["transforms"])[key].update
        elif isinstance(parent, optax.InjectStatefulHyperparamsState):
            closure = _get_closure(_unwrap_update_fn(update))
            factory, static_arguments = closure["inner_factory"], closure["other_hps"]
            update = factory(**static_arguments, **parent.hyperparams).update
    return _unwrap_update_fn(update)


def _unwrap_update_fn(update: UpdateFn) -> UpdateFn:
    """Returns the `update` function of the transformation that `update` wraps.

    It recursively removes each wrapper of optax or optax_ext that has exactly one inner
    transformation. Any other `update` function is returned unchanged.
    """
    if isinstance(owner := getattr(update, "__self__", None), optax.MultiSteps):
        return _unwrap_update_fn(owner.inner_opt.update)
    function: Any = update.func if isinstance(update, functools.partial) else update
    if function.__module__.partition(".")[0] not in ("optax", "optax_ext"):
        return update
    if isinstance(update, functools.partial):
        # The `update` of `accumulate` is a `functools.partial`. Its first argument is a
        # named tuple of settings, one of which is the inner optimizer.
        closure = update.args[0]._asdict()
    else:
        closure = _get_closure(update)
    members = [x for x in closure.values() if isinstance(x, optax.GradientTransformation)]
    if len(members) == 1:
        return _unwrap_update_fn(members[0].update)
    # `create_named_transformation` wraps a function instead of a transformation. Its
    # closure stores that function in the variable `update`.
    return _unwrap_update_fn(closure["update"]) if "update" in closure else update


def _get_closure(function: Any) -> dict[str, Any]:
    variables = {}
    cells = function.__closure__ or ()
    for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
        with contextlib.suppress(ValueError):  # Raised if `cell` is empty.
            variables[name] = cell.cell_contents
    return variables
