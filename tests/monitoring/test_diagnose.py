"""Tests `diagnose` on synthetic gradients that each have one known problem."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.helpers import sample_lognormal

STEPS = 60
NOISE = np.random.default_rng(0).standard_normal((STEPS, 64)).astype(np.float32)
PER_LEAF = ox.collect_statistics(per_leaf=True)
GUARDS = {
    "clip": ox.clip_by_adaptive_norm(),
    "skip": ox.skip_spikes(optax.sgd(0.1)),
    "accumulate": ox.accumulate(optax.sgd(0.1), 2),
}


def create_runner(tx):
    """Returns a jitted function that runs `tx` on many steps and returns its final state.

    The function takes a gradient tree whose leaves have one slice of axis 0 for each step.
    """

    @jax.jit
    def run_scan(grads):
        state = tx.init(jax.tree.map(lambda g: g[0], grads))
        return jax.lax.scan(lambda s, g: (tx.update(g, s)[1], None), state, grads)[0]

    return run_scan


def get_kinds(state, **options):
    return [finding.kind for finding in ox.diagnose(state, **options)]


def replace_values(values, index, value):
    values = values.copy()
    values[index] = value
    return values


def create_layers(**scales):
    return {name: {"kernel": NOISE * scales.get(name, 0.01)} for name in "abcde"}


run_per_leaf = create_runner(PER_LEAF)


@pytest.mark.parametrize("name", GUARDS)
def test_repeated_nonfinite_gradients_are_reported(name):
    run_scan, norms = create_runner(GUARDS[name]), sample_lognormal(0, STEPS)
    assert get_kinds(run_scan(norms)) == []
    assert get_kinds(run_scan(replace_values(norms, np.s_[-2:], np.nan))) == []

    (finding,) = ox.diagnose(run_scan(replace_values(norms, np.s_[-20:], np.nan)))
    assert (finding.kind, finding.name, finding.value) == ("nonfinite_streak", name, 20)
    assert "stopped: the last 20" in str(finding)
    assert "per_leaf=True" in str(finding)

    (finding,) = ox.diagnose(run_scan(replace_values(norms, np.s_[::4], np.inf)))
    assert (finding.kind, finding.value) == ("frequent_nonfinite", 15)


def test_nonfinite_leaves_are_named_once():
    grads = create_layers(
        b=replace_values(np.ones((STEPS, 1), np.float32), np.s_[-7:], np.nan)
    )
    unguarded = run_per_leaf(grads)
    (finding,) = ox.diagnose(unguarded)
    assert (finding.name, finding.leaves) == ("grad", ("b/kernel",))
    assert "passed on" in finding.problem

    (finding,) = ox.diagnose((unguarded, create_runner(GUARDS["clip"])(grads)))
    assert (finding.name, finding.leaves) == ("clip", ("b/kernel",))
    assert "1 of 5 leaves: b/kernel" in str(finding)


def test_fixed_threshold_that_clips_nearly_every_step_is_reported():
    run_scan, norms = (
        create_runner(ox.clip_by_adaptive_norm(1.0)),
        sample_lognormal(0, STEPS),
    )
    assert get_kinds(run_scan(norms)) == []
    state = run_scan(3 * norms)
    (finding,) = ox.diagnose(state)
    assert (finding.kind, finding.value) == ("frequent_clipping", 1)
    assert "60 of 60" in finding.problem
    assert (
        get_kinds(state, min_steps=STEPS + 1)
        == get_kinds(ox.reset_clipping_stats(state))
        == []
    )


def test_quantile_rule_is_reported_only_if_it_removes_most_of_the_norm():
    rule = ox.quantile_threshold()
    run_scan = create_runner(ox.clip_by_adaptive_norm(rule, per_leaf=True, max_norm=10))
    grads = [sample_lognormal(seed, STEPS) for seed in range(3)]
    assert ox.clipping_stats(run_scan(grads)).clipping_frequency > 0.95
    assert get_kinds(run_scan(grads)) == []
    assert get_kinds(run_scan([100 * g for g in grads])) == ["frequent_clipping"]


def test_frequent_and_consecutive_skips_are_reported():
    run_scan, norms = (
        create_runner(ox.skip_spikes(optax.sgd(0.1), 5.0)),
        sample_lognormal(0, 200),
    )
    assert get_kinds(run_scan(replace_values(norms, np.s_[::50], 9))) == []
    (finding,) = ox.diagnose(run_scan(replace_values(norms, np.s_[::5], 9)))
    assert (finding.kind, finding.value) == ("frequent_skips", 0.2)
    (finding,) = ox.diagnose(run_scan(replace_values(norms, np.s_[80:], 9)))
    assert (finding.kind, finding.value) == ("skip_streak", 120)


@pytest.mark.parametrize(
    ("scales", "kind", "leaves", "value"),
    [
        ({"b": 0}, "dead_leaves", "b", 1),
        ({"b": 1e-10}, "vanishing_leaves", "b", 1e-8),
        ({"b": 1e3, "d": 1e4}, "exploding_leaves", "db", 1e6),
        ({"a": 1e-11, "b": 1e-12, "c": 1e-10}, "vanishing_leaves", "bac", 1e-10),
    ],
)
def test_leaf_far_from_the_others_is_reported(scales, kind, leaves, value):
    (finding,) = ox.diagnose(run_per_leaf(create_layers(**scales)))
    assert (finding.kind, finding.value) == (kind, pytest.approx(value, 1e-3, abs=0))
    assert finding.leaves == tuple(f"{leaf}/kernel" for leaf in leaves)
    assert finding.leaves[0] in str(finding)


@pytest.mark.parametrize("scale", [0, 1e-12, 1, 1e12])
def test_similar_leaves_are_healthy_at_any_scale(scale):
    assert get_kinds(run_per_leaf(create_layers(**dict.fromkeys("abcde", scale)))) == []


def test_zero_bias_gradient_is_healthy_only_if_its_kernel_is():
    run_scan = create_runner(ox.collect_statistics(stacked=True))

    def create_stack(kernel, bias):
        noise = NOISE.reshape(STEPS, 2, 32)
        return {"kernel": noise * np.c_[[kernel, 1]], "bias": noise[..., :4] * bias}

    assert (
        get_kinds(run_scan({"key": create_stack(1, 1e-9)}))
        == get_kinds(run_scan({"key": create_stack(1, 0)}))
        == []
    )
    (finding,) = ox.diagnose(run_scan({"key": create_stack(0, 0)}))
    assert finding.leaves == ("key/bias/0", "key/kernel/0")


def test_leaves_are_compared_only_in_statistics_of_gradients():
    state = {"update": run_per_leaf(create_layers(b=0))["grad_"]}
    assert get_kinds(state) == []
    assert get_kinds(state, gradients="update") == ["dead_leaves"]
    assert get_kinds({"grad": state["update"]}, gradients=[]) == []


@pytest.mark.parametrize("accumulate", [ox.accumulate, optax.MultiSteps])
def test_micro_batches_do_not_count_toward_min_steps(accumulate):
    inner = accumulate(optax.sgd(0.1), 30).init(1.0)
    assert get_kinds((run_per_leaf(create_layers(b=0)), inner)) == []


def test_batch_size_far_from_the_noise_scale_is_reported():
    run_scan = create_runner(ox.accumulate(optax.sgd(0.1), ox.by_noise_scale(2, 4)))
    noise = np.random.default_rng(0).standard_normal((240, 64)).astype(np.float32)
    assert get_kinds(run_scan(1 + 2 * noise)) == []
    assert get_kinds(run_scan(noise)) == ["batch_too_small"]
    assert get_kinds(run_scan(noise), min_steps=1000) == []
    (finding,) = ox.diagnose(run_scan(1 + 0.1 * noise))
    assert (finding.kind, finding.value) == ("batch_too_large", pytest.approx(0.005, 0.1))


def test_healthy_run_has_no_findings_at_any_step():
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, 2000, (STEPS, 8, 4))

    def sample_normal(*shape):
        return (rng.standard_normal(shape) / 3).astype(np.float32)

    params = {
        "table": sample_normal(2000, 8),
        "gain": np.ones(8, np.float32),
        "key": {"kernel": sample_normal(8, 8), "bias": np.zeros(8, np.float32)},
        "lora": {"down": sample_normal(8, 2), "up": np.zeros((2, 8), np.float32)},
    }

    def compute_loss(p, batch):
        x = p["table"][batch] * p["gain"][None, None]
        keys = x @ p["key"]["kernel"] + p["key"]["bias"][None, None]
        x += jax.nn.softmax(x @ keys.mT) @ x + x @ p["lora"]["down"] @ p["lora"]["up"]
        return jnp.mean((x - 1) ** 2)

    adam = optax.adam(ox.linear(0.0, 1e-4, 1000))
    tx = optax.chain(PER_LEAF, adam, ox.collect_statistics("update", per_leaf=True))

    def run_step(carry, batch):
        updates, state = tx.update(jax.grad(compute_loss)(carry[0], batch), carry[1])
        return (optax.apply_updates(carry[0], updates), state), state

    run_scan = jax.jit(lambda p: jax.lax.scan(run_step, (p, tx.init(p)), tokens)[1])
    stacked, structure = jax.tree.flatten(jax.device_get(run_scan(params)))
    states = [structure.unflatten(leaves) for leaves in zip(*stacked, strict=True)]
    assert [get_kinds(state) for state in states] == [[]] * STEPS
    # LoRA's "up" matrix starts at zero, so the "down" matrix has a zero gradient at first.
    # `diagnose` reports that with `min_steps=1`, but not with the default `min_steps`.
    assert ox.diagnose(states[1], min_steps=1)[0].leaves == ("lora/down",)


def test_nnx_optimizer_can_be_diagnosed():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Dict(a=nnx.Param(jnp.ones(2)), b=nnx.Param(jnp.zeros(2)))
    optimizer = nnx.Optimizer(model, ox.accumulate(PER_LEAF, 1), wrt=nnx.Param)
    assert get_kinds(optimizer, min_steps=1) == []
    run_step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))
    for _ in range(2):
        run_step(model, optimizer)
    assert [finding.leaves for finding in ox.diagnose(optimizer, min_steps=1)] == [("b",)]


def test_errors_name_the_cause():
    state = PER_LEAF.init(1.0)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(ox.diagnose)(state)
    with pytest.raises(ValueError, match="nothing to diagnose in this dict"):
        ox.diagnose({"w": 1.0})
    with pytest.raises(ValueError, match="one run at a time"):
        ox.diagnose(jax.tree.map(lambda x: np.stack([x, x]), state))
    with pytest.raises(ValueError, match=r"gradients must be one of \['grad'\], got 'g'"):
        ox.diagnose(state, gradients="g")
    with pytest.raises(ValueError, match="min_steps must be"):
        ox.diagnose(state, min_steps=0)


def test_run_with_only_zero_gradients_is_reported():
    run_scan = create_runner(GUARDS["clip"])
    assert get_kinds(run_scan(np.zeros(STEPS, np.float32))) == ["zero_gradients"]
    assert get_kinds(run_scan(replace_values(np.zeros(STEPS, np.float32), 3, 1.0))) == []


def test_rare_nonfinite_micro_batch_in_long_windows_is_not_reported():
    run_scan = create_runner(ox.accumulate(optax.sgd(0.1), 64))
    assert (
        get_kinds(
            run_scan(replace_values(sample_lognormal(0, 64 * STEPS), np.s_[::500], np.nan))
        )
        == []
    )


def test_frequent_nonfinite_micro_batches_are_reported_after_the_window_grows():
    run_scan = create_runner(
        ox.accumulate(optax.sgd(0.1), ox.by_rules(1, (lambda s: s >= 160, 64)))
    )
    norms = replace_values(sample_lognormal(0, 210), np.s_[::5], np.nan)
    assert get_kinds(run_scan(norms)) == ["frequent_nonfinite"]


RULES = [
    3.0,
    ox.quantile_threshold(),
    ox.zscore_threshold(),
    ox.ema_threshold(),
    ox.geometric_threshold(),
]


@pytest.mark.parametrize("rule", RULES)
def test_rule_that_keeps_clipping_a_rare_class_is_reported(rule):
    run_scan, norms = (
        create_runner(ox.clip_by_adaptive_norm(rule)),
        sample_lognormal(0, 2000),
    )
    assert (
        get_kinds(run_scan(norms))
        == get_kinds(run_scan(replace_values(norms, np.s_[500::500], 1e6)))
        == []
    )
    state = run_scan(replace_values(norms, np.s_[150::100], 20))
    (finding,) = ox.diagnose(state)
    assert (finding.kind, finding.value) == ("recurring_clipping", pytest.approx(0.01, 0.2))
    assert "spike_threshold" in finding.advice
    assert get_kinds(ox.reset_clipping_stats(state)) == []


def test_rule_that_keeps_skipping_a_rare_class_is_reported():
    norms = replace_values(sample_lognormal(0, 2000), np.s_[150::100], 20)
    strict = ox.skip_spikes(optax.sgd(0.1), ox.quantile_threshold(0.5, multiplier=4))
    (finding,) = ox.diagnose(create_runner(strict)(norms))
    assert (finding.kind, finding.value) == ("recurring_skips", 19 / 2000)
    assert get_kinds(create_runner(GUARDS["skip"])(norms)) == []


def test_few_clipped_batches_that_dominate_the_gradient_are_reported():
    run_scan, norms = (
        create_runner(ox.clip_by_adaptive_norm(3.0)),
        sample_lognormal(0, 10_000),
    )
    assert get_kinds(run_scan(replace_values(norms, np.s_[::900], 20))) == []
    assert get_kinds(run_scan(replace_values(norms, np.s_[::900], 5000))) == [
        "recurring_clipping"
    ]


def test_small_leaf_that_keeps_being_clipped_is_named():
    head = replace_values(sample_lognormal(0, 500), np.s_[::20], 1000) / 1e6
    run_scan = create_runner(ox.clip_by_adaptive_norm(ox.ema_threshold(), per_leaf=True))
    (finding,) = ox.diagnose(run_scan({"body": sample_lognormal(1, 500), "head": head}))
    assert (finding.kind, finding.leaves) == ("recurring_clipping", ("head",))


def test_default_clip_reports_a_clipped_class_but_not_broad_noise():
    run_scan = create_runner(GUARDS["clip"])
    assert get_kinds(run_scan(sample_lognormal(0, 2000, 0.7))) == []
    (finding,) = ox.diagnose(
        run_scan(replace_values(sample_lognormal(0, 2000), np.s_[::100], 8))
    )
    assert "lower the max_removed" in finding.advice


def test_rule_that_removes_most_of_the_gradient_is_reported():
    run_scan = create_runner(
        ox.clip_by_adaptive_norm(ox.quantile_threshold(0.5, multiplier=0.4))
    )
    assert get_kinds(run_scan(sample_lognormal(0, 200))) == ["frequent_clipping"]


@pytest.mark.parametrize(("name", "measured"), [("clip", True), ("skip", False)])
def test_frozen_leaves_that_dominate_the_norm_are_reported(name, measured):
    def freeze_layer_b(tx):
        return optax.selective_transform(tx, freeze_mask={x: x == "b" for x in "abcde"})

    def add_guard(tx):
        return ox.skip_spikes(tx) if name == "skip" else optax.chain(GUARDS["clip"], tx)

    # `diagnose` can identify a frozen leaf from Adam's moments. SGD has no moments, so with
    # SGD the chain also collects statistics of the updates.
    inner = optax.sgd(0.1) if measured else optax.adam(0.1)
    last = ox.collect_statistics("update", per_leaf=True) if measured else optax.identity()
    run_misordered = create_runner(
        optax.chain(PER_LEAF, add_guard(freeze_layer_b(inner)), last)
    )
    run_ordered = create_runner(
        optax.chain(PER_LEAF, freeze_layer_b(add_guard(inner)), last)
    )
    (finding,) = ox.diagnose(run_misordered(create_layers(b=10)))
    assert (finding.kind, finding.name, finding.leaves) == (
        "frozen_leaves",
        name,
        ("b/kernel",),
    )
    assert (
        get_kinds(run_misordered(create_layers()))
        == get_kinds(run_ordered(create_layers(b=10)))
        == []
    )


def test_float32_leaves_without_master_copies_are_not_taken_for_frozen():
    mask = {name: name == "b" for name in "abcde"}
    tx = ox.stabilize_optimizer(optax.sgd(0.1), statistics=PER_LEAF, freeze_mask=mask)
    assert get_kinds(create_runner(tx)(create_layers(b=10))) == []
