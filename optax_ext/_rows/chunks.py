"""Loops that process the rows of an array in chunks that fit in the CPU cache.

On a CPU, the page faults from allocating a large temporary array can take longer than the
arithmetic on that array. A loop over chunks reuses one small buffer instead. The loops are
used on the platforms that enable `Optimization.CHUNKS`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._utils.validation import is_traced
from optax_ext._xla.platforms import Optimization, dispatch_by_platform

Carry = TypeVar("Carry")

_CHUNK_ELEMENTS = 2**17
# Arrays with at most this many chunks are processed without a loop, because the overhead of
# the loop would exceed the time that it saves.
_MAX_CHUNKS_WITHOUT_LOOP = 4


class Span(NamedTuple):
    """The range `[start, stop)` of the rows of an array.

    Attributes:
        length: The number of rows in the array.
        width: The number of elements in one row.
        start: The first row of the range. It may be traced.
        stop: The row after the last one of the range. It may be traced.
    """

    length: int
    width: int
    start: Any
    stop: Any

    @classmethod
    def from_rows(cls, rows: Any, start: Any, stop: Any) -> "Span":
        """Returns a `Span` for the range `[start, stop)` of `rows`, a `CompactRows`."""
        return cls(rows.size, math.prod(rows.values.shape[1:]), start, stop)

    def get_positions(self, chunk_size: int, chunk_index: Any = 0) -> jax.Array:
        """Returns the `chunk_size` row positions in chunk number `chunk_index`.

        Chunk 0 begins at `self.start`. Positions at or after `self.stop` are replaced by
        `self.length`, which is out of range and marks padding.
        """
        first = self.start + chunk_index * chunk_size
        positions = first + jnp.arange(chunk_size, dtype=jnp.int32)
        return jnp.where(positions < self.stop, positions, self.length)


def count_used_rows(indices: jax.Array, row_count: int) -> jax.Array:
    """Returns the length of `indices`, excluding any padding at its end.

    An index that is `row_count` or greater is padding.
    """
    lengths = jnp.arange(1, len(indices) + 1, dtype=jnp.int32)
    return jnp.where(indices < row_count, lengths, 0).max(initial=0)


def dispatch_chunked(
    chunked_fn: Callable[[], Carry],
    unchunked_fn: Callable[[], Carry],
    spans: Sequence[Span],
    written: Any,
) -> Carry:
    """Returns `chunked_fn()` if chunking is faster, and `unchunked_fn()` otherwise.

    Both functions compute the same result. `chunked_fn` loops over chunks of the row ranges
    in `spans`, and `unchunked_fn` processes all rows at once. `written` is a pytree of the
    arrays that the loop would write to.
    """
    # Outside `jit`, the loop in `chunked_fn` would be compiled again on every call.
    is_eager = not all(is_traced(span.stop) for span in spans)
    # Whenever the loop wrote to a bfloat16 array, XLA would convert the entire array to
    # float32 and back, so such arrays are not chunked.
    writes_bfloat16 = any(leaf.dtype == jnp.bfloat16 for leaf in jax.tree.leaves(written))
    if _count_chunks(spans) <= _MAX_CHUNKS_WITHOUT_LOOP or is_eager or writes_bfloat16:
        return unchunked_fn()
    return dispatch_by_platform(Optimization.CHUNKS, chunked_fn, unchunked_fn)


def iterate_chunks(
    step_fn: Callable[[list[jax.Array], Carry], Carry], spans: Sequence[Span], carry: Carry
) -> Carry:
    """Loops over the rows of `spans` in chunks, and returns the final `carry`.

    Each iteration runs `carry = step_fn(positions, carry)`. `positions` is a list with one
    array for each span, which holds the row positions in that span's current chunk.
    """
    chunk_count = _count_chunks(spans)
    sized = [(span, -(-span.length // chunk_count)) for span in spans]
    iteration_count = jnp.stack([-((x.start - x.stop) // size) for x, size in sized]).max()

    def process_chunk(chunk_index: jax.Array, carry: Carry) -> Carry:
        return step_fn(
            [span.get_positions(size, chunk_index) for span, size in sized], carry
        )

    first = jnp.zeros_like(iteration_count)
    return lax.fori_loop(first, iteration_count, process_chunk, carry)


def needs_chunks(element_count: int) -> bool:
    """Returns whether an array of `element_count` elements should be split into chunks."""
    return element_count > _MAX_CHUNKS_WITHOUT_LOOP * _CHUNK_ELEMENTS


def iterate_slices(
    step_fn: Callable[[Any, jax.Array, Carry], Carry],
    arrays: Any,
    element_count: int,
    carry: Carry,
) -> Carry:
    """Runs `carry = step_fn(slices, is_new, carry)` over equal slices of `arrays`.

    `arrays` is a pytree that is sliced along its first axis. The last slice may overlap
    the previous one, so `is_new` marks the rows that no earlier call has seen.
    `element_count` is the size of the temporary that processing all rows at once would
    need, and determines the number of slices.
    """
    length = len(jax.tree.leaves(arrays)[0])
    slice_count = -(-element_count // _CHUNK_ELEMENTS)
    size = -(-length // slice_count)

    def process_slice(carry: Carry, first_new: jax.Array) -> tuple[Carry, None]:
        start = jnp.minimum(first_new, length - size)
        is_new = jnp.arange(size, dtype=jnp.int32) >= first_new - start
        return step_fn(slice_rows(arrays, start, size), is_new, carry), None

    return lax.scan(process_slice, carry, jnp.arange(0, length, size, dtype=jnp.int32))[0]


def slice_rows(arrays: Any, start: jax.Array, size: int) -> Any:
    """Returns `x[start : start + size]` for each leaf `x` of `arrays`."""
    return jax.tree.map(
        lambda x: lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False),
        arrays,
    )


def _count_chunks(spans: Sequence[Span]) -> int:
    # Each loop iteration launches separate kernels for every span, and each launch has a
    # fixed cost. To amortize that cost, `chunk_elements` (the number of elements that one
    # iteration processes) grows with the number of spans.
    chunk_elements = _CHUNK_ELEMENTS * math.isqrt(len(spans))
    return -(-sum(span.length * span.width for span in spans) // chunk_elements)
