import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext as ox

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
linen = pytest.importorskip("flax.linen")
train_state = pytest.importorskip("flax.training.train_state")
ox_nnx = pytest.importorskip("optax_ext.nnx")

IDS = jnp.array([[3, 0, 3], [10, 5, 3]])
ADAGRAD = optax.adagrad(0.1)
TOLERANCES = {None: 1e-5, "bfloat16": 2e-2}


@pytest.mark.parametrize(
    ("dtype", "tied"), [(None, False), (None, True), ("bfloat16", False)]
)
def test_linen_training_matches_dense_gradient(dtype, tied):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, ids):
            embed = linen.Embed(20, 4, dtype=dtype)
            x = linen.Dense(4)(embed(ids) * embed(ids + 1))
            return jnp.sin(embed.attend(x) if tied else x).sum()

    def train_model(differentiate, tx, sparse):
        @jax.jit
        def run_step(state):
            _, grads = differentiate(state.apply_fn)(state.params, IDS)
            assert (
                isinstance(grads["params"]["Embed_0"]["embedding"], ox.SparseRows) == sparse
            )
            return state.apply_gradients(grads=grads)

        params = Model().init(jax.random.key(0), IDS)
        return run_step(
            train_state.TrainState.create(apply_fn=Model().apply, params=params, tx=tx)
        ).params

    chex.assert_trees_all_close(
        train_model(ox.sparse_value_and_grad, ox.lazy_rows(ADAGRAD), not tied),
        train_model(jax.value_and_grad, ADAGRAD, False),
        atol=TOLERANCES[dtype],
    )


@pytest.mark.parametrize(("dtype", "stateful"), [(None, True), ("bfloat16", False)])
def test_nnx_training_matches_dense_gradient(dtype, stateful):
    def train_model(differentiate, tx, sparse):
        rngs = nnx.Rngs(0)
        layers = [nnx.Embed(20, 4, dtype=dtype, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)]
        if stateful:
            layers += [nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, deterministic=False)]
        model = nnx.Sequential(*layers)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        def run_step(model, optimizer, rngs):
            _, grads = differentiate(lambda m, rngs: jnp.sin(m(IDS, rngs=rngs)).sum())(
                model, rngs
            )
            assert (
                any(isinstance(x, ox.SparseRows) for x in jax.tree.leaves(grads)) == sparse
            )
            optimizer.update(model, grads)

        for _ in range(3):
            run_step(model, optimizer, rngs)
        return nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey)))

    differentiate = (ox_nnx if stateful else ox).sparse_value_and_grad
    chex.assert_trees_all_close(
        train_model(differentiate, ox.lazy_rows(ADAGRAD), True),
        train_model(nnx.value_and_grad, ADAGRAD, False),
        atol=TOLERANCES[dtype],
    )


@pytest.mark.parametrize("layer_name", ["embed", "head"])
def test_nnx_filters_by_path_and_keeps_changes_to_parameters(layer_name):
    class Model(nnx.Module):
        def __init__(self):
            self.embed = nnx.Embed(20, 4, rngs=nnx.Rngs(0))
            self.head = nnx.Linear(4, 1, rngs=nnx.Rngs(0))

    def loss_fn(model):
        model.head.bias[...] += 1
        return model.head(model.embed(IDS)).sum()

    model, wrt = Model(), lambda path, _: path[0] == layer_name
    expected = nnx.grad(loss_fn, argnums=nnx.DiffState(0, wrt))(Model())
    _, grads = ox_nnx.sparse_value_and_grad(loss_fn, wrt=wrt)(model)
    chex.assert_trees_all_close(ox.densify(grads), expected)
    assert model.head.bias[0] == 1
    with pytest.raises(ValueError, match=r"wrt .* no variable"):
        ox_nnx.sparse_value_and_grad(loss_fn, wrt=nnx.LoRAParam)(model)


def test_lookup_inside_nnx_scan_has_sparse_gradient():
    @nnx.scan(in_axes=(None, nnx.Carry, 0), out_axes=nnx.Carry)
    def add_embedding(embed, hidden, ids):
        return jnp.tanh(hidden + embed(ids))

    def loss_fn(embed):
        return add_embedding(embed, jnp.zeros((3, 4)), IDS).sum()

    embed = nnx.Embed(20, 4, rngs=nnx.Rngs(0))
    grads = ox_nnx.sparse_value_and_grad(loss_fn)(embed)[1]
    assert isinstance(*jax.tree.leaves(grads), ox.SparseRows)
    chex.assert_trees_all_close(ox.densify(grads), nnx.grad(loss_fn)(embed), atol=1e-6)
