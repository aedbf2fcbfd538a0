"""The jaxpr interpreter that `sparse_value_and_grad` uses to compute sparse gradients.

JAX computes the gradient of `table[ids]` as a scatter-add of rows into a table of zeros.
The indices and rows of that scatter are the sparse gradient. `backward.py` evaluates the
jaxpr of the backward pass. Instead of executing the scatter, it stores those indices and
rows in a `DeferredArray`, which `deferred.py` defines. `rules.py` has a rule for each
primitive that can operate on a `DeferredArray`, and `patterns.py` analyzes gathers and
scatters for those rules. `forward.py` optimizes the table lookups in the forward pass.

If a primitive has no rule, its operands are converted to dense arrays. Unsupported code is
therefore slower, but still correct. Rules are looked up by primitive name, and a test
checks that JAX still uses each name.
"""
