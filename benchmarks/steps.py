"""Benchmarks transformer training steps of 8 micro-batches and one optimizer update."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import optax_ext as ox
from benchmarks.harness import BenchmarkCase, Implementation, get_fsdp_specs
from benchmarks.transformations import ADAMW, OPTAX_CLIP, STABILIZED_ADAMW
from benchmarks.trees import get_transformer_shapes, make_random_arrays

MICRO_BATCH_COUNT, HEAD_SIZE = 8, 64


def apply_dense(layer: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    return x @ layer["kernel"] + layer["bias"][None, None]


def apply_layer_norm(gain: jax.Array, x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x) * (1 + gain[None, None])


def apply_block(block: Any, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """Applies causal self-attention, further restricted by `mask`, and then an MLP."""
    heads = apply_dense(block["qkv"], apply_layer_norm(block["norms"][0], x))
    query, key, value = jnp.split(heads.reshape(*x.shape[:2], -1, HEAD_SIZE), 3, axis=2)
    attended = jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True)
    x += apply_dense(block["out"], attended.reshape(x.shape))
    hidden = jax.nn.gelu(apply_dense(block["up"], apply_layer_norm(block["norms"][1], x)))
    return x + apply_dense(block["down"], hidden)


class Model(NamedTuple):
    """The sizes of a transformer and its micro-batches, and the dtype it computes in."""

    width: int
    layer_count: int
    vocabulary_size: int
    micro_batch_size: int
    length: int
    dtype: str = "float32"

    def make_params(self) -> Any:
        shapes = get_transformer_shapes(self.width, self.layer_count, self.vocabulary_size)
        shapes["head"] = (self.width, self.vocabulary_size)
        return make_random_arrays(shapes, 0, 0.02, "float32")

    def make_micro_batches(self) -> jax.Array:
        """Returns token ids of shape `[MICRO_BATCH_COUNT, micro_batch_size, length]`.

        Up to half of each example is padding, which has the id 0.
        """
        shape = (MICRO_BATCH_COUNT, self.micro_batch_size, self.length)
        key = jax.random.key(1)
        lengths = jax.random.randint(
            key, (*shape[:2], 1), self.length // 2, self.length + 1
        )
        tokens = jax.random.randint(key, shape, 1, self.vocabulary_size)
        return jnp.where(jnp.arange(self.length)[None, None] < lengths, tokens, 0)

    def cast_params(self, params: Any) -> Any:
        return optax.tree.cast(params, self.dtype)

    def compute_loss(self, params: Any, tokens: jax.Array) -> jax.Array:
        params = self.cast_params(params)
        x = params["embed"][jnp.pad(tokens[:, :-1], ((0, 0), (1, 0)))]
        for block in params["blocks"]:
            x = apply_block(block, x)
        logits = (x @ params["head"]).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens)
        return losses.mean(where=tokens > 0)

    def compute_summed_gradient(self, params: Any, tokens: jax.Array) -> Any:
        """Returns the gradient of the sum, not the mean, of the per-token losses."""
        token_count = jnp.count_nonzero(tokens)
        return jax.grad(lambda p: self.compute_loss(p, tokens) * token_count)(params)


@jax.jit
def get_gradient_direction(state: Any) -> Any:
    """Returns Adam's first moment in `state`, divided by its global norm.

    After the first update, this equals the normalized gradient, regardless of clipping. It
    can therefore be compared between optimizers that clip to different thresholds.
    """
    nodes = jax.tree.leaves(state, lambda x: isinstance(x, optax.ScaleByAdamState))
    (moment,) = (x.mu for x in nodes if isinstance(x, optax.ScaleByAdamState))
    return optax.tree.scale(1 / optax.tree.norm(moment), moment)


def make_training_step(
    name: str, model: Model, tx: Any, grad_fn: Callable[[Any, jax.Array], Any]
) -> Implementation:
    def init() -> Any:
        params = model.make_params()
        return params, tx.init(params)

    def run_step(carry: Any, tokens: jax.Array) -> Any:
        params, state = carry
        return ox.apply_gradients(tx, grad_fn(params, tokens), state, params)

    return Implementation(name, run_step, init, lambda x: get_gradient_direction(x[1]))


def make_accumulated_step(model: Model, data_axis: str | None = None) -> Implementation:
    value_and_grad = ox.accumulated_value_and_grad(
        model.compute_loss, weight=jnp.count_nonzero, data_axis=data_axis
    )

    def grad_fn(params: Any, micro_batches: jax.Array) -> Any:
        return value_and_grad(model.cast_params(params), micro_batches)[1]

    return make_training_step("", model, STABILIZED_ADAMW, grad_fn)


def make_scan_step(model: Model, gather_once: bool = False) -> Implementation:
    """Returns a baseline training step that sums micro-batch gradients in a `scan`.

    If `gather_once` is true, the parameters are replicated on all devices before the
    `scan`.
    """

    def grad_fn(params: Any, micro_batches: jax.Array) -> Any:
        zeros = optax.tree.zeros_like(params)
        if gather_once:
            replicated = jax.NamedSharding(jax.typeof(micro_batches).sharding.mesh, jax.P())
            params, zeros = jax.lax.with_sharding_constraint(
                (model.cast_params(params), zeros), replicated
            )

        def add_gradient(total: Any, tokens: jax.Array) -> Any:
            return optax.tree.add(
                total, model.compute_summed_gradient(params, tokens)
            ), None

        total, _ = jax.lax.scan(add_gradient, zeros, micro_batches)
        return optax.tree.scale(1 / jnp.count_nonzero(micro_batches), total)

    name = "a hand-written `scan`" + (", gathered once" if gather_once else "")
    return make_training_step(name, model, OPTAX_CLIP, grad_fn)


def make_optax_microbatch_step(model: Model) -> Implementation:
    sum_fn = optax.microbatch(model.compute_summed_gradient, 1, model.micro_batch_size)

    def grad_fn(params: Any, micro_batches: jax.Array) -> Any:
        batch = jax.lax.collapse(micro_batches.swapaxes(0, 1), 0, 2)
        return optax.tree.scale(1 / jnp.count_nonzero(batch), sum_fn(params, batch))

    return make_training_step("`optax.microbatch`", model, OPTAX_CLIP, grad_fn)


def _get_partition_specs(arguments: tuple, fsdp: bool) -> tuple:
    """Returns `PartitionSpec`s for a step's `arguments`, which are `(carry, tokens)`.

    `tokens` is sharded along its example axis. `carry`, the parameters and optimizer state,
    is sharded if `fsdp` is true and replicated otherwise.
    """
    carry, tokens = arguments
    carry_specs = get_fsdp_specs(carry) if fsdp else jax.tree.map(lambda _: jax.P(), carry)
    return carry_specs, jax.P(*[None] * (tokens.ndim - 2), "x")


def make_case(
    name: str,
    model: Model,
    implementation: Implementation,
    baseline: Implementation,
    fsdp: bool = False,
) -> BenchmarkCase:
    params = jax.eval_shape(model.make_params)
    return BenchmarkCase(
        name,
        implementation,
        baseline,
        lambda: [model.make_micro_batches()],
        # The float32 tolerance allows for TF32, the format with a 10-bit mantissa in which
        # a GPU multiplies float32 matrices.
        tolerance=5e-3 if model.dtype == "float32" else 0.05,
        data_bytes=4 * sum(leaf.size for leaf in jax.tree.leaves(params)),
        iteration_count=MICRO_BATCH_COUNT,
        get_partition_specs=functools.partial(_get_partition_specs, fsdp=fsdp),
    )


def make_cases(model: Model) -> Iterator[BenchmarkCase]:
    implementation = make_accumulated_step(model)
    for baseline in (make_scan_step(model), make_optax_microbatch_step(model)):
        yield make_case("In one step", model, implementation, baseline)

    # The next case calls the optimizer once for each micro-batch. `optax.MultiSteps` cannot
    # weight micro-batches by their token counts, so `tx` gets no weights either.
    grad_fn = jax.grad(model.compute_loss)
    tx = ox.stabilize_optimizer(ADAMW, accumulation_steps=MICRO_BATCH_COUNT)
    baseline_tx = optax.MultiSteps(OPTAX_CLIP, MICRO_BATCH_COUNT)
    yield make_case(
        "Across calls",
        model,
        make_training_step("", model, tx, grad_fn),
        make_training_step("`MultiSteps`", model, baseline_tx, grad_fn),
    )._replace(make_inputs=lambda: list(model.make_micro_batches()), iteration_count=1)


def make_mesh_cases() -> Iterator[BenchmarkCase]:
    """Yields benchmark cases that train a model of 470M parameters on 8 devices.

    Each device processes 1,024 tokens of each micro-batch.
    """
    float32_model = Model(4096, 1, 32768, 16, 512)
    bfloat16_model = float32_model._replace(dtype="bfloat16")
    for name, model, fsdp in [
        ("Data-parallel", float32_model, False),
        ("Data-parallel, bfloat16", bfloat16_model, False),
        ("FSDP", bfloat16_model, True),
    ]:
        yield make_case(
            name, model, make_accumulated_step(model), make_scan_step(model), fsdp
        )
        # With `data_axis`, optax_ext gathers sharded parameters once for each step.
        # `gather_once` makes the baseline do the same, so that the comparison is fair.
        yield make_case(
            f"{name}, `data_axis`",
            model,
            make_accumulated_step(model, "x"),
            make_scan_step(model, gather_once=fsdp),
            fsdp,
        )
