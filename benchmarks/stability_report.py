"""Formats the results of the stability study as a table and a plot."""

import math

import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

# The held-out loss of each seed, by method and then by scenario.
Results = dict[str, dict[str, list[float]]]


def format_table(results: Results) -> str:
    """Returns a Markdown table of the means and standard deviations over seeds."""
    rows = [
        {"Method": method}
        | {
            scenario: f"{np.mean(losses):.4g} ± {np.std(losses, ddof=1):.2g}"
            for scenario, losses in scenarios.items()
        }
        for method, scenarios in results.items()
    ]
    return tabulate(rows, "keys", tablefmt="github")


def plot_results(results: Results) -> Figure:
    """Returns a figure with a panel for each scenario and a row for each method."""
    scenarios = list(dict.fromkeys(name for x in results.values() for name in x))
    figure = Figure(figsize=(13, 9), layout="constrained")
    column_count = math.ceil(len(scenarios) / 3)
    panels = figure.subplots(3, column_count, sharey=True, squeeze=False).ravel()
    for panel, scenario in zip(panels, scenarios, strict=False):
        for row, method in enumerate(results):
            if not (losses := results[method].get(scenario)):
                continue
            color = "C1" if method.startswith("Default") else "C0"
            panel.plot([min(losses), max(losses)], [row, row], color=color, alpha=0.5)
            panel.plot(np.mean(losses), row, "o", color=color, ms=5)
        panel.set_title(scenario, fontsize="medium")
        panel.set_yticks(range(len(results)), list(results))
        panel.set_ylim(len(results) - 0.5, -0.5)
        panel.locator_params(axis="x", nbins=4)
        panel.grid(alpha=0.3)
    for panel in panels[len(scenarios) :]:
        panel.set_visible(False)
    figure.supxlabel("held-out loss: mean and range over seeds", fontsize="medium")
    return figure
