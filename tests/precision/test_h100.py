"""Checks the costs of half-precision optimizer steps that are compiled for an H100.

These tests need the `h100` extra.
"""

import re

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext as ox
from benchmarks.h100.compiler import get_h100_devices
from benchmarks.h100.counts import count_operations

pytest.importorskip("jax_plugins.xla_cuda12")

GPT2_BLOCK = [(768, 2304), (2304,), (768, 768), (768,), (768, 3072), (3072,), (3072, 768)]
ADAMW = optax.chain(ox.low_precision_state(optax.adamw(1e-4)), ox.round_stochastically())


def compile_step(tx, shapes):
    """Compiles a step of `tx` for an H100, on bfloat16 parameters with `shapes`.

    Returns the compiled step, and the parameters and state as `ShapeDtypeStruct`s.
    """
    sharding = jax.sharding.SingleDeviceSharding(get_h100_devices()[0])
    params = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    params, state = jax.tree.map(
        lambda x: x.update(sharding=sharding), (params, jax.eval_shape(tx.init, params))
    )
    step = jax.jit(lambda p, s, g: ox.apply_gradients(tx, g, s, p), donate_argnums=(0, 1))
    return step.lower(params, state, params).compile(), params, state


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(ox.clip_by_adaptive_norm(), ADAMW),
        ox.stabilize_optimizer(ADAMW, statistics=False),
    ],
    ids=["clip", "skip and clip"],
)
def test_adamw_moves_17_bytes_a_parameter_and_stores_6(tx):
    compiled, params, state = compile_step(tx, GPT2_BLOCK)
    param_count = sum(param.size for param in params)
    stored_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((params, state)))
    counts = count_operations(compiled.as_text())
    assert counts.memory_bytes <= 17 * param_count
    assert counts.host_sync_count == 0
    assert stored_bytes <= 6.01 * param_count
    assert compiled.memory_analysis().temp_size_in_bytes <= 0.01 * param_count


def test_leaves_of_one_shape_have_identical_kernels():
    """Checks that parameters of equal shape are updated by kernels with equal constants.

    XLA compiles identical kernels only once, which keeps the compile time low.
    """
    compiled, _, _ = compile_step(ADAMW, [(768, 768)] * 3)
    kernels = re.findall(
        r"(?ms)^%fused[^\n]*-> \(?bf16\[768,768\].*?^}", compiled.as_text()
    )
    constants = [sorted(re.findall(r"constant\((.*?)\)", kernel)) for kernel in kernels]
    assert len(constants) == 3
    assert constants[0] == constants[1] == constants[2]
