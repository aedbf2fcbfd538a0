"""Schedules that combine other schedules, or that repeat, shift or end another one."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import optax

from optax_ext._schedules import counts
from optax_ext._schedules.base import BuiltinSchedule, check_static_integer
from optax_ext._schedules.shapes import (
    DECAY_CURVES,
    Shape,
    compute_power,
    constant,
    interpolate_values,
)
from optax_ext._utils import validation

Child: TypeAlias = optax.Schedule | float

_REDUCTIONS = {
    "prod": operator.mul,
    "sum": operator.add,
    "mean": operator.add,
    "min": lambda a, b: counts.get_namespace(a, b).minimum(a, b),
    "max": lambda a, b: counts.get_namespace(a, b).maximum(a, b),
}


class compose(BuiltinSchedule, kind="compose"):
    """The product, sum, mean, minimum or maximum of schedules at the same count.

    `a * b` and `a + b` create a product and a sum.

    Args:
        *schedules: Numbers or schedules, optax's included.
        reduction: `"prod"`, `"sum"`, `"mean"`, `"min"` or `"max"`.

    Examples:
        >>> import optax_ext as ox
        >>> floored = ox.compose(ox.linear(1.0, 0.0, 10), 0.25, reduction="max")
        >>> floored(5), floored(10)
        (0.5, 0.25)
    """

    schedules: tuple[optax.Schedule, ...]
    reduction: str = "prod"

    def __init__(
        self,
        *schedules: Child,
        reduction: Literal["prod", "sum", "mean", "min", "max"] = "prod",
    ) -> None:
        validation.check_choice("reduction", reduction, _REDUCTIONS)
        object.__setattr__(self, "schedules", convert_children("schedules", schedules))
        object.__setattr__(self, "reduction", reduction)

    def __repr__(self) -> str:
        children = ", ".join(map(repr, self.schedules))
        return f"compose({children}, reduction={self.reduction!r})"

    def compute_value(self, count: Any) -> Any:
        values = [_evaluate_child(child, count) for child in self.schedules]
        result = functools.reduce(_REDUCTIONS[self.reduction], values)
        return result / len(values) if self.reduction == "mean" else result


def convert_child(name: str, child: Any) -> optax.Schedule:
    """Returns `child` as a schedule, wrapping a number in `constant`."""
    if isinstance(child, type | list | tuple | optax.schedules.StatefulSchedule):
        raise ValueError(
            f"{name} must be a number or a function of the count, got {child!r}."
        )
    return child if callable(child) else constant(validation.check_number(name, child))


def convert_children(name: str, children: Any) -> tuple[optax.Schedule, ...]:
    if not isinstance(children, tuple | list) or not children:
        raise ValueError(f"{name} must list at least one schedule, got {children!r}.")
    return tuple(convert_child(f"{name}[{i}]", child) for i, child in enumerate(children))


def _evaluate_child(child: Child, count: Any) -> Any:
    # Calling `compute_value` directly avoids converting `count` again. It is done only if
    # the class of `child` does not override `__call__`, which would be bypassed.
    if (
        isinstance(child, BuiltinSchedule)
        and type(child).__call__ is BuiltinSchedule.__call__
    ):
        return child.compute_value(count)
    return counts.call_external_schedule(child, count)


class sequence(BuiltinSchedule, kind="sequence"):
    """Runs schedules one after another. Each one receives counts that start at 0.

    Args:
        schedules: Numbers or schedules.
        boundaries: The absolute counts at which the second and later schedules start,
            in increasing order. The first may be 0, which skips the first schedule.

    Examples:
        >>> import optax_ext as ox
        >>> schedule = ox.sequence([ox.linear(0.0, 1.0, 10), 1.0, 0.1], [10, 50])
        >>> schedule(5), schedule(49), schedule(50)
        (0.5, 1.0, 0.1)
    """

    schedules: Sequence[Child]
    boundaries: Sequence[int]

    def __post_init__(self) -> None:
        self.normalize_fields(convert_children, "schedules")
        self.normalize_fields(
            _check_boundaries, "boundaries", schedule_count=len(self.schedules)
        )

    def compute_value(self, count: Any) -> Any:
        value = _evaluate_child(self.schedules[0], count)
        for start, child in zip(self.boundaries, self.schedules[1:], strict=True):
            child_value = _evaluate_child(child, counts.count_steps_since(count, start))
            value = counts.select_where(
                counts.has_reached(count, start), child_value, value
            )
        return value


class repeat(BuiltinSchedule, kind="repeat"):
    """Restarts a schedule every `period` steps.

    Args:
        schedule: A number or a schedule.
        period: The number of steps in one pass through `schedule`.
        mirror: Whether every second pass runs backward. `schedule` then receives counts
            that rise from 0 to `period` and fall back to 0.
        decay_rate: The factor by which the value is multiplied after every `period` steps,
            or after every `2 * period` steps if `mirror` is true.

    Examples:
        >>> import optax_ext as ox
        >>> triangle = ox.repeat(ox.linear(0.0, 1.0, 2), 2, mirror=True, decay_rate=0.5)
        >>> [triangle(count) for count in range(7)]
        [0.0, 0.5, 1.0, 0.5, 0.0, 0.25, 0.5]
    """

    schedule: Child
    period: int
    _: dataclasses.KW_ONLY
    mirror: bool = False
    decay_rate: float = 1.0

    def __post_init__(self) -> None:
        self.normalize_fields(convert_child, "schedule")
        self.normalize_fields(check_static_integer, "period", at_least=1)
        self.normalize_fields(validation.check_bool, "mirror")
        self.normalize_fields(validation.check_number, "decay_rate", at_least=0)

    def compute_value(self, count: Any) -> Any:
        cycles, offset = counts.divide_count(count, self.period)
        if self.mirror:
            cycles, backward = counts.divide_count(cycles, 2)
            offset = counts.select_where(
                backward > 0, counts.count_steps_until(offset, self.period), offset
            )
        return _evaluate_child(self.schedule, offset) * compute_power(
            self.decay_rate, cycles
        )


class shift(BuiltinSchedule, kind="shift"):
    """Evaluates `schedule` at `count + steps`.

    Use it to continue a schedule with a newly initialized optimizer, which counts from 0.
    Negative `steps` delay the schedule, which keeps its first value during the delay.

    Examples:
        >>> import optax_ext as ox
        >>> ox.shift(ox.linear(0.0, 1.0, 100), 25)(0)
        0.25
    """

    schedule: Child
    steps: int

    def __post_init__(self) -> None:
        self.normalize_fields(convert_child, "schedule")
        self.normalize_fields(check_static_integer, "steps")

    def compute_value(self, count: Any) -> Any:
        if self.steps < 0:
            return _evaluate_child(
                self.schedule, counts.count_steps_since(count, -self.steps)
            )
        return _evaluate_child(self.schedule, counts.add_steps(count, self.steps))


class cooldown(BuiltinSchedule, kind="cooldown"):
    """Follows `schedule` until `start`, then decays from that value to `final`.

    Use it to finish a model from an intermediate checkpoint of a longer run.

    Args:
        schedule: A number or a schedule.
        start: The count at which the decay begins.
        steps: The length of the decay.
        final: The value after the decay. It is keyword-only.
        shape: `"linear"`, `"cosine"` or `"1-sqrt"`, as in `warmup_stable_decay`. It is
            keyword-only.

    Examples:
        >>> import optax_ext as ox
        >>> schedule = ox.cooldown(ox.linear(0.0, 1.0, 100), start=50, steps=10)
        >>> schedule(25), schedule(50), schedule(55), schedule(60)
        (0.25, 0.5, 0.25, 0.0)
    """

    schedule: Child
    start: int
    steps: int
    final: float = dataclasses.field(default=0.0, kw_only=True)
    shape: Shape = dataclasses.field(
        default="linear", kw_only=True, metadata={"since_version": 2}
    )

    def __post_init__(self) -> None:
        self.normalize_fields(convert_child, "schedule")
        self.normalize_fields(check_static_integer, "start", "steps", at_least=0)
        self.normalize_fields(validation.check_number, "final")
        validation.check_choice("shape", self.shape, DECAY_CURVES)

    def compute_value(self, count: Any) -> Any:
        # `value` is the value of `self.schedule` at `min(count, start)`. Before `start` it
        # is the result, and from `start` on it is the initial value of the decay.
        value = _evaluate_child(self.schedule, counts.limit_count(count, self.start))
        decay_count = counts.count_steps_since(count, self.start)
        decayed = interpolate_values(
            value, self.final, self.steps, decay_count, DECAY_CURVES[self.shape]
        )
        return counts.select_where(counts.has_reached(count, self.start), decayed, value)


def _check_boundaries(name: str, boundaries: Any, schedule_count: int) -> tuple[int, ...]:
    is_sequence = isinstance(boundaries, tuple | list | range) or np.ndim(boundaries) == 1
    if not is_sequence or len(boundaries) != schedule_count - 1:
        raise ValueError(
            f"{name} must list {schedule_count - 1} counts for {schedule_count} "
            f"schedules, got {boundaries!r}. "
            "The order of arguments is sequence(schedules, boundaries)."
        )
    starts = tuple(
        check_static_integer(f"{name}[{i}]", x, at_least=0)
        for i, x in enumerate(boundaries)
    )
    if any(a >= b for a, b in itertools.pairwise(starts)):
        raise ValueError(
            f"{name} are absolute counts and must increase, got {list(starts)}."
        )
    return starts
