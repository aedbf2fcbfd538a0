"""Shared utilities: validation, counters, pytrees, named states, sharding, numerics."""
