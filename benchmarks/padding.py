"""Benchmarks training steps on examples of uneven length, with and without padding.

The baseline is a hand-written `scan` over padded micro-batches. All implementations have
the same limit on the positions in a micro-batch, and compute the same loss and gradient.
"""

import ast
import functools
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_ext as ox
from benchmarks import steps
from benchmarks.harness import BenchmarkCase, Implementation
from benchmarks.transformations import OPTAX_CLIP, STABILIZED_ADAMW
from benchmarks.trees import get_transformer_shapes, make_random_arrays

# `SEQUENCE_COEFFICIENT` weights the per-sequence term of `compute_token_and_sequence_mean`.
# `EMBEDDING_SIZE` is the size of the embeddings in `compute_contrastive_loss`.
SEQUENCE_COEFFICIENT, EMBEDDING_SIZE = 0.1, 32


@functools.cache
def read_function_lengths() -> np.ndarray:
    """Returns the length of each function in the standard library's top-level modules.

    The length in tokens is estimated as the number of characters without indentation,
    divided by 4. Like the lengths in fine-tuning data, these lengths have a long tail.
    """
    lengths = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        source = path.read_bytes()
        line_lengths = [len(line.lstrip()) for line in source.splitlines(keepends=True)]
        lengths += [
            sum(line_lengths[node.lineno - 1 : node.end_lineno]) // 4
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.FunctionDef)
        ]
    return np.array(lengths)


class Setup(NamedTuple):
    """A causal transformer with GPT-2's architecture, and the batches that it trains on.

    Attributes:
        width: The size of the hidden states.
        layer_count: The number of transformer blocks.
        vocabulary_size: The number of distinct tokens.
        length: The length to which examples are truncated and padded.
        max_tokens: The number of positions in a micro-batch.
        example_count: The number of examples in a batch.
        batch_count: The number of different batches, and so of steps, in a timed run.
        has_padding: If false, every example has the full `length`.
        dtype: The dtype of the computation. The parameters are float32.
        scan_layers: Whether the blocks run in a `scan`, which compiles faster.
    """

    width: int
    layer_count: int
    vocabulary_size: int
    length: int = 256
    max_tokens: int = 1024
    example_count: int = 64
    batch_count: int = 4
    has_padding: bool = True
    dtype: str = "float32"
    scan_layers: bool = False

    @property
    def row_count(self) -> int:
        """The number of full-length rows in a micro-batch."""
        return self.max_tokens // self.length

    def make_params(self) -> Any:
        sizes = self.width, self.layer_count, self.vocabulary_size
        shapes = get_transformer_shapes(*sizes, stacked=self.scan_layers)
        shapes |= {"positions": (1024, self.width), "final_norm": (self.width,)}
        return make_random_arrays(shapes, 0, 0.02, "float32")

    def compute_hidden_states(
        self, params: Any, batch: Any, segment_ids: Any = None, positions: Any = None
    ) -> jax.Array:
        """Returns the transformer's final hidden state for each of `batch["tokens"]`.

        With `segment_ids` and `positions`, a row can contain several examples. Without
        them, each row must be one example followed by padding.
        """
        tokens, mask = batch["tokens"], None
        if segment_ids is None:
            position_embeddings = params["positions"][None, : tokens.shape[1]]
        else:
            position_embeddings = params["positions"][positions]
            mask = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
        # The lookups are in float32, because their gradient is a scatter-add, which is
        # slow and inaccurate in half precision.
        x = (params["embed"][tokens] + position_embeddings).astype(self.dtype)
        blocks, gain = optax.tree.cast((params["blocks"], params["final_norm"]), self.dtype)
        if self.scan_layers:
            x, _ = jax.lax.scan(
                lambda x, b: (steps.apply_block(b, x, mask), None), x, blocks
            )
        else:
            for block in blocks:
                x = steps.apply_block(block, x, mask)
        return steps.apply_layer_norm(gain, x)

    def compute_token_losses(self, params: Any, batch: Any, *packing: Any) -> jax.Array:
        hidden_states = self.compute_hidden_states(params, batch, *packing)
        logits = (hidden_states @ params["embed"].astype(self.dtype).T).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])

    def compute_embeddings(self, params: Any, batch: Any, *packing: Any) -> jax.Array:
        hidden_states = self.compute_hidden_states(params, batch, *packing)
        return hidden_states[..., :EMBEDDING_SIZE].astype(jnp.float32)

    def sample_lengths(self) -> np.ndarray:
        """Returns the example lengths, with shape `[batch_count, example_count]`."""
        shape = self.batch_count, self.example_count
        if not self.has_padding:
            return np.full(shape, self.length)
        lengths = np.random.default_rng(0).choice(read_function_lengths(), shape)
        return lengths.clip(1, self.length)

    def make_inputs(self) -> list[dict[str, Any]]:
        """Returns a dict for each random batch, with the same examples in two forms.

        "padded" has one example in each row. "packed" is the result of `pack_on_host`,
        which has several examples in each row.
        """
        rng, inputs = np.random.default_rng(1), []
        for lengths in self.sample_lengths():
            mask = np.arange(self.length) < lengths[:, None]
            text = rng.integers(
                1, self.vocabulary_size, (len(mask), self.length + 1), np.int32
            )
            batch = {
                "tokens": text[:, :-1] * mask,
                "targets": text[:, 1:] * mask,
                "mask": mask,
            }
            inputs.append({"padded": batch, "packed": pack_on_host(batch, self.row_count)})
        return jax.device_put(inputs)


def pack_on_host(batch: dict[str, np.ndarray], row_count: int) -> tuple[Any, np.int32]:
    """Packs the right-padded examples of `batch` into fewer rows, as a data pipeline would.

    The examples are taken longest first, and each goes into the first row with enough
    space.

    Returns a pair. The first element is the packed batch, with added "segment_ids" and
    "positions", reshaped into micro-batches of `row_count` rows. The second is the number
    of micro-batches that are not empty.
    """
    example_count, length = batch["mask"].shape
    lengths = batch["mask"].sum(axis=1)
    positions = np.tile(np.arange(length, dtype=np.int32), (example_count, 1))
    segment_ids = np.tile(np.arange(1, example_count + 1, dtype=np.int32)[:, None], length)
    columns = batch | {"segment_ids": segment_ids, "positions": positions}
    packed = {name: np.zeros_like(column) for name, column in columns.items()}
    token_counts = np.zeros(example_count, int)
    for index in np.argsort(-lengths, kind="stable"):
        size = lengths[index]
        row = np.argmax(token_counts + size <= length)
        for name, column in columns.items():
            packed[name][row, token_counts[row] :][:size] = column[index, :size]
        token_counts[row] += size
    micro_batches = {name: x.reshape(-1, row_count, length) for name, x in packed.items()}
    return micro_batches, np.int32(-(-np.count_nonzero(token_counts) // row_count))


def compute_token_mean(params: Any, losses: jax.Array, batch: Any) -> jax.Array:
    return losses.mean(where=batch["mask"])


def compute_token_and_sequence_mean(
    params: Any, losses: jax.Array, batch: Any
) -> jax.Array:
    sequence_mean = losses.mean(axis=1, where=batch["mask"]).mean()
    return losses.mean(where=batch["mask"]) + SEQUENCE_COEFFICIENT * sequence_mean


def compute_contrastive_loss(params: Any, embeddings: jax.Array, batch: Any) -> jax.Array:
    """Returns the InfoNCE contrastive loss of the examples' mean token `embeddings`.

    Example `i` of the batch's first half is the positive match of example `i` of its second
    half.
    """
    pooled = embeddings.mean(axis=1, where=batch["mask"][..., None])
    queries, keys = jnp.split(pooled / jnp.linalg.norm(pooled, axis=1, keepdims=True), 2)
    logits = 10 * jnp.matmul(queries, keys.T, precision="highest")
    return -jnp.diag(jax.nn.log_softmax(logits)).mean()


def _make_training_step(
    name: str, setup: Setup, tx: Any, value_and_grad: Callable[[Any, Any], Any]
) -> Implementation:
    def init() -> Any:
        params = setup.make_params()
        return params, tx.init(params), jnp.zeros(())

    def run_step(carry: Any, inputs: Any) -> Any:
        params, state, _ = carry
        value, grads = value_and_grad(params, inputs)
        return *ox.apply_gradients(tx, grads, state, params), value

    return Implementation(
        name, run_step, init, lambda x: (x[2], steps.get_gradient_direction(x[1]))
    )


def make_accumulated_step(
    setup: Setup, method: str, forward: Callable[..., Any], loss_fn: Callable[..., Any]
) -> Implementation:
    """Returns a training step that uses `accumulated_value_and_grad`.

    `method` selects how the batch is divided into micro-batches: "Buckets" for
    `split_by_length`, "Packing" for `pack_by_length`, or "`split_batch`".
    """
    value_and_grad = ox.accumulated_value_and_grad(loss_fn, forward=forward)

    def split_inputs(batch: Any) -> Any:
        if method == "`split_batch`":
            return ox.split_batch(batch, setup.example_count // setup.row_count)
        split_fn = {"Buckets": ox.split_by_length, "Packing": ox.pack_by_length}[method]
        return split_fn(batch, batch["mask"], max_tokens=setup.max_tokens)

    return _make_training_step(
        "our step",
        setup,
        STABILIZED_ADAMW,
        lambda params, inputs: value_and_grad(params, split_inputs(inputs["padded"])),
    )


def _sum_over_micro_batches(
    forward: Callable[..., jax.Array], params: Any, micro_batches: Any, weights: jax.Array
) -> Any:
    """Returns the value and gradient of `sum(weights * forward(...))`, using a `scan`."""

    def add_micro_batch(totals: Any, inputs: Any) -> Any:
        micro_batch, weights = inputs
        result = jax.value_and_grad(lambda p: jnp.sum(weights * forward(p, micro_batch)))(
            params
        )
        return optax.tree.add(totals, result), None

    zeros = jnp.zeros(()), optax.tree.zeros_like(params)
    return jax.lax.scan(add_micro_batch, zeros, (micro_batches, weights))[0]


def _split_rows(tree: Any, row_count: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, row_count, *x.shape[1:]), tree)


def make_padded_scan_step(
    setup: Setup, sequence_coefficient: float = 0.0
) -> Implementation:
    """Returns a baseline training step that scans over padded micro-batches.

    The loss is the mean over all tokens, plus `sequence_coefficient` times the average of
    each sequence's mean.
    """

    def compute_value_and_grad(params: Any, inputs: Any) -> Any:
        batch, mask = inputs["padded"], inputs["padded"]["mask"]
        sequence_weights = mask / mask.sum(axis=1, keepdims=True) / len(mask)
        weights = mask / mask.sum() + sequence_coefficient * sequence_weights
        micro_batches = _split_rows((batch, weights), setup.row_count)
        return _sum_over_micro_batches(setup.compute_token_losses, params, *micro_batches)

    return _make_training_step("a padded `scan`", setup, OPTAX_CLIP, compute_value_and_grad)


def make_two_pass_scan_step(setup: Setup) -> Implementation:
    """Returns a baseline training step for the contrastive loss, on padded micro-batches.

    A first pass computes all embeddings, and the loss's gradient with respect to them. A
    second pass recomputes each micro-batch and backpropagates that gradient.
    """

    def compute_value_and_grad(params: Any, inputs: Any) -> Any:
        batch, forward = inputs["padded"], setup.compute_embeddings
        micro_batches = _split_rows(batch, setup.row_count)
        embeddings = jax.lax.map(functools.partial(forward, params), micro_batches)
        value, cotangents = jax.value_and_grad(
            lambda x: compute_contrastive_loss(params, jax.lax.collapse(x, 0, 2), batch)
        )(embeddings)
        return value, _sum_over_micro_batches(forward, params, micro_batches, cotangents)[1]

    return _make_training_step(
        "a padded two-pass `scan`", setup, OPTAX_CLIP, compute_value_and_grad
    )


def make_prepacked_step(setup: Setup) -> Implementation:
    """Returns a plain optax training step on the micro-batches in `inputs["packed"]`.

    The examples were packed in advance, so the measured time excludes packing.
    """

    def compute_value_and_grad(params: Any, inputs: Any) -> Any:
        micro_batches, micro_batch_count = inputs["packed"]
        weights = micro_batches["mask"] / micro_batches["mask"].sum()

        def loss_fn(params: Any, index: jax.Array) -> jax.Array:
            batch = jax.tree.map(lambda x: x[index], micro_batches)
            packing = batch["segment_ids"], batch["positions"]
            return jnp.sum(
                weights[index] * setup.compute_token_losses(params, batch, *packing)
            )

        def add_micro_batch(index: jax.Array, totals: Any) -> Any:
            return optax.tree.add(totals, jax.value_and_grad(loss_fn)(params, index))

        zeros = jnp.zeros(()), optax.tree.zeros_like(params)
        return jax.lax.fori_loop(0, micro_batch_count, add_micro_batch, zeros)

    return _make_training_step("", setup, OPTAX_CLIP, compute_value_and_grad)


def make_method_cases(
    setup: Setup, suffix: str, methods: Sequence[str], loss_name: str = "token mean"
) -> Iterator[BenchmarkCase]:
    """Yields a case named `method + suffix` for each batching method in `methods`.

    All cases use the loss `loss_name`, and share a baseline that runs on padded examples.
    """
    forward, loss_fn, baseline = {
        "token mean": (
            setup.compute_token_losses,
            compute_token_mean,
            make_padded_scan_step(setup),
        ),
        "per-sequence term": (
            setup.compute_token_losses,
            compute_token_and_sequence_mean,
            make_padded_scan_step(setup, SEQUENCE_COEFFICIENT),
        ),
        "contrastive": (
            setup.compute_embeddings,
            compute_contrastive_loss,
            make_two_pass_scan_step(setup),
        ),
    }[loss_name]
    used_fraction = setup.sample_lengths().mean() / setup.length
    for method in methods:
        yield BenchmarkCase(
            method + suffix,
            make_prepacked_step(setup)
            if method == "Packed ahead of time"
            else make_accumulated_step(setup, method, forward, loss_fn),
            baseline,
            setup.make_inputs,
            # The float32 tolerance allows for TF32, the format with a 10-bit mantissa in
            # which a GPU multiplies float32 matrices.
            tolerance=5e-3 if setup.dtype == "float32" else 0.05,
            # The implementation and the baseline use different clipping thresholds, so
            # their results are comparable only after the first step.
            checked_step_count=1,
            note=f"{used_fraction:.0%} of positions used; steps: {setup.batch_count}",
            iteration_count=setup.example_count // setup.row_count,
        )


def make_planning_case(setup: Setup, method: str, example_count: int) -> BenchmarkCase:
    """Returns a benchmark case that measures the overhead of grouping examples by length.

    `method` is "Buckets" or "Packing". It is applied to `example_count` examples, with a
    model that is a single multiplication. The time therefore consists of assigning examples
    to micro-batches, copying their tokens, and restoring the order of the outputs. The
    baseline is a whole training step on the smaller batch of `setup`.
    """
    large_setup = setup._replace(example_count=example_count, batch_count=1)
    split_fn = {"Buckets": ox.split_by_length, "Packing": ox.pack_by_length}[method]
    value_and_grad = ox.accumulated_value_and_grad(
        compute_token_mean, forward=lambda scale, batch, *_: scale * batch["tokens"]
    )

    def run_planning(inputs: Any) -> Any:
        batch = inputs["large"]
        micro_batches = split_fn(batch, batch["mask"], max_tokens=setup.max_tokens)
        return value_and_grad(jnp.ones(()), micro_batches)

    def make_inputs() -> list[Any]:
        (inputs,) = setup._replace(batch_count=1).make_inputs()
        return [inputs | {"large": large_setup.make_inputs()[0]["padded"]}]

    size_ratio = example_count // setup.example_count
    return BenchmarkCase(
        f"{method}, planning {example_count:,} examples",
        Implementation("", run_planning),
        make_accumulated_step(
            setup, method, setup.compute_token_losses, compute_token_mean
        ),
        make_inputs,
        tolerance=None,
        note=f"the step has {setup.example_count} examples, so above "
        f"{100 / size_ratio:.2f}x, planning is under 1% of a step on all examples",
    )


METHODS = ("Buckets", "Packing")
METHODS_AND_LIMIT = (*METHODS, "Packed ahead of time")
SMALL_MODEL = Setup(width=128, layer_count=2, vocabulary_size=1024)
DISTILGPT2 = Setup(width=768, layer_count=6, vocabulary_size=50257, batch_count=1)


def make_cases(setup: Setup = SMALL_MODEL) -> Iterator[BenchmarkCase]:
    yield from make_method_cases(setup, "", (*METHODS_AND_LIMIT, "`split_batch`"))
    for loss_name in ("per-sequence term", "contrastive"):
        yield from make_method_cases(setup, f", {loss_name}", METHODS, loss_name)
    unpadded_setup = setup._replace(has_padding=False, batch_count=2)
    yield from make_method_cases(unpadded_setup, ", no padding", METHODS)
    for length in (2 * setup.length, 4 * setup.length):
        long_setup = setup._replace(length=length, batch_count=2)
        yield from make_method_cases(long_setup, f", length {length:,}", METHODS_AND_LIMIT)
    for method in METHODS:
        yield make_planning_case(setup, method, 64 * setup.example_count)


def make_distilgpt2_cases() -> Iterator[BenchmarkCase]:
    """Yields cases with the layer sizes of distilgpt2 and random weights."""
    return make_method_cases(DISTILGPT2, ", distilgpt2", METHODS_AND_LIMIT)
