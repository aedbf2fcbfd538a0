"""Code that depends on XLA or on JAX internals: platform dispatch, hints and jaxprs."""
