"""Tests the `EmbeddingBag` modules for Flax NNX and Linen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
linen = pytest.importorskip("flax.linen")
ox_nnx, ox_linen = (pytest.importorskip(f"optax_ext.{name}") for name in ("nnx", "linen"))

OPTIONS = {
    "reduction": "mean",
    "padding_index": -1,
    "dtype": jnp.bfloat16,
    "param_dtype": jnp.float16,
}
INDICES, LENGTHS, WEIGHTS = (
    jnp.array([1, 3, -1, 2]),
    jnp.array([3, 1]),
    jnp.array([1.0, 3.0, 9.0, 2.0]),
)


def init_with_row_indices(key, shape, dtype):
    return jnp.indices(shape, dtype)[0]


def assert_expected_results(loss_and_bags, table_gradient):
    _, bags = loss_and_bags
    assert (bags.dtype, table_gradient.dtype) == (jnp.bfloat16, jnp.float16)
    assert bags.tolist() == [[2.5, 2.5], [2, 2]]
    np.testing.assert_array_equal(table_gradient[:, 0], [0, 0.25, 1, 0.75])


def add_sum_as_loss(bags):
    return bags.sum(), bags


def test_nnx_module_values_and_gradient():
    init = nnx.with_partitioning(init_with_row_indices, ("x", None))
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:2], "x")):
        bag = ox_nnx.EmbeddingBag(4, 2, embedding_init=init, rngs=nnx.Rngs(0), **OPTIONS)
        assert bag.embedding[...].sharding.spec[0] == "x"
        step = nnx.value_and_grad(
            lambda bag: add_sum_as_loss(bag(INDICES, LENGTHS, weights=WEIGHTS)),
            has_aux=True,
        )
        results, grads = nnx.jit(step)(bag)
    assert_expected_results(results, grads["embedding"][...])


def test_linen_module_values_and_gradient():
    bag = ox_linen.EmbeddingBag(
        4,
        2,
        embedding_init=linen.with_partitioning(init_with_row_indices, ("x", None)),
        **OPTIONS,
    )
    variables = bag.init(jax.random.key(0), INDICES, LENGTHS)
    assert linen.get_partition_spec(variables)["params"]["embedding"] == jax.P("x", None)
    step = jax.value_and_grad(
        lambda v: add_sum_as_loss(bag.apply(v, INDICES, LENGTHS, weights=WEIGHTS)),
        has_aux=True,
    )
    results, grads = jax.jit(step)(variables)
    assert_expected_results(results, grads["params"]["embedding"].value)


def test_nnx_takes_the_sharding_of_its_result():
    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices()[:2])):
        bag = ox_nnx.EmbeddingBag(
            4,
            2,
            embedding_init=init_with_row_indices,
            on_invalid="ignore",
            rngs=nnx.Rngs(0),
        )
        bags = bag([[1, 2], [3, 4]], out_sharding=jax.P("x"))
    assert (bags.tolist(), bags.sharding.spec[0]) == ([[3, 3], [3, 3]], "x")
