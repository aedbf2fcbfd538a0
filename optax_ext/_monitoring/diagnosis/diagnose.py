"""Runs every diagnostic check on an optimizer state."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import optax

from optax_ext._accumulation.state import AccumulateState
from optax_ext._clipping.skip import SkipState
from optax_ext._clipping.stats import ClipState
from optax_ext._monitoring.diagnosis.clipping import diagnose_clipping, diagnose_skipping
from optax_ext._monitoring.diagnosis.finding import Finding
from optax_ext._monitoring.diagnosis.gradients import (
    diagnose_batch_size,
    diagnose_frozen_leaves,
    diagnose_leaves,
    diagnose_nonfinite,
)
from optax_ext._monitoring.diagnosis.precision import (
    diagnose_loss_scale,
    diagnose_lost_updates,
)
from optax_ext._monitoring.metrics import (
    create_empty_state_error,
    find_named_states,
    get_unnamed_metrics,
)
from optax_ext._monitoring.ordering import find_order_problems
from optax_ext._precision.loss_scale import LossScaleState
from optax_ext._statistics.collect import StatisticsState
from optax_ext._utils import states, validation

# Maps each state class to the function that diagnoses it. Each function takes the
# transformation's name, its state and `min_steps`, and returns findings.
_STATE_CHECKS: dict[type, Callable[[str, Any, int], Iterable[Finding]]] = {
    AccumulateState: diagnose_batch_size,
    ClipState: diagnose_clipping,
    LossScaleState: diagnose_loss_scale,
    SkipState: diagnose_skipping,
}


def diagnose(
    opt_state: Any,
    *,
    params: Any = None,
    gradients: str | Sequence[str] | None = None,
    min_steps: int = 50,
) -> list[Finding]:
    """Reports what looks wrong in a training run, and what to try. Call it outside `jit`.

    | `kind` | `value` |
    |---|---|
    | `nonfinite_streak`, `skip_streak` | the consecutive steps lost, up to now |
    | `frequent_nonfinite` | the number of gradients that held NaN or inf |
    | `outside_loss_scale` | the number of misplaced transformations |
    | `chained_after_accumulate`, `chained_after_rounding` | the same |
    | `chained_before_skip`, `chained_after_skip` | the same |
    | `low_precision_moments` | the number of optimizers whose moments cannot decay |
    | `frequent_clipping`, `frequent_skips` | the fraction of finite steps |
    | `recurring_clipping`, `recurring_skips` | the occurrences per finite step |
    | `frozen_leaves` | their fraction of the squared gradient norm |
    | `exploding_leaves`, `vanishing_leaves` | the worst leaf's RMS over that of the rest |
    | `zero_gradients` | the number of steps that clipping saw, all of them zero |
    | `dead_leaves` | the number of leaves whose gradient is zero |
    | `batch_too_small`, `batch_too_large` | the noise scale divided by the batch size |
    | `lost_updates` | the number of half-precision leaves that lose updates to rounding |
    | `falling_loss_scale` | the loss scale |

    Args:
        opt_state: The whole optimizer state, or an `nnx.Optimizer`.
        params: The model's parameters, used to find those that have half precision. If
            None, half precision is detected only from the dtype of the optimizer's moments.
            If `params` is given and the chain ends with `collect_statistics("update",
            per_leaf=True)`, the `lost_updates` finding lists only the leaves that lose most
            of their updates.
        gradients: The names of the `collect_statistics` transformations that measure
            gradients, as opposed to updates. The default is all names that contain "grad".
            The statistics under any other name are only checked for NaN and inf.
        min_steps: The number of steps to wait before reporting findings about clipping, the
            fraction of skipped steps, individual leaves or the batch size. Increase it if
            the model has zero-initialized layers whose gradients grow very slowly.

    Returns:
        The findings, with those about NaN and inf first. A healthy run has none.

    Examples:
        >>> import jax.numpy as jnp, optax_ext as ox
        >>> tx = ox.clip_by_adaptive_norm(1.0)
        >>> state = tx.init(jnp.zeros(1))
        >>> for _ in range(3):
        ...     _, state = tx.update(jnp.array([20.0]), state)
        >>> [finding.kind for finding in ox.diagnose(state, min_steps=3)]
        ['frequent_clipping']
    """
    min_steps = validation.check_integer("min_steps", min_steps, at_least=1, static=True)
    named_states = find_named_states(opt_state)
    _check_concrete(named_states)
    gradient_names = _resolve_gradient_names(named_states, gradients)
    ready_names = [
        name
        for name in gradient_names
        if _count_steps_before(named_states[name], opt_state) >= min_steps
    ]

    findings = list(diagnose_nonfinite(named_states, gradient_names))
    findings += _diagnose_order(opt_state, params)
    for name, state in named_states.items():
        if type(state) in _STATE_CHECKS:
            findings += _STATE_CHECKS[type(state)](name, state, min_steps)
        elif name in ready_names:
            findings += diagnose_leaves(name, state)
    findings += diagnose_frozen_leaves(named_states, ready_names, opt_state)
    findings += diagnose_lost_updates(named_states, opt_state, params)
    if not (
        findings or named_states or params is not None or get_unnamed_metrics(opt_state)
    ):
        raise create_empty_state_error("diagnose", opt_state)
    return findings


def _diagnose_order(opt_state: Any, params: Any) -> Iterator[Finding]:
    """Yields findings about transformations that are in the wrong order in `opt_state`.

    Problems with the same `kind` and `name` are merged into one finding.
    """
    groups = collections.defaultdict(list)
    for problem in find_order_problems(opt_state, params):
        if problem.is_reported:
            groups[problem.kind, problem.name].append(problem)
    for (kind, name), problems in groups.items():
        problem = max(problems, key=lambda x: x.is_certain)
        description, advice = problem.format_message()
        if not problem.is_certain:
            description += " The state does not show whether this changes the result."
        yield Finding(kind, name, len(problems), description, advice)


def _check_concrete(named_states: dict[str, Any]) -> None:
    for name, state in named_states.items():
        count = state.nonfinite.nonfinite_steps
        if validation.is_traced(count) or isinstance(count, jax.ShapeDtypeStruct):
            raise ValueError(
                f"diagnose needs values, but the state of {name!r} is traced or abstract. "
                "Call it outside jit, on the state that the step returned."
            )
        validation.check_unbatched(name, count)


def _resolve_gradient_names(named_states: dict[str, Any], gradients: Any) -> list[str]:
    choices = [name for name, x in named_states.items() if isinstance(x, StatisticsState)]
    if gradients is None:
        return [name for name in choices if "grad" in name.lower()]
    names = list(gradients) if isinstance(gradients, list | tuple | set) else [gradients]
    for name in names:
        validation.check_choice("gradients", name, choices)
    return names


def _count_steps_before(state: StatisticsState, opt_state: Any) -> int:
    """Returns an upper bound on the optimizer's step count at the last measurement.

    `state` is the state of a `collect_statistics` inside the optimizer state `opt_state`.
    """
    # If `collect_statistics` is outside gradient accumulation, `state.measured_at` counts
    # micro-batches. It is therefore capped by the step count of each accumulation.
    types = (AccumulateState, optax.MultiStepsState)
    step_counts = [
        node.step_count if isinstance(node, AccumulateState) else node.gradient_step
        for _, node in states.find_nodes(opt_state, lambda node: isinstance(node, types))
    ]
    return min(map(int, [state.measured_at, *states.unwrap_variables(step_counts)]))
