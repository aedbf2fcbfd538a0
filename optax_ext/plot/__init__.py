"""Plots of schedules and of logged metrics. They need matplotlib, from the `plot` extra."""

from optax_ext.plot._history import history
from optax_ext.plot._schedule import schedule

__all__ = ["history", "schedule"]
