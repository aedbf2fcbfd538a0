"""Tests the CUDA reductions on a tree with enough large leaves to be reduced in chunks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext as ox
from optax_ext._xla import cuda_reductions
from optax_ext._xla.platforms import override_platform

pytestmark = pytest.mark.optimized


def test_only_many_large_divisible_arrays_are_reduced_in_chunks():
    shapes = [(768, 768)] * 24 + [(4096, 4096)] * 24 + [(4096, 2048)] * 23
    shapes += [(769, 769), (256, 256)]
    arrays = dict(enumerate(jax.ShapeDtypeStruct(x, jnp.float32) for x in shapes))
    expected = {1024: list(range(24)), 4096: list(range(24, 48))}
    assert cuda_reductions.group_by_chunk_count(arrays) == expected


@pytest.mark.slow
def test_statistics_and_norms_of_chunked_leaves_match_numpy():
    noise = np.random.default_rng(0).standard_normal((512, 1024))
    # Large leaves are reduced in chunks, separately from small leaves. The two kinds are
    # interleaved here, to check that the per-leaf results are returned in the original
    # order.
    grads = []
    for index in range(24):
        offset = 1e4 if index % 3 == 0 else 0.5
        large = np.float32((noise + offset) * 10.0 ** (2.5 * index - 30))
        grads += [large, large[0, :5]] if index % 5 == 0 else [large]
    grads[2][:3] = 0
    rescaled = [leaf / np.abs(leaf).max() * (i + 1) for i, leaf in enumerate(grads)]

    statistics = ox.collect_statistics(per_leaf=True)
    clip = ox.clip_by_adaptive_norm(0.1, per_leaf=True)
    with override_platform("cuda"):
        _, state = jax.jit(statistics.update)(grads, statistics.init(grads))
        clipped, _ = jax.jit(clip.update)(rescaled, clip.init(rescaled))

    metrics = ox.fetch_metrics(state)
    for index, leaf in enumerate(map(np.float64, grads)):
        expected = {
            "mean": leaf.mean(),
            "std_dev": leaf.std(),
            "max": leaf.max(),
            "min": leaf.min(),
            "num_zeros": (leaf == 0).sum(),
        }
        actual = {field: metrics[f"grad/{index}/{field}"] for field in expected}
        assert actual == pytest.approx(expected, rel=1e-4, abs=0)
    norms = [np.linalg.norm(np.float64(leaf)) for leaf in clipped]
    np.testing.assert_allclose(norms, 0.1, rtol=1e-4)
