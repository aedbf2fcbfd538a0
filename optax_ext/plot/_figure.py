"""The layout and style of all figures. Neither `rcParams` nor pyplot is modified."""

from collections.abc import Sequence
from typing import Literal

from optax_ext._utils.validation import require_extra

with require_extra("plot"):
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter, MaxNLocator

# These colors are from Okabe and Ito's palette, which color-blind readers can distinguish.
BLUE, ORANGE, RED, GRAY = "#0072b2", "#e69f00", "#d55e00", "#555555"


def create_panels(
    heights: Sequence[float], width: float, xlabel: str
) -> tuple[Figure, list[Axes]]:
    """Returns a figure and its vertically stacked axes, which share the x axis.

    There is one `Axes` for each element of `heights`. `heights` and `width` are in inches.
    """
    figure = Figure(figsize=(width, sum(heights) + 0.5), layout="constrained")
    grid = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)
    panels = list(grid[:, 0])
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25, linewidth=0.6)
        panel.tick_params(which="both", labelsize=8)
        panel.yaxis.get_offset_text().set_fontsize(8)
        panel.margins(x=0.01)
    panels[-1].xaxis.set_major_locator(create_integer_locator("auto"))
    panels[-1].set_xlabel(xlabel, fontsize=9)
    return figure, panels


def create_integer_locator(bins: int | Literal["auto"] = 4) -> MaxNLocator:
    return MaxNLocator(bins, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])


def set_title(panel: Axes, text: str) -> None:
    panel.set_title(text, loc="left", fontsize=9, parse_math=False)


class DecimalLogFormatter(LogFormatter):
    """Labels the same ticks as `LogFormatter`, but as 0.6 instead of 6e-01."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""
