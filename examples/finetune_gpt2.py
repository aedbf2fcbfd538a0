"""Fine-tunes a pretrained GPT-2 in half precision on packed examples of uneven length."""

import argparse
import json
import time
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from flax import nnx
from tqdm import tqdm

import optax_ext as ox
from optax_ext import plot
from optax_ext.nnx import Optimizer, accumulated_value_and_grad

if __package__:
    from . import gpt2_data, gpt2_model
else:  # When run as a script, this file's directory is on sys.path.
    import gpt2_data
    import gpt2_model

Batch, Example, GPT2 = gpt2_data.Batch, gpt2_data.Example, gpt2_model.GPT2

DEFAULT_TEXT_LENGTH = 128
AVERAGE_STEP_SIZE = 0.2  # The weight of the newest parameters in their moving average.


def create_optimizer(model: GPT2, args: argparse.Namespace) -> Optimizer:
    peak = args.learning_rate or (1e-3 if args.lora_rank else 1e-4)
    warmup_steps, decay_steps = args.steps // 10, args.steps // 3
    stable_steps = args.steps - warmup_steps - decay_steps
    schedule = ox.warmup_stable_decay(
        peak, warmup_steps, stable_steps, decay_steps, shape="1-sqrt"
    )
    # `stabilize_optimizer` also keeps a float32 copy of half-precision parameters (master
    # weights), so that small updates are not lost to rounding.
    tx = ox.stabilize_optimizer(
        optax.inject_hyperparams(optax.adamw)(schedule), loss_scale=args.dtype == "float16"
    )
    return Optimizer(model, tx, wrt=nnx.LoRAParam if args.lora_rank else nnx.Param)


def forward(
    model: GPT2, batch: Batch, segment_ids: jax.Array, positions: jax.Array
) -> jax.Array:
    """Returns the cross-entropy of each token in `batch`, whose rows hold several examples.

    `segment_ids` identifies the example of each token, and `positions` is the token's index
    within that example.
    """
    logits = model(batch.inputs, segment_ids, positions)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)


def compute_padded_losses(model: GPT2, batch: Batch) -> jax.Array:
    """Returns the cross-entropy of each token in `batch`, with one example per row."""
    positions = jnp.broadcast_to(jnp.arange(batch.inputs.shape[1]), batch.inputs.shape)
    return forward(model, batch, batch.input_mask, positions)


@nnx.jit(donate_argnums=0, static_argnames=("micro_batch_size", "packed"))
def train_step(
    state: nnx.Dict, batch: Batch, micro_batch_size: int, packed: bool = True
) -> jax.Array:
    """Takes one optimizer step, updates the moving average, and returns the loss.

    Args:
        state: The model, the optimizer, and the moving average of the trained parameters.
        batch: The padded examples of this step.
        micro_batch_size: The number of rows in a micro-batch, on all devices together.
        packed: Whether to pack the examples. False computes the same step on the padded
            rows, as a baseline for the throughput.
    """
    model, optimizer = state.model, state.optimizer
    scale = ox.loss_scale(optimizer) if model.wte.embedding.dtype == "float16" else 1.0

    def compute_loss(model: GPT2, token_losses: jax.Array, batch: Batch) -> jax.Array:
        return scale * token_losses.mean(where=batch.loss_mask)

    example_count, length = batch.inputs.shape
    if packed:
        max_tokens = micro_batch_size * length
        micro_batches = ox.pack_by_length(batch, batch.input_mask, max_tokens=max_tokens)
    else:
        micro_batches = ox.split_batch(batch, example_count // micro_batch_size)
    value_and_grad = accumulated_value_and_grad(
        compute_loss,
        forward=forward if packed else compute_padded_losses,
        data_axis="data",
        wrt=optimizer.wrt,
    )
    loss, grads = value_and_grad(model, micro_batches)
    optimizer.update(model, grads)

    step_size = AVERAGE_STEP_SIZE * ox.parameters_moved(optimizer)
    params = optax.tree.cast(nnx.state(model, optimizer.wrt), jnp.float32)
    state.average = nnx.data(optax.incremental_update(params, state.average, step_size))
    return loss / scale


@nnx.jit
def compute_perplexity(model: GPT2, batch: Batch) -> jax.Array:
    """Returns the perplexity of the targets. Runs one row at a time, to save memory."""
    rows = jax.tree.map(lambda leaf: leaf[:, None], batch)
    token_losses = jax.lax.map(lambda row: compute_padded_losses(model, row), rows)
    return jnp.exp(token_losses.mean(where=rows.loss_mask))


def create_state(model: GPT2, args: argparse.Namespace) -> nnx.Dict:
    """Replicates `model` on all devices, and returns the `state` for `train_step`."""
    nnx.update(model, jax.device_put(nnx.state(model), jax.P()))
    optimizer = create_optimizer(model, args)
    average = jax.tree.map(
        lambda x: jnp.array(x, "float32"), nnx.state(model, optimizer.wrt)
    )
    return nnx.Dict(model=model, optimizer=optimizer, average=nnx.data(average))


def create_batch(examples: list[Example], step: int, args: argparse.Namespace) -> Batch:
    """Returns the padded batch for `step`, with its rows sharded over the devices."""
    batch_size = args.batch_size * jax.local_device_count()
    selected = gpt2_data.select_examples(examples, step, batch_size)
    return jax.device_put(gpt2_data.pad_examples(selected, args.length), jax.P("data"))


def open_checkpoints(
    examples: list[Example], args: argparse.Namespace
) -> ocp.CheckpointManager:
    """Returns a checkpoint manager for a directory that depends on `args` and `examples`.

    A run with other settings or data uses another directory, so it starts from the
    pretrained model instead of resuming.
    """
    settings = vars(args) | {"output": None, "timed_steps": None}
    checksum = zlib.crc32(json.dumps([settings, examples], default=str).encode())
    options = ocp.CheckpointManagerOptions(
        save_interval_steps=args.save_every,
        preservation_policy=ocp.checkpoint_managers.LatestN(1),
        cleanup_tmp_directories=True,
    )
    directory = args.output.resolve() / f"checkpoints-{checksum:08x}"
    return ocp.CheckpointManager(directory, options=options)


def train_model(state: nnx.Dict, examples: list[Example], args: argparse.Namespace) -> None:
    """Trains until step `args.steps`, resuming from a checkpoint if there is one."""
    # Save only the trained parameters and the optimizer's state. With LoRA this excludes
    # the pretrained weights, which do not change.
    saved_variables = nnx.Any(state.optimizer.wrt, nnx.OptState)
    micro_batch_size, history = args.micro_batch * jax.local_device_count(), []
    with open_checkpoints(examples, args) as manager:
        if first_step := manager.latest_step() or 0:
            target = ocp.args.StandardRestore(nnx.state(state, saved_variables))
            nnx.update(state, manager.restore(first_step, args=target))
            print(f"Resuming after step {first_step}")
        steps = range(first_step, args.steps)
        for step in (progress := tqdm(steps, initial=first_step, total=args.steps)):
            batch = create_batch(examples, step, args)
            loss = float(train_step(state, batch, micro_batch_size=micro_batch_size))
            history.append({"loss": loss, **ox.fetch_metrics(state.optimizer)})
            progress.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            checkpoint = ocp.args.StandardSave(nnx.state(state, saved_variables))
            manager.save(step + 1, args=checkpoint, force=step + 1 == args.steps)
    if history:
        plot.history(history, steps=steps).savefig(args.output / "history.png")
    for finding in ox.diagnose(state.optimizer):
        print(finding)


def report_throughput(
    state: nnx.Dict, examples: list[Example], args: argparse.Namespace
) -> None:
    """Times packed and padded steps on the same batches, and prints tokens per second.

    These steps modify `state`, so call this only after saving and evaluating it.
    """
    micro_batch_size = args.micro_batch * jax.local_device_count()
    steps = {
        "packed": lambda x: train_step(state, x, micro_batch_size=micro_batch_size),
        "padded": lambda x: train_step(
            state, x, micro_batch_size=micro_batch_size, packed=False
        ),
    }

    def time_step(name: str, batch: Batch) -> float:
        start_time = time.perf_counter()
        jax.block_until_ready((steps[name](batch), nnx.state(state)))
        return time.perf_counter() - start_time

    batches = [create_batch(examples, step, args) for step in range(args.timed_steps)]
    for name in steps:  # The first call includes compilation, so it is not counted.
        time_step(name, batches[0])
    seconds = dict.fromkeys(steps, 0.0)
    for batch in batches:
        for name in steps:
            seconds[name] += time_step(name, batch)
    token_count = sum(int(batch.input_mask.sum()) for batch in batches)
    position_count = sum(batch.input_mask.size for batch in batches)
    print(
        f"Tokens a second: {token_count / seconds['packed']:.0f} packed, "
        f"{token_count / seconds['padded']:.0f} padded "
        f"({seconds['padded'] / seconds['packed']:.2f}x, on batches with "
        f"{1 - token_count / position_count:.0%} padding)"
    )


def load_examples(
    directory: Path, config: gpt2_model.Config, args: argparse.Namespace
) -> tuple[list[Example], int]:
    """Returns the examples of `--data` or `--text`, and the length to pad them to."""
    if args.length and args.length > config.n_positions:
        raise ValueError(
            f"--length must not exceed the model's n_positions of {config.n_positions}, "
            f"got {args.length}."
        )
    encode_text = gpt2_data.load_encoder(directory / "tokenizer.json", config.vocab_size)
    if args.data:
        examples = gpt2_data.read_completions(
            args.data, encode_text, config.end_token, args.length or config.n_positions
        )
        longest = max((len(example.tokens) - 1 for example in examples), default=0)
        return examples, args.length or longest
    text = gpt2_data.read_text(args.text) if args.text else "\n\n".join(topics.values())
    length = args.length or min(DEFAULT_TEXT_LENGTH, config.n_positions)
    return gpt2_data.split_text(text, encode_text, length), length


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--data", type=Path, help='a JSON Lines file with "prompt" and "completion" strings'
    )
    source.add_argument(
        "--text", type=Path, help="a UTF-8 text file (default: Python's help topics)"
    )
    add_argument = parser.add_argument
    add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or directory")
    add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    add_argument("--lora-rank", type=int, default=0, help="0 trains all weights")
    add_argument("--learning-rate", type=float, help="default: 1e-4, or 1e-3 with LoRA")
    add_argument("--steps", type=int, default=16, help="optimizer steps")
    add_argument(
        "--length",
        type=int,
        help=f"positions in a row (default: {DEFAULT_TEXT_LENGTH}, or the longest example "
        "of --data)",
    )
    add_argument(
        "--micro-batch", type=int, default=1, help="rows that a device computes at once"
    )
    add_argument(
        "--batch-size",
        type=int,
        help="examples for each device in a step (default: 8 times --micro-batch)",
    )
    add_argument("--save-every", type=int, default=8, help="steps between checkpoints")
    add_argument(
        "--timed-steps", type=int, default=3, help="steps for measuring throughput, or 0"
    )
    add_argument(
        "--output",
        type=Path,
        default="runs/finetune_gpt2",
        help="the directory for checkpoints and a plot",
    )
    return parser


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    args = parser.parse_args()
    minimums = dict.fromkeys(
        ["steps", "length", "micro_batch", "batch_size", "save_every"], 1
    )
    for name, minimum in (minimums | {"lora_rank": 0, "timed_steps": 0}).items():
        if (value := getattr(args, name)) is not None and value < minimum:
            parser.error(
                f"--{name.replace('_', '-')} must be at least {minimum}, got {value}"
            )
    if args.learning_rate is not None and not args.learning_rate > 0:
        parser.error(f"--learning-rate must be positive, got {args.learning_rate}")
    args.batch_size = args.batch_size or 8 * args.micro_batch
    if args.batch_size % args.micro_batch:
        parser.error(
            f"--batch-size must be a multiple of --micro-batch {args.micro_batch}, got "
            f"{args.batch_size}"
        )
    return args


def main() -> None:
    parser = create_parser()
    args = parse_arguments(parser)
    with jax.set_mesh(jax.sharding.Mesh(jax.local_devices(), "data")):
        try:
            directory = gpt2_model.locate_model(args.model)
            config = gpt2_model.Config.from_file(directory / "config.json")
            examples, args.length = load_examples(directory, config, args)
            examples, held_out = gpt2_data.partition_examples(examples)
            model = gpt2_model.load_model(directory, args.dtype, args.lora_rank)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        print(f"Examples: {len(examples)} for training, {len(held_out)} held out")
        state = create_state(model, args)
        held_out_batch = gpt2_data.pad_examples(held_out, args.length)
        print(
            f"Held-out perplexity before: {compute_perplexity(model, held_out_batch):.2f}"
        )
        train_model(state, examples, args)
        nnx.update(model, optax.tree.cast(state.average, args.dtype))
        print(f"Held-out perplexity after: {compute_perplexity(model, held_out_batch):.2f}")
        if args.timed_steps:
            report_throughput(state, examples, args)


if __name__ == "__main__":
    main()
