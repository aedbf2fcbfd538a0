"""Schedules that can be composed, compared, printed and saved."""
