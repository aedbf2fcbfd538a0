"""Compares each platform's segment reductions with the reference, on the current device."""

import functools

import jax
import numpy as np
import pytest

import optax_ext as ox
from optax_ext._segments import dispatch, reference
from optax_ext._segments.layout import Bags, SegmentsByIds
from optax_ext._xla import platforms
from tests.segments.helpers import lengths_to_ids, reduce_in_float64

ENTRY_COUNT, SEGMENT_COUNT, WIDTH = 20_000, 50, 32


def compute_deviation(rows, weights, context):
    return (rows - context) * weights


@pytest.mark.parametrize("optimization", dispatch.FAST_PATHS, ids=lambda x: x.name)
def test_fast_path_matches_reference(optimization):
    rng = np.random.default_rng(0)
    indices = rng.zipf(1.5, ENTRY_COUNT).clip(0, 99).astype(np.int32) - 2
    lengths = rng.integers(0, 2 * ENTRY_COUNT // SEGMENT_COUNT - 100, SEGMENT_COUNT)
    segments = SegmentsByIds(indices, SEGMENT_COUNT, is_sorted=False)
    if optimization is platforms.Optimization.BLOCK_SUMS:
        segments = Bags(indices, lengths, ENTRY_COUNT, -1, ignore_invalid=False)
    shapes = (ENTRY_COUNT, WIDTH), ENTRY_COUNT, *[(SEGMENT_COUNT, WIDTH)] * 2
    operands = reference.Operands(*(rng.random(shape, np.float32) for shape in shapes))
    supports_fn, fast_fn = dispatch.FAST_PATHS[optimization]

    @functools.partial(jax.jit, static_argnums=0)
    def compute_both(monoid, segments, operands):
        arguments = monoid, compute_deviation, segments.build_layout(), operands
        assert supports_fn(*arguments)
        return fast_fn(*arguments), reference.reduce_entries(*arguments)

    is_sum_only = optimization.name == "FLOAT64_SUMS"
    for monoid in [reference.SUM] if is_sum_only else [reference.SUM, reference.MAX]:
        np.testing.assert_allclose(*compute_both(monoid, segments, operands), 1e-4, 1e-3)


@pytest.mark.parametrize(
    ("platform", "bag_count", "reduction"),
    [
        ("cpu", 33, "sum"),
        ("cuda", 1, "sum"),
        ("cuda", 31, "mean"),
        ("cuda", 32, "max"),
        ("cuda", 1100, "std"),
        ("tpu", 33, "std"),
    ],
)
def test_bags_match_numpy_on_each_platform(platform, bag_count, reduction):
    rng = np.random.default_rng(0)
    table, lengths = rng.random((50, 3), np.float32), rng.integers(0, 20, bag_count)
    indices = rng.integers(-1, 50, lengths.sum() + 5)
    ids = np.where(indices < 0, -1, lengths_to_ids(lengths, len(indices)))
    with platforms.override_platform(platform):
        actual = ox.embedding_bag(table, indices, lengths, reduction, padding_index=-1)
    expected = reduce_in_float64(table[indices], ids, bag_count, reduction)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
