"""Plots a training run, with one panel for each group of logged metrics."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from optax_ext.plot import _panels
from optax_ext.plot._figure import Axes, Figure, create_panels, set_title
from optax_ext.plot._log import Log

# If more parameter leaves than this have a logged norm, the norms are drawn as a heat map
# instead of one curve for each leaf.
_MAX_CURVES = 8


class _PanelSpec(NamedTuple):
    """A panel that is `height` inches tall and is drawn by `draw(axes, log, argument)`."""

    title: str
    height: float
    draw: Callable[[Axes, Log, Any], None]
    argument: Any


def history(
    records: Iterable[Mapping[str, Any]], *, steps: ArrayLike | None = None
) -> Figure:
    """Plots a training run from its logged `metrics`.

    The figure has each of these panels for which the records have data:

    - The loss, if you add the key `loss`.
    - Gradient norms and their thresholds, with markers on clipped and skipped steps.
    - Cumulative counts of those steps, which include the steps between records.
    - The norms from `collect_statistics`, overall and for each leaf.
    - The window size, from `accumulate` or from a key `micro_batches` that you add.
    - The learning rate.

    Args:
        records: The dicts that `metrics` returned, in order, for all steps or only some.
            Values may be JAX, NumPy or Python scalars, or strings as `csv.DictReader`
            returns them. None or an empty string leaves a gap in the curve. A curve passes
            over the records that lack its key.
        steps: The step of each record. By default it is read from a step counter in the
            records, and a record without that counter gets the previous record's step. If
            there is no counter, the x axis shows the indices of the records.

    Returns:
        A figure that is not registered with pyplot. Save it with its `savefig` method.

    Examples:
        >>> from optax_ext import plot
        >>> records = [{"loss": 1 / n, "hyperparams/learning_rate": 0.1} for n in (1, 2)]
        >>> [panel.get_title("left") for panel in plot.history(records).axes]
        ['Loss', 'Learning rate']
    """
    log = Log(records, steps)
    specs = list(_choose_panels(log))
    if not specs:
        raise ValueError(
            f"records contain nothing to draw. Their first keys are {log.keys[:5]}. Pass "
            "the dicts that metrics returns."
        )
    figure, panels = create_panels([spec.height for spec in specs], 10, log.unit)
    for panel, spec in zip(panels, specs, strict=True):
        set_title(panel, spec.title)
        spec.draw(panel, log, spec.argument)
    return figure


def _choose_panels(log: Log) -> Iterator[_PanelSpec]:
    if "loss" in log.keys:
        yield _PanelSpec("Loss", 1.5, _panels.draw_values, ["loss"])
    skip_names = log.find_prefixes("skipped_steps")
    clip_names = log.find_prefixes("pre_clip_norm")
    for name in skip_names:
        yield _PanelSpec(f"Norm and threshold: {name}", 2.0, _panels.draw_skipping, name)
    for name in clip_names:
        yield _PanelSpec(f"Norm and threshold: {name}", 2.0, _panels.draw_clipping, name)

    suffixes = ("/clipped_steps", "/skipped_steps", "/nonfinite_steps")
    if keys := [key for key in log.keys if key.endswith(suffixes) and (log[key] > 0).any()]:
        yield _PanelSpec("Counts so far", 1.3, _panels.draw_counts, keys)

    yield from _choose_statistics_panels(log, skip_names, clip_names)

    keys = ["micro_batches"] if "micro_batches" in log.keys else []
    if keys := keys + [f"{name}/target" for name in log.find_prefixes("target")]:
        yield _PanelSpec("Window size", 1.2, _panels.draw_counts, keys)
    if keys := [f"{name}/learning_rate" for name in log.find_prefixes("learning_rate")]:
        yield _PanelSpec("Learning rate", 1.3, _panels.draw_values, keys)


def _choose_statistics_panels(
    log: Log, skip_names: list[str], clip_names: list[str]
) -> Iterator[_PanelSpec]:
    """Yields the panels for the overall and per-leaf norms from `collect_statistics`.

    `skip_names` and `clip_names` are the names of the skipping and clipping transformations
    in `log`. Each of those already has a panel with a gradient norm. An overall norm is
    omitted if it equals a norm in one of those panels.
    """
    names = log.find_prefixes("measured_at")
    drawn_norms = [log[f"{name}/norm"] for name in skip_names]
    drawn_norms += [log[f"{name}/pre_clip_norm"] for name in clip_names]

    def is_drawn(key: str) -> bool:
        has_value = log.has_value(key)
        norms = log[key][has_value]
        return any(np.allclose(norms, x[has_value], rtol=1e-3, atol=0) for x in drawn_norms)

    if keys := {name: f"{name}/norm" for name in names if not is_drawn(f"{name}/norm")}:
        yield _PanelSpec("Norm", 1.5, _panels.draw_norms, keys)
    for name in names:
        keys = {
            path.removeprefix(f"{name}/"): f"{path}/norm"
            for path in log.find_prefixes("norm")
            if path.startswith(f"{name}/") and path not in names + skip_names
        }
        title = f"Norm by leaf: {name}"
        if len(keys) > _MAX_CURVES:
            height = _panels.compute_heat_map_height(len(keys))
            yield _PanelSpec(title, height, _panels.draw_heat_map, keys)
        elif keys:
            yield _PanelSpec(title, 2.0, _panels.draw_norms, keys)
