"""Plots the speed-up of every benchmark case."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullLocator

from benchmarks.harness import Measurement


def save_chart(workloads: dict[str, list[Measurement]], path: Path) -> None:
    """Saves a chart with one line for each workload and one marker for each case.

    A case is omitted if its baseline is optax_ext itself or plain AdamW, because it
    measures the overhead of a feature rather than a speed-up.
    """
    figure = Figure(figsize=(8, 1.2 + 0.32 * len(workloads)), layout="constrained")
    axes = figure.subplots()
    for label, is_pytorch, marker, color in [
        ("JAX or optax", False, "o", "C0"),
        ("PyTorch or FBGEMM", True, "D", "C1"),
    ]:
        points = [
            (x.seconds[1] / x.seconds[0], line_index)
            for line_index, measurements in enumerate(workloads.values())
            for x in measurements
            if not x.case.baseline.name.startswith(("our", "AdamW alone"))
            and x.case.baseline.name.startswith(("PyTorch", "FBGEMM")) == is_pytorch
        ]
        if points:
            speedups, line_indices = zip(*points, strict=True)
            axes.scatter(speedups, line_indices, 28, color, marker, alpha=0.7, label=label)
    ticks = [0.25, 0.5, 1, 2, 4, 8, 16, 32]
    axes.set(xscale="log", xlabel="Speed-up over the baseline (below 1x is slower)")
    axes.xaxis.set(major_locator=FixedLocator(ticks), minor_locator=NullLocator())
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(workloads)), list(workloads))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
