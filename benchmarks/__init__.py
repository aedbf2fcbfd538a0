"""Benchmarks of optax_ext against the fastest alternatives. Run them with `make bench`."""
