"""Compiles benchmarks for H100s without a GPU, and counts their kernels and bytes moved."""
