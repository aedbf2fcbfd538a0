"""Draws the individual panels of `history`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from optax_ext._utils.validation import require_extra
from optax_ext.plot._figure import (
    BLUE,
    GRAY,
    ORANGE,
    RED,
    Axes,
    DecimalLogFormatter,
    create_integer_locator,
)
from optax_ext.plot._log import Log

with require_extra("plot"):
    import matplotlib
    from matplotlib.colors import LogNorm

_MAX_HEAT_MAP_LABELS = 40
# The heat map's color scale spans at most this many powers of 10. Without a limit, a
# gradient that is only rounding error, such as that of an attention key's bias, would widen
# the scale until all other norms had similar colors.
_MAX_HEAT_MAP_DECADES = 5


def draw_values(panel: Axes, log: Log, keys: list[str]) -> None:
    for key in keys:
        _draw_curve(panel, log, key, label=key)
    if len(keys) > 1:
        _add_legend(panel)


def draw_counts(panel: Axes, log: Log, keys: list[str]) -> None:
    for key in keys:
        _draw_curve(panel, log, key, label=key, drawstyle="steps-post")
    panel.update_datalim([(log.steps[0], 0)])
    panel.yaxis.set_major_locator(create_integer_locator())
    _add_legend(panel)


def draw_norms(panel: Axes, log: Log, keys_by_label: Mapping[str, str]) -> None:
    for label, key in keys_by_label.items():
        _draw_curve(panel, log, key, positive_only=True, label=label)
    _format_norm_axis(panel)


def draw_clipping(panel: Axes, log: Log, name: str) -> None:
    """Draws the gradient norm and the clipping threshold, and marks the clipped steps.

    `name` is the clipping transformation's name, which prefixes its keys in `log`.
    """
    norm_key = f"{name}/pre_clip_norm"
    clipped_steps = log.compute_increments(f"{name}/clipped_steps")
    total_steps = log.compute_increments(f"{name}/total_steps")
    is_clipped = log[norm_key] > log[f"{name}/current_threshold"]
    # With per-leaf clipping, a leaf can be clipped although the global norm is below the
    # logged threshold. A record is therefore also marked if the counters show that every
    # step since the previous record was clipped.
    is_clipped |= (clipped_steps == total_steps) & (total_steps != 0)
    # Several records can describe the same step, which must be marked only once. A record
    # starts a new step if its step counter or its norm has changed. The norm is tested
    # because the counter can stay constant if the user resets it after each record.
    is_new_step = (total_steps != 0) | (log.compute_increments(norm_key) != 0)
    style = {"label": "clipped", "marker": "o", "color": ORANGE}
    _draw_norm_and_threshold(panel, log, name, norm_key, is_clipped & is_new_step, style)


def draw_skipping(panel: Axes, log: Log, name: str) -> None:
    """Draws the gradient norm and the skip threshold, and marks the skipped steps.

    `name` is the name of the `skip_spikes`, which prefixes its keys in `log`.
    """
    is_new_step = log.compute_increments(f"{name}/total_steps") != 0
    is_skipped = is_new_step & (log[f"{name}/consecutive_skips"] > 0)
    style = {"label": "skipped", "marker": "X", "color": RED}
    _draw_norm_and_threshold(panel, log, name, f"{name}/norm", is_skipped, style)


def compute_heat_map_height(row_count: int) -> float:
    """Returns the height in inches at which a heat map's row labels do not overlap."""
    return max(2.2, 0.135 * min(row_count, _MAX_HEAT_MAP_LABELS))


def draw_heat_map(panel: Axes, log: Log, keys_by_label: Mapping[str, str]) -> None:
    """Draws a heat map of logged norms, with one row per metric and one column per step.

    `keys_by_label` maps the label of each row to the metric's key in `log`. A norm that is
    zero or missing is white, and one that is NaN or inf is red.
    """
    labels, keys = list(keys_by_label), list(keys_by_label.values())
    has_values = np.array([log.has_value(key) for key in keys])
    indices = np.flatnonzero(has_values.any(axis=0))
    # If several micro-batches of one step were logged, only the last one is drawn.
    indices = indices[np.append(np.diff(log.steps[indices]) > 0, True)]
    steps, norms = log.steps[indices], np.array([log[key][indices] for key in keys])

    valid_norms = norms[np.isfinite(norms) & (norms > 0)]
    low, high = np.quantile(valid_norms, [0, 0.999]) if valid_norms.size else (1.0, 1.0)
    low = min(max(low, high / 10**_MAX_HEAT_MAP_DECADES), high / 10)
    # The logarithmic color scale would treat 0 as invalid and draw it red, like NaN. Zeros
    # and missing values are therefore replaced by a value below `low`, which is drawn
    # white.
    is_blank = (norms == 0) | ~has_values[:, indices]
    midpoints = (steps[1:] + steps[:-1]) / 2
    mesh = panel.pcolormesh(
        np.concatenate([[steps[0] - 0.5], midpoints, [steps[-1] + 0.5]]),
        np.arange(len(labels) + 1) - 0.5,
        np.where(is_blank, low / 2, np.maximum(norms, low * 1.001)),
        cmap=matplotlib.colormaps["viridis"].with_extremes(under="white", bad=RED),
        norm=LogNorm(low, high),
        rasterized=True,
    )
    rows = range(0, len(labels), math.ceil(len(labels) / _MAX_HEAT_MAP_LABELS))
    panel.set_yticks(rows, [_truncate_label(labels[row]) for row in rows], fontsize=7)
    panel.invert_yaxis()
    panel.grid(False)
    color_bar = panel.figure.colorbar(mesh, cax=panel.inset_axes((1.015, 0, 0.02, 1)))
    color_bar.set_label("white: zero    red: NaN or inf", fontsize=8)
    color_bar.ax.tick_params(which="both", labelsize=8)


def _draw_norm_and_threshold(
    panel: Axes,
    log: Log,
    name: str,
    norm_key: str,
    is_marked: np.ndarray,
    marker_style: dict[str, Any],
) -> None:
    """Draws the metric `norm_key` and the threshold of the transformation called `name`.

    The norm gets a marker at each record for which the boolean array `is_marked` is true.
    """
    threshold_key = f"{name}/current_threshold"
    _draw_curve(panel, log, norm_key, positive_only=True, label="norm", color=BLUE)
    _draw_curve(
        panel,
        log,
        threshold_key,
        positive_only=True,
        label="threshold",
        color=GRAY,
        ls="--",
    )
    is_nonfinite = log[f"{name}/consecutive_nonfinite"] > 0
    if (is_marked := is_marked & ~is_nonfinite).any():
        steps, norms = log.steps[is_marked], log[norm_key][is_marked]
        panel.scatter(steps, norms, s=28, linewidth=0, zorder=3, **marker_style)
    # For a step with NaN or inf, the logged norm is that of an earlier step. Such steps are
    # therefore marked at the top edge of the panel, and not on the curve.
    if is_nonfinite.any():
        panel.plot(
            log.steps[is_nonfinite],
            np.ones(is_nonfinite.sum()),
            "kv",
            markersize=4,
            clip_on=False,
            label="NaN or inf",
            transform=panel.get_xaxis_transform(),
        )
    _format_norm_axis(panel)


def _draw_curve(
    panel: Axes, log: Log, key: str, positive_only: bool = False, **style: Any
) -> None:
    """Draws the metric `key` as a line through the records of `log` that contain it.

    The line has a gap at each value that is missing or non-finite, and also at each value
    that is not positive if `positive_only` is true.
    """
    has_key = log.has_key(key)
    values = log[key][has_key]
    is_drawn = np.isfinite(values) & ((values > 0) | (not positive_only))
    if not is_drawn.any():
        return
    # A value with a gap on both sides has no line segment, so only a marker can show it.
    padded = np.pad(is_drawn, 1)
    is_marked = is_drawn if is_drawn.sum() < 30 else is_drawn & ~padded[:-2] & ~padded[2:]
    if is_marked.any():
        style |= {"marker": ".", "markevery": is_marked.tolist()}
    panel.plot(log.steps[has_key], np.where(is_drawn, values, np.nan), lw=1.1, **style)


def _format_norm_axis(panel: Axes) -> None:
    # A logarithmic axis that spans less than a factor of 10 would have almost no ticks.
    if panel.dataLim.y1 > 10 * panel.dataLim.y0:
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_formatter(DecimalLogFormatter(minor_thresholds=(1.5, 0.5)))
    _add_legend(panel)


def _add_legend(panel: Axes) -> None:
    if artists := [*panel.lines, *panel.collections]:
        # The labels are passed explicitly, because matplotlib otherwise hides those that
        # start with an underscore, such as `_private/kernel`.
        labels = [str(artist.get_label()) for artist in artists]
        panel.legend(
            artists,
            labels,
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
            fontsize=8,
        )


def _truncate_label(label: str, max_length: int = 40) -> str:
    return label if len(label) <= max_length else "…" + label[1 - max_length :]
