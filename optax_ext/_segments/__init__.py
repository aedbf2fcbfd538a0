"""Segment reductions and embedding bags.

To follow a call such as `embedding_bag`, read three files:

1. `api.py` has the public functions.
2. `layout.py` converts lengths, segment ids or bags of indices to one `Layout`.
3. `reference.py` gathers the rows of a `Layout` and scatters them into their segments.

`validation.py` checks the arguments. `reductions.py` has the formula of each reduction,
such as a mean or a variance, and `autodiff.py` defines the derivatives. `cpu.py` and
`gpu.py` have faster implementations of `reference.py`, and `dispatch.py` selects the
implementation to use.
"""
