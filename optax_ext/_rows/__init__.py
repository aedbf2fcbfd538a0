"""Defines `SparseRows`, and functions that gather, scatter and sum the rows of tables."""
