"""`apply_gradients` as an NNX optimizer."""

from typing import Any

import optax
from flax import nnx

from optax_ext._training.apply import run_optimizer_step


class Optimizer(nnx.Optimizer):
    """An `nnx.Optimizer` that calls `optax_ext.apply_gradients`.

    When `accumulate` only stores a gradient, `update` neither reads nor writes the model's
    parameters. This class has the same arguments and state as `nnx.Optimizer`, so each
    class can restore the checkpoints of the other.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext as ox
        >>> from flax import nnx
        >>> from optax_ext.nnx import Optimizer
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> optimizer = Optimizer(model, ox.accumulate(optax.sgd(0.1), 4), wrt=nnx.Param)
        >>> grads = nnx.grad(lambda model: model(jnp.ones(2)).sum())(model)
        >>> _ = optimizer.update(model, grads, weight=32)
        >>> print(ox.parameters_moved(optimizer))
        False
    """

    def update(self, model: Any, grads: Any, /, **extra_args: Any) -> optax.Updates:
        """Runs the optimizer on `grads`, updates `model` in place, and returns the updates.

        `extra_args` are passed to `self.tx.update` as keyword arguments.
        """
        params, grads = (nnx.state(x, self.wrt, graph=self.graph) for x in (model, grads))
        arrays: Any = nnx.as_pure((grads, self.opt_state, params, extra_args))
        params, state, updates = run_optimizer_step(self.tx, *arrays)
        nnx.update(model, params)
        nnx.update(self.opt_state, nnx.state(state, graph=self.graph))
        self.step[...] += 1
        return updates
