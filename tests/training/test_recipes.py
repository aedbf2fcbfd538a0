"""Compares the code examples in `docs/losses.md` with `jax.value_and_grad` on one batch."""

import re
from pathlib import Path

import hypothesis
import jax
import pytest

import optax_ext as ox
from tests.training.problem import assert_close
from tests.training.test_by_length import draw_tokens


@pytest.fixture(scope="module")
def recipes():
    """Runs the code in `docs/losses.md`, and returns the variables that it defines.

    Each code block defines its own `batch` dict. The returned "batch" merges all of them.
    """
    page, namespace, batch = Path(__file__).parents[2] / "docs/losses.md", {}, {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        # Remove the line that computes `value, grads`, because `test_docs.py` already runs
        # it.
        exec(re.sub(r"(?m)^value, grads = .*", "", block), namespace)
        batch |= namespace["batch"]
    return namespace | {"batch": batch}


@pytest.mark.parametrize(
    ("loss_name", "forward_name", "split_fn", "max_tokens"),
    [
        ("grpo_loss", "compute_log_probs", ox.pack_by_length, 16),
        ("grpo_loss", "compute_log_probs", ox.split_by_length, 8),
        ("dpo_loss", "compute_log_probs", ox.pack_by_length, 8),
        ("mixture_loss", "run_mixture", ox.pack_by_length, 24),
        ("clip_loss", "encode_pairs", ox.split_by_length, 16),
    ],
)
def test_recipe_equals_one_big_batch(
    recipes, loss_name, forward_name, split_fn, max_tokens
):
    loss, forward, params = recipes[loss_name], recipes[forward_name], recipes["params"]
    axes = dict.fromkeys(recipes["batch"], 1) | {"image": None}
    value_and_grad = ox.accumulated_value_and_grad(loss, forward=forward)

    @jax.jit
    def compute_results(batch):
        by_length = split_fn(
            batch, batch["mask"], max_tokens=max_tokens, sequence_axis=axes
        )
        expected = jax.value_and_grad(lambda p: loss(p, forward(p, batch), batch))(params)
        return expected, [
            value_and_grad(params, x) for x in (by_length, ox.split_batch(batch, 4))
        ]

    @hypothesis.given(draw_tokens(8))
    def check_tokens(tokens):
        expected, actual = compute_results(recipes["batch"] | {"mask": tokens > 0})
        assert_close(actual, [expected, expected])

    check_tokens()
