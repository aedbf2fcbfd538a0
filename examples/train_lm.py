"""Trains a small byte-level transformer on English text, with a stabilized AdamW."""

import argparse
import contextlib
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from tensorboardX import SummaryWriter
from tqdm import tqdm

import optax_ext as ox
from optax_ext import plot
from optax_ext.nnx import accumulated_value_and_grad

SEQUENCE_LENGTH = 64  # The number of bytes in a padded row.
MICRO_BATCH_SIZE = 16  # The number of rows in a micro-batch.
MAX_MICRO_BATCH_COUNT = 4
PADDING_BYTE = 0


def make_optimizer(steps: int) -> optax.GradientTransformation:
    schedule = ox.linear(0.0, 1.0, steps // 20) * ox.cosine(1e-2, 3e-4, steps)
    return ox.stabilize_optimizer(
        # inject_hyperparams adds the learning rate to the metrics.
        optax.inject_hyperparams(optax.adamw)(schedule),
        statistics=ox.collect_statistics(per_leaf=True),
    )


def get_micro_batch_count(step: int, steps: int) -> int:
    """Returns the number of micro-batches for `step`: 1 at first, then 2, then 4."""
    return 1 if step < steps // 3 else 2 if step < steps * 3 // 4 else MAX_MICRO_BATCH_COUNT


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.RMSNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, width: int = 64, layers: int = 2) -> None:
        self.bytes = nnx.Embed(256, width, rngs=rngs)
        self.positions = nnx.Embed(SEQUENCE_LENGTH, width, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(width, rngs) for _ in range(layers)))
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, 256, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.bytes(tokens) + self.positions(jnp.arange(SEQUENCE_LENGTH)[None])
        return self.head(self.norm(self.blocks(x)))


def compute_mean_loss(model: Transformer, batch: jax.Array) -> jax.Array:
    """Returns the mean cross-entropy of next-byte prediction, excluding the padding."""
    logits = model(jnp.pad(batch[:, :-1], ((0, 0), (1, 0))))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch)
    return losses.mean(where=batch != PADDING_BYTE)


@nnx.jit
def train_step(
    model: Transformer, optimizer: nnx.Optimizer, micro_batches: jax.Array, count: int
) -> jax.Array:
    """Takes one optimizer step on the first `count` micro-batches, and returns the loss.

    `count` is traced, so changing it does not cause a recompilation.
    """
    # The loss of a micro-batch is a mean over its non-padding bytes. Weighting it by their
    # number gives the mean over the bytes of all micro-batches.
    value_and_grad = accumulated_value_and_grad(
        compute_mean_loss, weight=lambda x: (x != PADDING_BYTE).sum()
    )
    loss, grads = value_and_grad(model, micro_batches, steps=count)
    optimizer.update(model, grads)
    return loss


def load_rows(path: Path | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the training rows and the held-out rows of a UTF-8 text file.

    The text is wrapped into lines, and each distinct line becomes one row, padded or
    truncated to `SEQUENCE_LENGTH` bytes. Every tenth row is held out, and at most 1,024 of
    those are returned. If `path` is None, the text is Python's help topics.
    """
    text = path.read_text(encoding="utf-8-sig") if path else "\n\n".join(topics.values())
    paragraphs = (" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
    lines = dict.fromkeys(
        line for p in paragraphs for line in textwrap.wrap(p, SEQUENCE_LENGTH)
    )
    if len(lines) < 2 * MICRO_BATCH_SIZE:
        raise ValueError(
            f"Expected at least {2 * MICRO_BATCH_SIZE} distinct lines, got {len(lines)}."
        )
    rows = np.array([line.encode() for line in lines], f"S{SEQUENCE_LENGTH}")
    rows = rows.view(np.uint8).reshape(-1, SEQUENCE_LENGTH).astype(np.int32)
    held_out = np.arange(len(rows)) % 10 == 0
    return rows[~held_out], rows[held_out][:1024]


def sample_micro_batches(step: int, rows: np.ndarray) -> np.ndarray:
    """Returns random micro-batches of `rows`.

    The random seed is `step`, so that a resumed run gets the same micro-batches.
    """
    return np.random.default_rng(step).choice(
        rows, (MAX_MICRO_BATCH_COUNT, MICRO_BATCH_SIZE)
    )


def compute_unigram_loss(train: np.ndarray, test: np.ndarray) -> float:
    """Returns the loss on `test` when bytes are predicted by their frequency in `train`."""
    counts = np.bincount(train[train != PADDING_BYTE], minlength=256) + 1
    return -np.log(counts / counts.sum())[test[test != PADDING_BYTE]].mean()


@contextlib.contextmanager
def open_checkpoints(
    directory: Path | None, model: Transformer, optimizer: nnx.Optimizer
) -> Iterator[Callable[[bool], object]]:
    """Restores the latest checkpoint in `directory`, and yields a function that saves one.

    Call that function after every step. It saves every 50 steps, and whenever its argument
    `force` is True. If `directory` is None, nothing is restored or saved.
    """
    if directory is None:
        yield lambda force: None
        return
    run = nnx.Dict(model=model, optimizer=optimizer)
    options = ocp.CheckpointManagerOptions(
        save_interval_steps=50,
        preservation_policy=ocp.checkpoint_managers.LatestN(2),
        cleanup_tmp_directories=True,
    )
    with ocp.CheckpointManager(directory.resolve(), options=options) as manager:
        if (latest := manager.latest_step()) is not None:
            target = ocp.args.StandardRestore(nnx.state(run))
            nnx.update(run, manager.restore(latest, args=target))
            print(f"Resuming after step {latest}")
        yield lambda force: manager.save(
            int(optimizer.step[...]),
            args=ocp.args.StandardSave(nnx.state(run)),
            force=force,
        )


def log_metrics(
    writer: SummaryWriter, optimizer: nnx.Optimizer, step: int, **extra_metrics: float
) -> dict:
    """Writes the metrics of `optimizer` and `extra_metrics` to TensorBoard.

    Returns all metrics. Every 100 steps, it also prints any problems that `ox.diagnose`
    finds.
    """
    metrics = {**extra_metrics, **ox.fetch_metrics(optimizer)}
    for key, value in metrics.items():
        # A key with two or more slashes is a statistic of a single parameter array. Of
        # those statistics, only the norm is written.
        if key.count("/") < 2 or key.endswith("/norm"):
            writer.add_scalar(key, value, step)
    if step % 100 == 0:
        for finding in ox.diagnose(optimizer):
            tqdm.write(f"Step {step}: {finding}", sys.stderr)
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, help="a UTF-8 text file (default: Python's help topics)"
    )
    parser.add_argument("--steps", type=int, default=900, help="optimizer steps")
    parser.add_argument(
        "--logdir",
        type=Path,
        default="runs/train_lm",
        help="the directory for logs and a plot",
    )
    parser.add_argument(
        "--checkpoint-dir", type=Path, help="the directory to save to and resume from"
    )
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    try:
        train, test = load_rows(args.text)
    except (OSError, ValueError) as error:
        parser.error(f"cannot train on {args.text} as UTF-8 text: {error}")

    model = Transformer(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, make_optimizer(args.steps), wrt=nnx.Param)
    with (
        open_checkpoints(args.checkpoint_dir, model, optimizer) as save_checkpoint,
        SummaryWriter(str(args.logdir)) as writer,
        tqdm(total=args.steps, initial=int(optimizer.step[...])) as progress,
    ):
        history = []
        for index in range(int(optimizer.step[...]), args.steps):
            step, count = index + 1, get_micro_batch_count(index, args.steps)
            loss = float(
                train_step(model, optimizer, sample_micro_batches(index, train), count)
            )
            if step % 5 == 0 or step == args.steps:
                history.append(
                    log_metrics(writer, optimizer, step, loss=loss, micro_batches=count)
                )
            progress.set_postfix_str(f"loss {loss:.3f}, micro-batches {count}", False)
            progress.update()
            save_checkpoint(step == args.steps)

    if history:
        plot.history(history).savefig(args.logdir / "history.png")
        print(f"Plotted the run in {args.logdir / 'history.png'}", file=sys.stderr)
    held_out, unigram = (
        nnx.jit(compute_mean_loss)(model, test),
        compute_unigram_loss(train, test),
    )
    print(f"Held-out loss {held_out:.3f} nats a byte (unigram: {unigram:.3f})")
    for key, value in sorted(ox.fetch_metrics(optimizer).items()):
        if key.startswith(("clip/", "grad/")) and key.count("/") == 1:
            print(f"  {key:28}{value:.6g}")


if __name__ == "__main__":
    main()
