"""Plots a schedule and the child schedules that it is composed of."""

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_ext._schedules.base import Schedule, get_fields
from optax_ext._schedules.combinators import (
    Child,
    compose,
    convert_child,
    cooldown,
    repeat,
    sequence,
    shift,
)
from optax_ext._schedules.shapes import linear
from optax_ext._schedules.weight_clock import on_weight
from optax_ext._utils import validation
from optax_ext.plot._figure import BLUE, GRAY, Figure, create_panels, set_title

_MAX_POINTS = 10_001
_MAX_PANELS = 9
# A schedule whose value equals the step count that it is called with. Replacing the child
# of a `repeat` or `shift` with it shows which step counts that child receives.
_IDENTITY = linear(0.0, 2.0**53, 2**53)


class _Curve(NamedTuple):
    """The values of a schedule that is nested `depth` levels below the plotted one."""

    depth: int
    schedule: Any
    values: np.ndarray


def schedule(schedule: Child | on_weight, steps: int, *, children: bool = True) -> Figure:
    """Plots a schedule, with a panel below it for each of its child schedules.

    A child is a schedule that another one contains, such as a factor of a product. Each
    child has a separate y axis, and is drawn at the steps where its parent uses it. If
    there are more than eight children, the eight least deeply nested ones are drawn.

    Args:
        schedule: A number or any schedule, optax's and `on_weight` included.
        steps: The last count to draw, or the last weight for `on_weight`.
        children: Whether to draw the children.

    Returns:
        A figure that is not registered with pyplot. Save it with its `savefig` method.

    Examples:
        >>> import optax_ext as ox
        >>> from optax_ext import plot
        >>> rate = ox.linear(0.0, 1.0, 100) * ox.cosine(3e-4, 0.0, 1000)
        >>> len(plot.schedule(rate, 1000).axes)
        3
    """
    steps = validation.check_integer("steps", steps, at_least=1, static=True)
    children = validation.check_bool("children", children)
    unit = "weight" if isinstance(schedule, on_weight) else "step"
    root = convert_child(
        "schedule", schedule.schedule if isinstance(schedule, on_weight) else schedule
    )
    counts = np.linspace(0, steps, min(steps + 1, _MAX_POINTS)).round().astype(np.int64)
    try:
        curves = list(_evaluate_tree(root, counts, np.ones(len(counts), bool), 0))
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            f"schedule must work on a traced count, as under jit, got {schedule!r}."
        ) from error
    by_depth = np.argsort([curve.depth for curve in curves], stable=True)
    shown = [curves[i] for i in sorted(by_depth[: _MAX_PANELS if children else 1])]

    figure, panels = create_panels([2.2] + [0.95] * (len(shown) - 1), 7, unit)
    for panel, curve in zip(panels, shown, strict=True):
        color = GRAY if curve.depth else BLUE
        panel.plot(counts, curve.values, color=color, linewidth=1.2 if curve.depth else 1.8)
        panel.fill_between(counts, curve.values, color=color, alpha=0.08, linewidth=0)
        indent = "    " * (curve.depth - 1) + "└ " if curve.depth else ""
        set_title(panel, indent + _format_label(curve.schedule))
    if children and len(shown) < len(curves):
        panels[0].set_title(
            f"{len(curves) - len(shown)} not shown", loc="right", fontsize=8
        )
    return figure


def _evaluate_tree(
    node: Any, counts: np.ndarray, is_used: np.ndarray, depth: int
) -> Iterator[_Curve]:
    """Yields the values at `counts` of the schedule `node` and of all schedules inside it.

    A value is NaN where the boolean array `is_used` is false, which means that the plotted
    schedule does not use `node` at that step. `depth` is the nesting depth of `node`.
    """
    # `compose` vectorizes a schedule that accepts only scalar counts.
    yield _Curve(depth, node, np.where(is_used, compose(node)(counts), np.nan))
    for child, child_counts, is_child_used in _iterate_children(node, counts):
        yield from _evaluate_tree(child, child_counts, is_used & is_child_used, depth + 1)


def _iterate_children(
    node: Any, counts: np.ndarray
) -> Iterator[tuple[Any, np.ndarray, Any]]:
    """Yields `(child, child_counts, is_used)` for each schedule directly inside `node`.

    When `node` is evaluated at the step counts `counts`, it evaluates `child` at
    `child_counts`. `is_used` is true at the steps where it uses the child's value.
    """
    if isinstance(node, compose):
        for child in node.schedules:
            yield child, counts, True
    elif isinstance(node, sequence):
        phase = np.searchsorted(node.boundaries, counts, side="right")
        for i, start in enumerate([0, *node.boundaries]):
            yield node.schedules[i], np.maximum(counts - start, 0), phase == i
    elif isinstance(node, cooldown):
        yield node.schedule, counts, counts <= node.start
    elif isinstance(node, repeat | shift):
        count_mapping = dataclasses.replace(node, schedule=_IDENTITY)
        if isinstance(count_mapping, repeat):
            count_mapping = dataclasses.replace(count_mapping, decay_rate=1.0)
        yield node.schedule, count_mapping(counts).astype(np.int64), True


def _format_label(node: Any) -> str:
    """Returns the constructor call of `node`, without its child schedules."""
    if not isinstance(node, Schedule):
        return getattr(node, "__qualname__", type(node).__name__).replace(".<locals>", "")
    arguments = ", ".join(
        f"{name}={value:g}" if isinstance(value, float) else f"{name}={value!r}"
        for name, value in get_fields(node).items()
        if name not in ("schedule", "schedules")
    )
    return textwrap.shorten(f"{type(node).__name__}({arguments})", 95, placeholder=" ...)")
