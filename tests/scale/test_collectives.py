import collections
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext as ox
from tests.scale.problem import jit_unoptimized, make_mesh

SPECS = {"matrix": jax.P("data", "model"), "stack": jax.P("data")}
DTYPES = {"matrix": jnp.bfloat16, "stack": jnp.float32}
COLLECTIVE = r"= (.*?) (all-[a-z-]+|collective-[a-z-]+|reduce-scatter)\("


def create_all_reductions(**options):
    """Returns a chain of statistics, skipping, clipping and accumulation.

    Together they use every kind of reduction over a gradient, including norms that are
    rescaled to avoid overflow. `options` are passed to each transformation.
    """
    stacked = (
        None if options else lambda tree: [{"matrix": False, "stack": True}] * len(tree)
    )
    inner = optax.chain(
        ox.collect_statistics(per_leaf=True, stacked=stacked, **options),
        ox.skip_spikes(
            ox.clip_by_adaptive_norm(1.0, per_leaf=True, **options), 1.0, **options
        ),
    )
    return optax.chain(
        ox.clip_by_adaptive_norm(1.0, name="outer", **options),
        ox.accumulate(inner, 2, **options),
    )


def find_collectives(axis_type, layers):
    """Compiles a sharded optimizer update, and lists its cross-device operations.

    Returns a pair of HLO strings for each operation: its result type, and its opcode, such
    as "all-reduce". The gradient has `layers` layers, on a mesh with axes of `axis_type`.
    """
    manual = axis_type == "Manual"
    mesh = make_mesh("Auto" if manual else axis_type)
    tx = (
        create_all_reductions(axis_name=("data", "model"))
        if manual
        else create_all_reductions()
    )
    grads = [
        {
            name: jax.ShapeDtypeStruct(
                (4, 202 + 2 * layer), DTYPES[name], sharding=jax.NamedSharding(mesh, spec)
            )
            for name, spec in SPECS.items()
        }
        for layer in range(layers)
    ]

    def update(grads, state):
        return tx.update(grads, state)

    with jax.set_mesh(mesh):
        state = jax.eval_shape(tx.init, grads)
        specs = jax.tree.map(lambda grad: grad.sharding.spec, grads)
        specs = (
            specs,
            optax.tree.map_params(
                tx,
                lambda _, spec: spec,
                state,
                specs,
                transform_non_params=lambda _: jax.P(),
            ),
        )
        if manual:
            update = jax.shard_map(update, in_specs=specs, out_specs=specs)
        compiled = jit_unoptimized(update, in_shardings=specs).lower(grads, state).compile()
    return re.findall(COLLECTIVE, compiled.as_text())


@pytest.mark.optimized
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit", "Manual"])
def test_only_statistics_are_communicated_in_a_fixed_number_of_all_reduces(axis_type):
    few, many = find_collectives(axis_type, 1), find_collectives(axis_type, 2)
    counts = [collections.Counter(kind for _, kind in found) for found in (few, many)]
    assert counts[0] == counts[1]
    assert set(counts[0]) == {"all-reduce"}
    # Every gradient shard has an axis longer than 100. If no communicated array has a
    # dimension of three or more digits, no gradient shard is communicated.
    assert not [result for result, _ in many if re.search(r"[\[,]\d{3,}[,\]]", result)]
