"""Tests that an error is raised only when transformations are in the wrong order."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext as ox
from optax_ext._monitoring import stages
from optax_ext._monitoring.ordering import SECOND_MOMENT_FIELDS, check_transformation_order

chain, scale_loss = optax.chain, ox.dynamic_loss_scale
SGD, ADAM, IDENTITY = optax.sgd(0.1), optax.adam(0.1), optax.identity()
CLIP, OPTAX_CLIP = ox.clip_by_adaptive_norm(), optax.clip_by_global_norm(1.0)
DECAY, SHRINK = optax.add_decayed_weights(1e-4), optax.scale(0.1)
WINDOW, SCALED = ox.accumulate(SGD, 8), scale_loss(SGD)
MASTER, ROUND = ox.master_weights(SGD), ox.round_stochastically()
STATISTICS, SCHEDULE = ox.collect_statistics(), optax.constant_schedule(0.1)
ONLY_A, ONLY_B = {"a": True, "b": False}, {"a": False, "b": True}
FLOAT32 = {"a": jnp.ones(2), "b": jnp.ones(2)}
BFLOAT16 = optax.tree.cast(FLOAT32, jnp.bfloat16)

MESSAGES = {
    "outside_loss_scale": r"stands outside dynamic_loss_scale.*Wrap the whole",
    "chained_after_accumulate": r"follows gradient accumulation.*Put it inside",
    "chained_after_rounding": r"follows master_weights.*Put it inside",
    "low_precision_moments": r"cannot decay.*low_precision_state",
}


def split_params(tx_a, tx_b):
    return optax.partition({"x": tx_a, "y": tx_b}, {"a": "x", "b": "y"})


def get_finding_kinds(tx, params=FLOAT32):
    findings = ox.diagnose(tx.init(params), params=params)
    return [finding.kind for finding in findings if finding.kind != "lost_updates"]


def parametrize_by_kind(cases):
    return pytest.mark.parametrize(
        ("kind", "tx"),
        [
            pytest.param(kind, tx, id=f"{kind}-{index}")
            for kind, transformations in cases.items()
            for index, tx in enumerate(transformations)
        ],
    )


@parametrize_by_kind(
    {
        "outside_loss_scale": [
            ox.accumulate(SCALED, 2),
            ox.skip_spikes(SCALED),
            optax.apply_if_finite(SCALED, 5),
            optax.MultiSteps(SCALED, 2),
            ox.stabilize_optimizer(SCALED),
            scale_loss(SCALED, name="outer"),
            chain(CLIP, SCALED),
            chain(optax.zero_nans(), SCALED),
            chain(optax.trace(0.9), SCALED),
            chain(scale_loss(IDENTITY), WINDOW),
            optax.named_chain(("z", CLIP), ("a", SCALED)),
            split_params(SCALED, SGD),
            split_params(ADAM, ox.stabilize_optimizer(SGD, loss_scale=True)),
        ],
        "chained_after_accumulate": [
            chain(ox.accumulate(IDENTITY, 2), ADAM),
            chain(WINDOW, optax.add_decayed_weights(SCHEDULE)),
            chain(WINDOW, optax.add_noise(0.1, 0.5, key=0)),
            chain(WINDOW, ox.skip_spikes(optax.ema(0.9))),
            chain(optax.MultiSteps(IDENTITY, 2).gradient_transformation(), ADAM),
            chain(optax.apply_every(2), ADAM),
            chain(split_params(WINDOW, SGD), optax.trace(0.9)),
        ],
        "chained_after_rounding": [
            chain(MASTER, optax.scale_by_schedule(SCHEDULE)),
            chain(MASTER, optax.ema(0.9)),
            chain(MASTER, optax.apply_every(2)),
        ],
        "low_precision_moments": [
            chain(ADAM, ROUND),
            ox.skip_spikes(chain(optax.rmsprop(0.1), ROUND)),
            chain(ox.lazy_rows(optax.adagrad(0.1)), ROUND),
        ],
    }
)
def test_mistake_that_the_state_shows_raises_everywhere(kind, tx):
    state = tx.init(BFLOAT16)
    for read in (ox.metrics, ox.fetch_metrics, ox.parameters_moved):
        with pytest.raises(ValueError, match=MESSAGES[kind]):
            read(state)
    with pytest.raises(ValueError, match=MESSAGES[kind]):
        jax.eval_shape(lambda: ox.apply_gradients(tx, BFLOAT16, state, BFLOAT16))
    assert kind in get_finding_kinds(tx, BFLOAT16)


def test_loss_scale_checks_the_order():
    with pytest.raises(ValueError, match=MESSAGES["outside_loss_scale"]):
        ox.loss_scale(chain(CLIP, SCALED).init(FLOAT32))


@parametrize_by_kind(
    {
        "outside_loss_scale": [
            chain(OPTAX_CLIP, SCALED),
            chain(optax.clip(1e6), SCALED),
            chain(DECAY, SCALED),
            chain(optax.stateless(lambda x, _: jax.tree.map(jnp.tanh, x)), SCALED),
            optax.selective_transform(chain(OPTAX_CLIP, SCALED), freeze_mask=ONLY_B),
            optax.inject_hyperparams(lambda x: chain(OPTAX_CLIP, scale_loss(optax.sgd(x))))(
                0.1
            ),
            split_params(SCALED, SHRINK),
        ],
        "chained_after_accumulate": [
            chain(WINDOW, DECAY),
            chain(WINDOW, chain(SHRINK, optax.add_decayed_weights(0.1, mask=ONLY_A))),
            chain(
                ox.stabilize_optimizer(SGD, accumulation_steps=2, freeze_mask=ONLY_B),
                optax.add_decayed_weights(0.1, mask=ONLY_A),
            ),
            optax.named_chain(("window", WINDOW), ("decay", DECAY)),
            scale_loss(chain(WINDOW, DECAY)),
            ox.skip_spikes(chain(WINDOW, DECAY)),
            split_params(chain(WINDOW, DECAY), SGD),
        ],
        "chained_after_rounding": [
            chain(MASTER, SHRINK),
            chain(SGD, ROUND, SHRINK),
            chain(ox.stabilize_optimizer(SGD), DECAY),
            ox.accumulate(chain(MASTER, SHRINK), 2),
            optax.MultiSteps(chain(SGD, ROUND, DECAY), 2),
            ox.stabilize_optimizer(chain(SGD, ROUND, SHRINK)),
        ],
    }
)
def test_stateless_mistake_raises_if_the_optimizer_is_known(kind, tx):
    state = tx.init(BFLOAT16)
    with pytest.raises(ValueError, match=MESSAGES[kind]):
        jax.eval_shape(lambda: check_transformation_order(state, tx, BFLOAT16))
    check_transformation_order(state)


@pytest.mark.parametrize(
    "tx", [chain(OPTAX_CLIP, SCALED), chain(WINDOW, DECAY), chain(SGD, ROUND, SHRINK)]
)
def test_apply_gradients_raises_for_stateless_mistakes(tx):
    with pytest.raises(ValueError, match="A stateless transformation"):
        jax.eval_shape(lambda x: ox.apply_gradients(tx, x, tx.init(x), x), BFLOAT16)


class LoggerState(NamedTuple):
    last_norm: Any


LOGGER = optax.GradientTransformation(
    lambda params: LoggerState(jnp.zeros(())),
    lambda updates, state, params=None: (updates, LoggerState(optax.tree.norm(updates))),
)
FULL = {"accumulation_steps": 2, "loss_scale": True, "freeze_mask": ONLY_B}


@pytest.mark.parametrize(
    "tx",
    [
        ox.stabilize_optimizer(optax.adamw(SCHEDULE), **FULL),
        ox.stabilize_optimizer(chain(ADAM, ROUND), **FULL),
        ox.stabilize_optimizer(chain(ox.low_precision_state(ADAM), ROUND), **FULL),
        ox.stabilize_optimizer(optax.contrib.schedule_free_adamw(0.1), **FULL),
        ox.stabilize_optimizer(optax.inject_hyperparams(optax.adam)(SCHEDULE), **FULL),
        optax.inject_hyperparams(lambda x: ox.accumulate(optax.sgd(x), 2))(0.1),
        optax.selective_transform(SCALED, freeze_mask=ONLY_B),
        split_params(SCALED, optax.set_to_zero()),
        split_params(SCALED, scale_loss(SGD, name="second")),
        split_params(WINDOW, optax.adamw(0.1)),
        split_params(MASTER, SGD),
        chain(optax.masked(WINDOW, ONLY_A), optax.masked(optax.adamw(0.1), ONLY_B)),
        chain(scale_loss(ox.accumulate(MASTER, 2)), STATISTICS),
        chain(optax.scale_by_adam(), CLIP, WINDOW),
        chain(WINDOW, ROUND),
        chain(SGD, ROUND, SHRINK, ROUND),
        chain(scale_loss(IDENTITY), CLIP, SGD),
        chain(optax.freeze(ONLY_B), ox.skip_spikes(ADAM)),
        chain(ox.skip_spikes(CLIP), SGD),
    ],
)
def test_correct_order_has_no_error_and_no_finding(tx):
    check_transformation_order(tx.init(BFLOAT16), tx, BFLOAT16)
    assert get_finding_kinds(tx, BFLOAT16) == []


@pytest.mark.parametrize(
    "tx", [chain(MASTER, SHRINK), chain(ADAM, ROUND, optax.ema(0.9)), chain(MASTER, DECAY)]
)
def test_anything_may_follow_rounding_of_float32_parameters(tx):
    check_transformation_order(tx.init(FLOAT32), tx, FLOAT32)
    check_transformation_order(tx.init(FLOAT32))
    assert get_finding_kinds(tx) == []


@parametrize_by_kind(
    {
        "outside_loss_scale": [
            chain(IDENTITY, SCALED),
            chain(SHRINK, SCALED),
            chain(optax.freeze(ONLY_B), SCALED),
            chain(LOGGER, SCALED),
            chain(optax.stateless(lambda x, _: jax.lax.pmean(x, "data")), SCALED),
            chain(STATISTICS, SCALED),
        ],
        "chained_after_accumulate": [
            chain(WINDOW, IDENTITY),
            chain(ox.accumulate(IDENTITY, 2), OPTAX_CLIP, SGD),
            chain(ox.accumulate(IDENTITY, 2), optax.adagrad(0.1)),
            chain(ox.accumulate(IDENTITY, 2), ox.lazy_rows(optax.sgd(0.1, 0.9))),
            chain(WINDOW, optax.add_decayed_weights(0.0)),
            chain(WINDOW, optax.scale_by_schedule(SCHEDULE)),
            chain(WINDOW, LOGGER),
            optax.inject_hyperparams(lambda x: ox.accumulate(optax.sgd(x), 2))(SCHEDULE),
            optax.contrib.schedule_free(WINDOW, 0.1),
        ],
        "chained_after_rounding": [
            chain(MASTER, IDENTITY),
            chain(MASTER, optax.freeze(ONLY_B)),
            chain(SGD, ROUND, optax.keep_params_nonnegative()),
        ],
        "chained_before_skip": [
            chain(CLIP, ox.skip_spikes(ADAM)),
            chain(OPTAX_CLIP, ox.skip_spikes(ADAM)),
            chain(optax.scale_by_adam(), ox.skip_spikes(SGD)),
        ],
        "chained_after_skip": [
            chain(ox.skip_spikes(CLIP), optax.adamw(0.1)),
            chain(scale_loss(IDENTITY), ADAM),
            chain(optax.apply_if_finite(IDENTITY, 5), ADAM),
        ],
    }
)
def test_order_that_may_be_correct_is_only_a_finding(kind, tx):
    check_transformation_order(tx.init(BFLOAT16), tx, BFLOAT16)
    assert get_finding_kinds(tx, BFLOAT16) == [kind]


def test_order_is_checked_inside_an_nnx_optimizer():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Dict(a=nnx.Param(jnp.ones(2)))
    with pytest.raises(ValueError, match=MESSAGES["chained_after_accumulate"]):
        ox.metrics(nnx.Optimizer(model, chain(WINDOW, ADAM), wrt=nnx.Param))


def test_check_does_not_traverse_trees_of_moments():
    @jax.tree_util.register_pytree_node_class
    class Params:
        flatten_count = 0

        def tree_flatten(self):
            Params.flatten_count += 1
            return (), None

        @classmethod
        def tree_unflatten(cls, aux, children):
            return cls()

    tx = ox.stabilize_optimizer(ADAM, accumulation_steps=2, loss_scale=True)
    state, Params.flatten_count = tx.init(Params()), 0
    check_transformation_order(state, tx, Params())
    assert Params.flatten_count == 0


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.MultiSteps(tx, 2),
        lambda tx: optax.contrib.schedule_free(tx, 0.1),
        optax.contrib.mechanize,
        lambda tx: optax.lookahead(tx, 2, 0.5),
        lambda tx: optax.contrib.sam(tx, SGD),
        optax.contrib.split_real_and_imaginary,
    ],
)
def test_inner_states_of_optax_wrappers_are_found(wrap):
    state = jax.eval_shape(wrap(MASTER).init, jnp.ones(2))
    assert ox.MasterWeightsState in [type(x.state) for x in stages.iterate_stages(state)]


def test_second_moment_fields_exist_in_optax():
    optimizers = optax.adam, optax.adagrad, optax.adafactor, optax.contrib.prodigy
    state = jax.eval_shape(chain(*(create(0.1) for create in optimizers)).init, jnp.ones(2))
    fields = {name for x in stages.iterate_stages(state) for name in x.state._fields}
    assert fields >= set(SECOND_MOMENT_FIELDS)


@pytest.mark.parametrize(
    ("message", "tx"),
    [
        (
            "outside dynamic_loss_scale",
            chain(optax.masked(SCALED, ONLY_A), optax.masked(SGD, ONLY_B)),
        ),
        (
            "outside dynamic_loss_scale",
            chain(optax.masked(ADAM, ONLY_B), optax.masked(SCALED, ONLY_A)),
        ),
        ("skips steps", chain(ox.skip_spikes(IDENTITY), DECAY, SGD)),
    ],
)
def test_partial_loss_scale_and_weight_decay_after_a_skip_raise(message, tx):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda x: ox.apply_gradients(tx, x, tx.init(x), x), FLOAT32)
