"""Checks that JAX still emits the primitives that `sparse_value_and_grad` recognizes.

Its jaxpr interpreter matches primitives by name. If JAX renamed one, gradients would
silently become dense or slower.
"""

import jax
import jax.numpy as jnp
import pytest

import optax_ext as ox
from optax_ext._sparse.interpreter import forward, patterns, rules
from optax_ext._xla import jaxprs
from optax_ext._xla.autodiff import select_by_gradient_format

IDS = jnp.array([1, 0])


def create_mesh(axis_type):
    return jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2])


def create_row_sharding(axis_type):
    return jax.NamedSharding(create_mesh(jax.sharding.AxisType[axis_type]), jax.P("x"))


def cast_to_varying(table):
    cast = jax.shard_map(
        lambda x: jax.lax.pcast(x, "x", to="varying"),
        mesh=create_mesh(jax.sharding.AxisType.Auto),
        in_specs=jax.P(),
        out_specs=jax.P("x"),
    )
    return cast(table)


def reshard_rows(table):
    with jax.sharding.use_abstract_mesh(create_row_sharding("Explicit").mesh.abstract_mesh):
        return jax.sharding.reshard(table, jax.P("x"))


def make_gradient_fn(lookup_fn):
    return jax.grad(lambda table: lookup_fn(table).sum())


EXAMPLES = {
    "scatter-add": make_gradient_fn(lambda t: t[IDS]),
    "dynamic_update_slice": make_gradient_fn(lambda t: t[IDS[0]]),
    "broadcast_in_dim": make_gradient_fn(lambda t: t[IDS]),
    "pad": make_gradient_fn(lambda t: t[1:3]),
    "add_any": make_gradient_fn(lambda t: t[IDS] * t[IDS + 1]),
    "scatter": make_gradient_fn(lambda t: t.at[0].set(0)[IDS]),
    "scan": lambda t: jax.lax.map(jnp.negative, t),
    "concatenate": lambda t: jnp.concatenate([t, t]),
    "stack": make_gradient_fn(lambda t: jnp.unstack(t)[0]),
    "reshape": jnp.ravel,
    "div": lambda t: t / 2,
    "mul": lambda t: t * 2,
    "neg": jnp.negative,
    "select_n": lambda t: jnp.where(t > 0, t, 0),
    "gather": lambda t: t[IDS],
    "jit": jax.jit(jnp.negative),
    "convert_element_type": lambda t: t.astype("bfloat16"),
    "copy": jnp.copy,
    "device_put": jax.device_put,
    "sharding_constraint": lambda t: jax.lax.with_sharding_constraint(
        t, create_row_sharding("Auto")
    ),
    "reshard": reshard_rows,
    "pvary": cast_to_varying,
    "slice": lambda t: jax.lax.slice_in_dim(t, 0, 1),
    "dynamic_slice": lambda t: t[IDS[0]],
    "squeeze": lambda t: t[0],
}


@pytest.mark.parametrize(
    "name",
    sorted(
        {*EXAMPLES, *rules.RULES, *forward.TABLE_PRIMITIVES, *patterns.RECORDED_PRIMITIVES}
    ),
)
def test_primitive_name_is_unchanged(name):
    equations = jax.make_jaxpr(EXAMPLES[name])(jnp.ones((4, 2))).eqns
    assert name in {
        x.primitive.name for outer in equations for x in jaxprs.walk_equations(outer)
    }


def test_checkpoint_is_recognized():
    (equation,) = jax.make_jaxpr(jax.checkpoint(jnp.sin))(1.0).eqns
    assert jaxprs.is_checkpoint(equation)


@pytest.mark.parametrize(("is_table", "expected"), [(True, 2), (False, 1)])
def test_gradient_format_marker_follows_the_marked_parameter(is_table, expected):
    def select_variant(tables):
        return select_by_gradient_format(2 * tables[0], jnp.ones(()), jnp.full((), 2.0))

    rewritten = forward.rewrite_forward(select_variant, [is_table, True])
    assert jax.jit(rewritten)([jnp.ones((4, 2))] * 2) == expected


def test_sparse_gradient_of_a_large_bag_uses_the_plain_derivative():
    def loss_fn(table, indices):
        return ox.embedding_bag(table, indices).sum()

    def compute_rows(table, indices):
        return ox.sparse_value_and_grad(loss_fn)(table, indices)[1].compact.values

    table = jax.ShapeDtypeStruct((10**6, 4), jnp.float32)
    indices = jax.ShapeDtypeStruct((10_000, 30), jnp.int32)
    # `indices` has 10,000 bags of 30 lookups. The sparse gradient should store one row for
    # each bag. It would store 300,000 rows, one for each lookup, if `embedding_bag` used
    # the derivative that splits long sums into partial sums.
    assert len(jax.eval_shape(compute_rows, table, indices)) < 300_000
