"""Tests that `split_by_length` and `pack_by_length` do not change the loss or gradient.

The results of `accumulated_value_and_grad(forward=...)` are compared with those of the
original padded batch.
"""

import functools
import re

import chex
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext as ox
from tests.training.problem import (
    AUX_REDUCTION,
    FSDP,
    PARAMS,
    assert_close,
    compute_coupled_loss,
    compute_mean_loss,
    compute_two_term_loss,
    create_tokens,
    differentiate_one_batch,
    differentiate_padded,
    run_attention_model,
    set_mesh,
)

LENGTH = 8
LENGTHS = [1, 8, 0, 2, 3, 1, 1, 5, 2, 0, 4, 1, 7, 2, 1, 1]
TOKENS = create_tokens(LENGTHS, LENGTH)
SPLITS = {
    "split_batch": lambda tokens, max_tokens: ox.split_batch(
        tokens, max(tokens.size // max_tokens, 1)
    ),
    "buckets": lambda tokens, max_tokens: ox.split_by_length(
        tokens, tokens > 0, max_tokens=max_tokens
    ),
    "packing": lambda tokens, max_tokens: ox.pack_by_length(
        tokens, tokens > 0, max_tokens=max_tokens
    ),
}
by_length = pytest.mark.parametrize("split_fn", [ox.split_by_length, ox.pack_by_length])
needs_four_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")


@functools.partial(jax.jit, static_argnums=0)
def compute_expected(loss, params, tokens):
    return differentiate_padded(loss, run_attention_model, params, tokens)


def create_step(split, max_tokens, loss=compute_coupled_loss, **options):
    value_and_grad = ox.accumulated_value_and_grad(
        loss, forward=run_attention_model, has_aux=True, **options
    )
    return lambda params, tokens: value_and_grad(params, SPLITS[split](tokens, max_tokens))


@st.composite
def draw_tokens(draw, example_count):
    """Uses Hypothesis to draw `example_count` rows of tokens that are padded with zeros.

    The examples have equal or different lengths. The padding is on the right, on the left
    or in the middle.
    """
    length = st.integers(0, LENGTH) | st.integers(0, 2)
    lengths = st.lists(length, min_size=example_count, max_size=example_count)
    lengths = draw(lengths | length.map(lambda x: [x] * example_count))
    tokens = create_tokens(lengths, LENGTH)
    order = draw(st.sampled_from([range(8), range(7, -1, -1), [0, 1, 7, 6, 2, 3, 4, 5]]))
    return tokens[:, list(order)]


@pytest.mark.parametrize(
    ("split", "example_count", "max_tokens", "loss"),
    [
        ("split_batch", 6, 16, compute_coupled_loss),
        ("buckets", 24, 11, compute_two_term_loss),
        ("buckets", 7, 20, compute_coupled_loss),
        ("buckets", 6, 1000, compute_two_term_loss),
        ("packing", 12, 8, compute_two_term_loss),
        ("packing", 7, 30, compute_coupled_loss),
        ("packing", 1, 1000, compute_two_term_loss),
        ("packing", 301, 64, compute_two_term_loss),
    ],
)
def test_equals_the_padded_batch_without_retracing(split, example_count, max_tokens, loss):
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(create_step(split, max_tokens, loss), 1))

    @hypothesis.settings(suppress_health_check=list(hypothesis.HealthCheck))
    @hypothesis.given(draw_tokens(example_count))
    def check_tokens(tokens):
        assert_close(step(PARAMS, tokens), compute_expected(loss, PARAMS, tokens))

    check_tokens()


@pytest.mark.parametrize("sparse", [False, True])
def test_a_mean_loss_over_buckets_equals_the_padded_batch(sparse):
    value_and_grad = ox.accumulated_value_and_grad(
        compute_mean_loss,
        weight=jnp.count_nonzero,
        has_aux=True,
        aux_reduction=AUX_REDUCTION,
        sparse=sparse,
    )
    step = jax.jit(lambda p, x: ox.densify(value_and_grad(p, SPLITS["buckets"](x, 16))))

    @hypothesis.given(draw_tokens(10).filter(np.any))
    def check_tokens(tokens):
        assert_close(step(PARAMS, tokens), differentiate_one_batch(PARAMS, tokens))

    check_tokens()


def test_buckets_with_a_mean_over_examples_and_concatenated_aux():
    def compute_loss(scale, tokens):
        return scale * tokens.sum(axis=1).mean(), tokens

    tokens = np.tile(TOKENS, (2, 1))
    value_and_grad = ox.accumulated_value_and_grad(
        compute_loss, weight=len, has_aux=True, aux_reduction="concat"
    )
    result = jax.jit(value_and_grad)(2.0, ox.split_by_length(tokens, tokens, max_tokens=8))
    assert_close(result, jax.value_and_grad(compute_loss, has_aux=True)(2.0, tokens))


@by_length
def test_works_without_jit(split_fn):
    value_and_grad = ox.accumulated_value_and_grad(
        lambda scale, outputs, tokens: outputs.var(), forward=lambda scale, x, *_: scale * x
    )
    result = value_and_grad(2.0, split_fn(TOKENS, TOKENS > 0, max_tokens=32))
    assert_close(result, (4 * TOKENS.var(), 4 * TOKENS.var()))


@pytest.mark.parametrize(
    ("split_fn", "expected"), [(ox.split_by_length, 54), (ox.pack_by_length, 48)]
)
def test_state_sees_each_token_once_and_little_padding(split_fn, expected):
    def forward(scale, tokens, *arguments):
        assert tokens.size <= 16
        counts = jnp.stack([jnp.count_nonzero(tokens), tokens.size])
        return scale * tokens, arguments[-1] + counts

    value_and_grad = ox.accumulated_value_and_grad(
        lambda scale, outputs, tokens: outputs.var(), forward=forward, has_state=True
    )
    micro_batches = split_fn(TOKENS, TOKENS > 0, max_tokens=16)
    (_, counts), _ = jax.jit(value_and_grad)(1.0, micro_batches, jnp.zeros(2, int))
    assert counts[0] == sum(LENGTHS)
    assert counts[1] <= expected


def test_packing_repeats_values_per_example_and_numbers_segments_and_positions():
    mask = np.array([[0, 0, 1, 1], [1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]], bool)
    batch = {
        "reward": np.arange(4.0),
        "image": np.arange(12.0).reshape(4, 3),
        "channels_first": np.arange(32.0).reshape(4, 2, 4),
    }

    def forward(scale, batch, segment_ids, positions, offset, *, sign):
        return {
            **batch,
            "channels_first": batch["channels_first"].mT,
            "segment_ids": segment_ids,
            "positions": sign * positions + offset,
        }

    def return_outputs(scale, outputs, batch, offset, *, sign):
        return scale, outputs

    axes = {"reward": 1, "image": None, "channels_first": -1}
    value_and_grad = ox.accumulated_value_and_grad(
        return_outputs, forward=forward, has_aux=True
    )
    packed = ox.pack_by_length(batch, mask, max_tokens=4, sequence_axis=axes)
    (_, outputs), grad = jax.jit(value_and_grad)(1.0, packed, 10, sign=-1)
    expected = {
        "reward": mask * batch["reward"][:, None],
        "image": mask[..., None] * batch["image"][:, None],
        "channels_first": mask[..., None] * batch["channels_first"].mT,
        "segment_ids": mask * np.array([[1], [1], [0], [2]]),
        "positions": mask * (11 - mask.cumsum(1)),
    }
    np.testing.assert_equal(jax.device_get((outputs, grad)), (expected, 1))


@pytest.mark.parametrize("data_axis", [None, "data"])
def test_buckets_pad_every_trimmed_axis_of_an_output_and_keep_other_leaves(data_axis):
    def forward(scale, batch):
        tokens = batch["tokens"]
        noise = jax.vmap(jax.random.uniform)(batch["key"])
        return tokens[:, 1:], tokens[:, None] * tokens[..., None], batch["image"], noise

    batch = {
        "tokens": TOKENS,
        "image": np.arange(48.0).reshape(16, 3),
        "key": jax.random.split(jax.random.key(0), 16),
    }
    value_and_grad = ox.accumulated_value_and_grad(
        lambda scale, outputs, batch: (scale, outputs),
        forward=forward,
        has_aux=True,
        data_axis=data_axis,
    )
    micro_batches = ox.split_by_length(
        batch,
        TOKENS > 0,
        max_tokens=16,
        bucket_lengths=[3, 100],
        sequence_axis={"tokens": 1, "image": None, "key": None},
    )
    with set_mesh(data=min(2, jax.device_count())):
        (_, outputs), _ = jax.jit(value_and_grad)(1.0, micro_batches)
    assert_close(outputs, forward(1.0, batch))


@pytest.mark.parametrize("split", SPLITS)
def test_a_sparse_gradient_stays_sparse(split):
    params = {**PARAMS, "table": np.tile(PARAMS["table"], (64, 1))}

    @jax.jit
    def step_fn(params, tokens):
        result, grads = create_step(split, 32, sparse=True)(params, tokens)
        assert len(grads["table"].indices) <= 2 * tokens.size
        return result, ox.densify(grads)

    assert_close(
        step_fn(params, TOKENS), compute_expected(compute_coupled_loss, params, TOKENS)
    )


def test_a_table_that_the_loss_reads_gets_both_gradients():
    def compute_loss(params, outputs, tokens):
        value, aux = compute_two_term_loss(params, outputs, tokens)
        return value + jnp.sum(params["table"] ** 2), aux

    params = {**PARAMS, "table": np.tile(PARAMS["table"], (64, 1))}
    result = jax.jit(create_step("packing", 32, compute_loss, sparse=True))(params, TOKENS)
    assert_close(result, compute_expected(compute_loss, params, TOKENS))


@by_length
def test_float16_with_a_loss_scale_inside_accumulate(split_fn):
    def forward(params, *inputs):
        table = params["table"][inputs[0]] * params["scale"][None, None]
        return (table @ params["head"]).mean(axis=-1) ** 2

    def compute_loss(params, outputs, tokens, scale):
        return scale * 1e-5 * outputs.mean(where=tokens > 0, dtype="float32")

    tx = ox.dynamic_loss_scale(ox.accumulate(optax.sgd(1e5), 2))
    value_and_grad = ox.accumulated_value_and_grad(compute_loss, forward=forward)

    @jax.jit
    def step_fn(params, state, tokens):
        micro_batches = split_fn(tokens, tokens > 0, max_tokens=32)
        half = optax.tree.cast(params, "float16")
        _, grads = value_and_grad(half, micro_batches, ox.loss_scale(state))
        return ox.apply_gradients(tx, grads, state, params, weight=(tokens > 0).sum())

    params, state = PARAMS, tx.init(PARAMS)
    for tokens in np.split(TOKENS, 2):
        params, state = step_fn(params, state, tokens)
    expected = jax.grad(lambda p: compute_loss(p, forward(p, TOKENS), TOKENS, 1e5))(PARAMS)
    error = optax.tree.sub(optax.tree.sub(PARAMS, params), expected)
    assert optax.tree.norm(error) < 5e-3 * optax.tree.norm(expected)


@pytest.mark.optimized
@pytest.mark.parametrize("split", SPLITS)
def test_a_linear_loss_runs_the_forward_pass_once(split):
    def count_forward_passes(loss):
        program = (
            jax.jit(create_step(split, 32, loss)).lower(PARAMS, TOKENS).compile().as_text()
        )
        # The model calls tanh once, so each tanh in the compiled program is one forward
        # pass.
        return len(re.findall(r" tanh\(", program))

    def compute_squared_loss(*arguments):
        value, aux = compute_two_term_loss(*arguments)
        return value**2, aux

    assert (
        2 * count_forward_passes(compute_two_term_loss)
        == count_forward_passes(compute_squared_loss)
        > 0
    )


@needs_four_devices
@pytest.mark.parametrize(
    ("split", "kind", "specs", "options"),
    [
        ("split_batch", "Auto", FSDP, {}),
        ("split_batch", "Explicit", jax.P(), {}),
        ("split_batch", "Explicit", jax.P(), {"data_axis": "data"}),
        ("buckets", "Auto", jax.P(), {}),
        ("buckets", "Auto", FSDP, {"data_axis": "data", "sparse": True}),
        ("buckets", "Explicit", jax.P(), {}),
        ("packing", "Auto", FSDP, {}),
        ("packing", "Auto", jax.P(), {"data_axis": "data"}),
        ("packing", "Explicit", jax.P(), {}),
        ("packing", "Explicit", FSDP, {"data_axis": "data"}),
    ],
)
def test_equals_the_padded_batch_on_a_mesh(split, kind, specs, options):
    expected = compute_expected(compute_coupled_loss, PARAMS, TOKENS)
    step = jax.jit(
        lambda *x: ox.densify(
            create_step(split, 40 if split == "packing" else 32, **options)(*x)
        )
    )
    with set_mesh(kind):
        result = step(*jax.device_put((PARAMS, TOKENS), (specs, jax.P("data"))))
    assert_close(result, expected)


@needs_four_devices
@pytest.mark.parametrize(
    ("split", "check_vma"), [("split_batch", True), ("buckets", False), ("packing", True)]
)
def test_equals_the_padded_batch_inside_shard_map(split, check_vma):
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
    step = jax.shard_map(
        create_step(split, 16, data_axis="data"), **specs, check_vma=check_vma
    )
    with set_mesh():
        result = jax.jit(step)(PARAMS, TOKENS)
    assert_close(result, compute_expected(compute_coupled_loss, PARAMS, TOKENS))


@needs_four_devices
@pytest.mark.parametrize("split", ["buckets", "packing"])
@pytest.mark.parametrize("data_axis", [None, "data"])
def test_each_device_computes_its_part_of_a_micro_batch(split, data_axis):
    step = jax.jit(create_step(split, 32, compute_two_term_loss, data_axis=data_axis))
    with set_mesh():
        arguments = jax.device_put((PARAMS, TOKENS), (jax.P(), jax.P("data")))
        program = step.lower(*arguments).compile().as_text()
    assert set(re.findall(r"f32\[(\d+),\d+,8\]\S* tanh\(", program)) == {"1"}


@needs_four_devices
@by_length
def test_replicas_run_equal_numbers_of_micro_batches_on_sorted_examples(split_fn):
    def forward(scale, tokens, *arguments):
        return scale * tokens, arguments[-1] + 1

    value_and_grad = ox.accumulated_value_and_grad(
        lambda scale, outputs, tokens: outputs.sum(),
        forward=forward,
        has_state=True,
        state_reduction="concat",
        data_axis="data",
    )
    tokens = create_tokens(sorted(LENGTHS), LENGTH)
    with set_mesh():
        (_, counts), _ = jax.jit(value_and_grad)(
            1.0, split_fn(tokens, tokens > 0, max_tokens=32), 0
        )
    assert counts.tolist() == [4 if split_fn is ox.split_by_length else 2] * 4


def run_split(micro_batches, forward=lambda scale, x, *_: scale * x, steps=None, **options):
    value_and_grad = ox.accumulated_value_and_grad(
        lambda p, *_: p, forward=forward, **options
    )
    return jax.jit(value_and_grad)(1.0, micro_batches, steps=steps)


@by_length
@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("mask must have shape", {"mask": LENGTHS}),
        ("mask must have shape", {"mask": TOKENS[1:] > 0}),
        ("at least one example", {"max_tokens": 7}),
        (r"'targets' of shape \(16, 7\)", {"batch": {"targets": TOKENS[:, 1:]}}),
        ("sequence_axis is 0", {"sequence_axis": 0}),
        ("sequence_axis has no entry", {"batch": {"x": TOKENS}, "sequence_axis": {"y": 1}}),
    ],
)
def test_invalid_split_arguments_raise(split_fn, message, arguments):
    with pytest.raises(ValueError, match=message):
        split_fn(**{"batch": TOKENS, "mask": TOKENS > 0, "max_tokens": 16, **arguments})


@pytest.mark.parametrize(
    ("message", "split", "options"),
    [
        ("one entry for each of the", "split_batch", {"forward": lambda p, x: p * x.sum()}),
        ("one entry for each of the", "buckets", {"forward": lambda p, x: p * x.sum(0)}),
        ("one entry for each token", "packing", {"forward": lambda p, x, *_: p * x.sum(1)}),
        (
            "one entry for each of the",
            "split_batch",
            {"forward": lambda p, x: p * x.sum(0)[:2]},
        ),
        ("differ in size, so pass forward", "buckets", {"forward": None}),
        ("pack_by_length needs", "packing", {"forward": None}),
        ("steps cannot be combined", "split_batch", {"steps": 1}),
        ("weight cannot be combined", "buckets", {"weight": jnp.sum}),
        ("pass the state", "buckets", {"has_state": True}),
    ],
)
def test_invalid_forward_or_options_raise(message, split, options):
    with pytest.raises((ValueError, TypeError), match=message):
        run_split(SPLITS[split](TOKENS, 16), **options)


@needs_four_devices
@pytest.mark.parametrize(
    ("message", "split", "example_count", "max_tokens"),
    [
        ("at least 32, got 16", "packing", 16, 16),
        ("multiple of 4, got 6", "buckets", 6, 32),
    ],
)
def test_sizes_that_do_not_fit_the_replicas_raise(
    message, split, example_count, max_tokens
):
    with set_mesh(), pytest.raises(ValueError, match=message):
        run_split(SPLITS[split](TOKENS[:example_count], max_tokens), data_axis="data")
