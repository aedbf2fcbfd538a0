"""Runs the CPU, CUDA and reference (TPU) implementations on the available device."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from optax_ext._xla import platforms
from tests.helpers import create_random_tree, flatten_to_float64, run_updates

pytestmark = pytest.mark.optimized


@pytest.fixture(autouse=True, params=["cpu", "cuda", "tpu"])
def platform(request):
    with platforms.override_platform(request.param):
        yield


def compute_float64_norm(tree):
    return np.linalg.norm(flatten_to_float64(tree))


@pytest.mark.parametrize("per_leaf", [False, True])
def test_clipping_is_accurate_at_any_scale(per_leaf):
    def clip_gradients(grads, threshold):
        tx = ox.clip_by_adaptive_norm(threshold, per_leaf=per_leaf)
        return tx.update(grads, tx.init(grads))[0]

    compiled = jax.jit(clip_gradients)
    for scale in [1e-30, 1e-20, 1e-12, 1.0, 1e13, 1e20, 5e37]:
        grads = create_random_tree(0, scale=scale)
        result = compiled(grads, scale / 100)
        for part in jax.tree.leaves(result) if per_leaf else [result]:
            np.testing.assert_allclose(compute_float64_norm(part), scale / 100, rtol=1e-5)
    for scale in (np.nan, np.inf, 0.0):
        assert not flatten_to_float64(
            compiled(create_random_tree(0, scale=scale), 1.0)
        ).any()


def test_clipping_is_differentiable_where_squares_overflow():
    def get_first_clipped_element(grad):
        return run_updates(ox.clip_by_adaptive_norm(1e15), [grad])[0][0][0]

    derivatives = jax.grad(get_first_clipped_element)(jnp.array([3e19, 4e19]))
    np.testing.assert_allclose(derivatives, np.array([16, -12]) / 125e4, rtol=1e-4)


@pytest.mark.parametrize("outlier_count", [0, 3])
def test_statistics_are_accurate_at_any_scale_and_offset(outlier_count):
    noise = np.random.default_rng(0).standard_normal((70, 60))
    for scale in [1e-36, 1e-30, 1e-13, 1e-4, 1.0, 1e13, 1e31]:
        for offset in [0.3, -7, 1e3, 1e5]:
            x = np.float32((noise + offset) * scale)
            x.flat[:outlier_count] += 300 * scale
            stats, exact = ox.gradient_statistics([x]), flatten_to_float64(x)
            np.testing.assert_allclose(
                [stats.mean, stats.std_dev, stats.norm, stats.mean_abs, stats.max],
                [
                    exact.mean(),
                    exact.std(),
                    compute_float64_norm(x),
                    abs(exact).mean(),
                    exact.max(),
                ],
                rtol=1e-4,
            )


def test_statistics_select_a_scale_and_center_for_each_layer():
    noise = np.random.default_rng(0).standard_normal((4, 500))
    layers = np.float32((noise + np.c_[[0, 1e4, 0, -1e4]]) * np.c_[[1, 1, 1e30, 1e-30]])
    metrics = ox.metrics(run_updates(ox.collect_statistics(stacked=True), [layers])[1])
    actual = [metrics[f"grad/{layer}/std_dev"] for layer in range(4)]
    np.testing.assert_allclose(actual, np.float64(layers).std(1), rtol=1e-4)


@pytest.mark.parametrize("nonfinite", [np.nan, np.inf])
def test_skipping_drops_a_nonfinite_gradient(nonfinite):
    inner = optax.chain(ox.clip_by_adaptive_norm(1e9), optax.adam(0.1))
    tx = optax.chain(ox.collect_statistics(), ox.skip_spikes(inner))
    finite = [create_random_tree(0), create_random_tree(1)]
    grads = [finite[0], create_random_tree(2, scale=nonfinite), finite[1]]
    updates, state = run_updates(tx, grads)
    chex.assert_trees_all_close(
        updates[::2], run_updates(optax.adam(0.1), finite)[0], rtol=1e-5
    )
    assert not flatten_to_float64(updates[1]).any()
    assert ox.metrics(state)["grad/nonfinite_steps"] == 1


@pytest.mark.parametrize(
    ("bag_count", "mean_length"), [(1, 9), (31, 3), (32, 3), (1100, 20)]
)
def test_embedding_bag_sums_padded_bags_of_any_length(bag_count, mean_length):
    rng = np.random.default_rng(0)
    table = rng.random((50, 3), np.float32)
    lengths = rng.integers(0, 2 * mean_length, bag_count)
    indices = rng.integers(-1, 50, lengths.sum() + 5)
    bag_ids = np.append(np.repeat(np.arange(bag_count), lengths), [bag_count] * 5)
    expected = np.zeros((bag_count + 1, 3))
    np.add.at(expected, np.where(indices < 0, bag_count, bag_ids), table[indices])
    actual = ox.embedding_bag(table, indices, lengths, padding_index=-1)
    np.testing.assert_allclose(actual, expected[:-1], rtol=1e-5)


def test_invalid_indices_and_lengths_affect_only_their_bags():
    sum_bags = jax.jit(
        lambda indices, lengths: ox.embedding_bag(jnp.ones(4), indices, lengths)
    )
    lengths = np.full(10, 1000)
    indices = np.where(np.isin(np.arange(10_001), [2000, 6999, 10_000]), 4, 1)
    assert np.flatnonzero(np.isnan(sum_bags(indices, lengths))).tolist() == [2, 6]
    lengths[7:9] = 2**31 - 1
    assert np.flatnonzero(sum_bags(indices, lengths) != 1000).tolist() == [2, 6, 7, 8, 9]


def test_long_sums_do_not_accumulate_rounding_error():
    lengths = np.array([3, 0, 10**6, 1, 20_000])
    ids, data = np.repeat(np.arange(5), lengths), jnp.full(lengths.sum(), 0.1)

    def loss_fn(table):
        return 0.1 * ox.embedding_bag(table, ids, lengths).sum()

    for sums in [
        ox.lengths_reduce(data, lengths),
        ox.segment_reduce(data, np.random.default_rng(0).permutation(ids), 5),
        jax.jit(jax.grad(loss_fn))(jnp.ones(5)),
        ox.SparseRows(ids, data, (5,)).todense(),
    ]:
        np.testing.assert_allclose(sums, 0.1 * lengths, rtol=1e-4, atol=3e-4 * 2000)
        np.testing.assert_allclose(sums[np.array([0, 1, 3])], [0.3, 0, 0.1], rtol=1e-6)


def test_softmax_and_variance_of_a_long_segment_are_accurate():
    rows = np.resize(np.float32([1999, 2001]), 10**6)
    ids, cotangent = np.zeros(len(rows), int), (rows - 1998) / 10
    probabilities, vjp_fn = jax.vjp(lambda x: ox.segment_softmax(x, ids, 1), rows)
    exact = np.exp(np.float64(rows) - np.logaddexp.reduce(np.float64(rows)))
    np.testing.assert_allclose(probabilities, exact, rtol=1e-4)
    np.testing.assert_allclose(
        *vjp_fn(cotangent), exact * (cotangent - exact @ cotangent), rtol=1e-3
    )
    np.testing.assert_allclose(ox.segment_reduce(rows, ids, 1, "var"), 1, rtol=1e-5)


def test_sparse_step_equals_dense_step():
    rng = np.random.default_rng(0)
    table, ids = rng.random((70_000, 64), np.float32), rng.zipf(1.2, 12_000) % 70_000

    def run_step(tx, differentiate):
        grad = differentiate(lambda table: jnp.sin(table[ids]).sum())(jnp.asarray(table))[1]
        return optax.apply_updates(table, tx.update(grad, tx.init(table), table)[0])

    adagrad = optax.adagrad(0.1)
    sparse = jax.jit(lambda: run_step(ox.lazy_rows(adagrad), ox.sparse_value_and_grad))()
    np.testing.assert_allclose(sparse, run_step(adagrad, jax.value_and_grad), atol=1e-5)


def test_infinite_scalar_leaf_gives_infinite_mean():
    assert ox.gradient_statistics([jnp.float32(np.inf), jnp.ones(3)]).mean == np.inf


def test_statistics_accept_numpy_leaves_with_jit_disabled():
    with jax.disable_jit():
        stats = ox.gradient_statistics(np.arange(5, dtype=np.float32) + 100)
    np.testing.assert_allclose(stats.std_dev, 2**0.5, rtol=1e-6)


def test_accumulate_works_under_vmap_over_an_explicitly_sharded_axis():
    explicit = (jax.sharding.AxisType.Explicit,)
    mesh = jax.make_mesh((2,), ("x",), explicit, devices=jax.devices("cpu")[:2])
    grads, tx = np.float32([[1, 2], [1e30, 0]]), ox.accumulate(optax.sgd(1.0), 1)
    with jax.set_mesh(mesh):
        step = jax.jit(jax.vmap(lambda g: tx.update(g, tx.init(g), g)[0]))
        np.testing.assert_array_equal(step(jax.device_put(grads, jax.P("x"))), -grads)
