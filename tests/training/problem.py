"""Small language models, padded batches and reference results for the training tests."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

_rng = np.random.default_rng(0)
_SHAPES = {"table": (16, 8), "scale": (8,), "head": (8, 16)}
PARAMS = {name: _rng.normal(0, 0.5, x).astype(np.float32) for name, x in _SHAPES.items()}
AUX_REDUCTION = {"mean_logit": "mean", "tokens": "sum"}
FSDP = {"table": jax.P("data"), "scale": jax.P(), "head": jax.P(None, "data")}
STACKED_EXAMPLES = jax.P(None, "data")


def create_tokens(lengths, length=6):
    """Returns one row of `length` token ids for each element of `lengths`.

    A row for the element `n` has `n` random nonzero ids. The rest of the row is padding
    (0).
    """
    tokens = np.random.default_rng(0).integers(
        1, 16, (*np.shape(lengths), length), np.int32
    )
    return np.where(np.arange(length) < np.asarray(lengths)[..., None], tokens, 0)


# 4 micro-batches of 4 examples. Micro-batch 2 contains only padding. If the examples are
# split over 4 devices, device 0 gets only padding, and so does device 3 in micro-batch 0.
TOKENS = create_tokens([[0, 6, 1, 0], [0, 2, 2, 5], [0, 0, 0, 0], [0, 1, 6, 3]])


def embed_tokens(params, tokens):
    sharding = jax.typeof(tokens).sharding
    sharding = (
        sharding.update(spec=jax.P(*sharding.spec, None)) if any(sharding.spec) else None
    )
    rows = jnp.asarray(params["table"]).at[tokens].get(out_sharding=sharding)
    return jnp.tanh(rows * params["scale"][None, None])


def compute_token_losses(logits, tokens):
    labels = jax.nn.one_hot((tokens * 3) % 16, 16)
    return optax.softmax_cross_entropy(logits.astype("float32"), labels)


def compute_mean_loss(params, tokens):
    """Returns the mean loss of the nonzero `tokens`, and a dict of auxiliary metrics.

    The loss is NaN if all tokens are 0, which is padding.
    """
    logits, mask = embed_tokens(params, tokens) @ params["head"], tokens > 0
    aux = {
        "mean_logit": logits.max(-1).mean(where=mask, dtype="float32"),
        "tokens": mask.sum(),
    }
    return compute_token_losses(logits, tokens).mean(where=mask), aux


@jax.jit
def differentiate_one_batch(params, micro_batches):
    tokens = micro_batches.reshape(-1, micro_batches.shape[-1])
    return jax.value_and_grad(compute_mean_loss, has_aux=True)(params, tokens)


def run_attention_model(params, tokens, segment_ids=None, positions=None):
    """Runs one causal attention layer, and returns a dict of outputs for each token.

    If `segment_ids` is None, each row of `tokens` is one example padded with zeros.
    Otherwise a row can contain several examples, which `segment_ids` distinguishes.
    """
    if segment_ids is None:
        segment_ids = (tokens > 0).astype(jnp.int32)
        positions = jnp.cumsum(segment_ids, axis=1) - 1
    hidden = embed_tokens(params, tokens) + jnp.sin(positions.astype("float32"))[..., None]
    is_visible = segment_ids[:, :, None] == segment_ids[:, None]
    is_visible &= np.tri(tokens.shape[1], dtype=bool)[None]
    hidden += jax.nn.softmax(jnp.where(is_visible, hidden @ hidden.mT, -1e9)) @ hidden
    logits = hidden @ params["head"]
    return {
        "nll": compute_token_losses(logits, tokens),
        "hidden": hidden,
        "prediction": logits.argmax(-1),
    }


def compute_two_term_loss(params, outputs, tokens):
    """Returns a loss that is linear in `outputs["nll"]`, and a dict of auxiliary values.

    The loss is the mean over all tokens, plus 0.1 times the average of each sequence's
    mean.
    """
    mask = tokens > 0
    sums, lengths = outputs["nll"].sum(axis=1, where=mask), mask.sum(axis=1)
    per_sequence = sums / jnp.maximum(lengths, 1)
    aux = {
        "per_sequence": per_sequence,
        "max_nll": outputs["nll"].max(where=mask, initial=0),
        "predictions": jnp.where(mask, outputs["prediction"], -1),
    }
    return sums.sum() / jnp.maximum(lengths.sum(), 1) + 0.1 * per_sequence.mean(), aux


def compute_coupled_loss(params, outputs, tokens):
    """Returns the result of `compute_two_term_loss`, with an extra term added to the loss.

    The extra term multiplies the pooled hidden states of adjacent examples, so it cannot be
    computed for each example separately. It also uses `params` directly.
    """
    value, aux = compute_two_term_loss(params, outputs, tokens)
    pooled = (
        outputs["hidden"].sum(axis=1, where=(tokens > 0)[..., None]) * params["scale"][None]
    )
    if any(jax.typeof(pooled).sharding.spec):
        pooled = jax.sharding.reshard(pooled, jax.P())
    return value + jnp.tanh(0.1 * pooled[1:] * pooled[:-1]).mean(), aux


def differentiate_padded(loss, forward, params, batch):
    return jax.value_and_grad(lambda p: loss(p, forward(p, batch), batch), has_aux=True)(
        params
    )


def set_mesh(kind="Auto", **shape):
    shape = shape or {"data": min(4, jax.device_count())}
    kinds = (getattr(jax.sharding.AxisType, kind),) * len(shape)
    return jax.set_mesh(jax.make_mesh(tuple(shape.values()), tuple(shape), kinds))


def assert_close(actual, expected):
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=5e-5, atol=3e-6)
