"""Checks that functions can be lowered for every platform.

It covers only the functions that no other test exports with `jax.export`.
"""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext as ox

RAMP = ox.linear(0.0, 1.0, 10)
SCHEDULES = [
    ox.constant(1.0),
    ox.cosine(1.0, 0.0, 10),
    ox.polynomial(1.0, 0.0, 10, 0.5),
    ox.exponential(1.0, 0.9),
    ox.step_decay(1.0, 3),
    ox.noam(1.0),
    ox.warmup_stable_decay(1.0, 2, 3, 4),
    ox.sequence([RAMP, 1.0], [5]),
    ox.repeat(RAMP, 10, mirror=True, decay_rate=0.5),
    ox.shift(RAMP, 2),
    ox.cooldown(RAMP, 5, 5),
]
SCHEDULED_SGD = optax.inject_hyperparams(optax.sgd)(ox.on_weight(RAMP))
TX = ox.accumulate(
    optax.chain(
        ox.collect_statistics(per_leaf=True), ox.clip_by_adaptive_norm(), SCHEDULED_SGD
    ),
    2,
)


def read_metrics(x):
    _, state = TX.update(x, TX.init(x), weight=3)
    state = ox.reset_clipping_stats(state)
    return ox.metrics(state), ox.clipping_stats(state), ox.accumulation_status(state)


FUNCTIONS = {
    "schedules": lambda x: ox.compose(*SCHEDULES, reduction="mean")(x.argmax()),
    "metrics": read_metrics,
    "statistics": ox.gradient_statistics,
    "densify": lambda x: ox.densify(ox.SparseRows(x.argmax(1), x, (100, 3))),
    "segments": lambda x: (
        ox.lengths_reduce(x, x.argmax(0)),
        ox.segment_reduce(x, x.argmax(1), 2),
    ),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_lowers_for_every_platform(function):
    export = jax.export.export(
        jax.jit(lambda x: jax.tree.leaves(function(x))), platforms=["cpu", "cuda", "tpu"]
    )
    assert export(jnp.ones((4, 3))).platforms == ("cpu", "cuda", "tpu")
