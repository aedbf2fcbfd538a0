"""Checks loop counts and communication in programs that are compiled for H100s.

The programs call `accumulated_value_and_grad(forward=...)`. These tests need the `h100`
extra.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext as ox
from benchmarks.h100.compiler import get_h100_devices
from benchmarks.h100.counts import count_operations

pytest.importorskip("jax_plugins.xla_cuda12")

SHAPES = {"table": (4096, 512), "head": (512, 4096)}
GRADIENT_BYTES = 4 * sum(map(np.prod, SHAPES.values()))


def compute_token_losses(params, tokens, *packing):
    logits = jnp.tanh(params["table"][tokens]) @ params["head"]
    return jax.nn.logsumexp(logits, axis=-1)


def compute_linear_loss(params, losses, tokens):
    mask = tokens > 0
    return losses.mean(where=mask) + losses.mean(axis=1, where=mask).mean()


def compile_step(split_fn, loss, device_count, **options):
    def step_fn(params, tokens):
        value_and_grad = ox.accumulated_value_and_grad(
            loss, forward=compute_token_losses, **options
        )
        return value_and_grad(params, split_fn(tokens, tokens > 0, max_tokens=2048))

    def create_argument(shape, dtype, *spec):
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec))
        )

    mesh = jax.sharding.Mesh(np.array(get_h100_devices()[:device_count]), "data")
    params = {name: create_argument(shape, "float32") for name, shape in SHAPES.items()}
    tokens = create_argument((64, 256), "int32", "data")
    return jax.jit(step_fn).lower(params, tokens).compile().as_text()


def count_forward_loops(program):
    """Returns the number of loops over micro-batches in the HLO text `program`.

    They are identified as the `while` loops whose trip count is unknown at compile time.
    """
    return sum("known_trip_count" not in x for x in re.findall(r" while\(.*", program))


@pytest.mark.parametrize(
    ("split_fn", "shape_count"), [(ox.split_by_length, 4), (ox.pack_by_length, 1)]
)
def test_eight_replicas_run_one_pass_and_communicate_one_gradient(split_fn, shape_count):
    program = compile_step(split_fn, compute_linear_loss, 8, data_axis="data")
    counts = count_operations(program, iteration_count=8)
    assert 1 <= counts.communicated_bytes / GRADIENT_BYTES <= 1.05
    assert count_forward_loops(program) == shape_count


def test_only_a_nonlinear_loss_runs_a_second_pass():
    losses = compute_linear_loss, lambda *args: compute_linear_loss(*args) ** 2
    programs = [compile_step(ox.pack_by_length, loss, 1) for loss in losses]
    assert list(map(count_forward_loops, programs)) == [1, 2]
