"""Helpers for PyTorch baselines. PyTorch is imported only when such a baseline runs."""

from collections.abc import Callable
from typing import Any

import jax

from benchmarks.harness import Implementation


def copy_to_torch(tree: Any) -> Any:
    """Copies each JAX array in `tree` to a PyTorch tensor on the same device."""
    import torch

    def copy_array(array: jax.Array) -> Any:
        tensor = torch.from_dlpack(array.block_until_ready()).clone()
        # Wait for the copy to finish, because JAX may reuse the memory of `array` as soon
        # as this function returns.
        wait_for_torch()
        return tensor

    return jax.tree.map(copy_array, tree)


def wait_for_torch(carry: Any = None) -> None:
    import torch

    if jax.default_backend() != "cpu":
        torch.cuda.synchronize()


def make_torch_baseline(
    name: str,
    init: Callable[[], Any],
    run_step: Callable[[Any], Any],
    get_result: Callable[[Any], Any] = lambda output: output,
) -> Implementation:
    """Wraps PyTorch code that creates its own tensors and ignores the case's inputs.

    Args:
        name: The label of the baseline.
        init: Returns the tensors, modules and optimizers that `run_step` needs.
        run_step: Takes the result of `init`, runs one step, and returns its output.
        get_result: Maps the last output to the tensors that are compared with optax_ext's.
    """
    return Implementation(
        name,
        step=lambda carry, _: (carry[0], run_step(carry[0])),
        init=lambda: (init(), None),
        get_result=lambda carry: jax.tree.map(
            lambda tensor: tensor.detach().cpu().numpy(), get_result(carry[1])
        ),
        jit=False,
        synchronize=wait_for_torch,
    )
