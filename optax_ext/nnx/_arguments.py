"""Converts the NNX objects among a loss function's arguments to pytrees and back."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from optax_ext._utils import pytrees
from optax_ext._xla import jaxprs


class SplitArguments:
    """A model and further arguments, some of which may be modules, `Rngs` or variables.

    Attributes:
        nodes: The model, followed by the arguments that hold variables.
        params: The model's variables that `wrt` selects.
        state: All other variables of `nodes`.
        plain_leaves: The leaves of the arguments that hold no variables.
    """

    def __init__(self, model: Any, arguments: Any, wrt: nnx.filterlib.Filter) -> None:
        is_selected = nnx.filterlib.to_predicate(wrt)
        leaves, self._structure = jax.tree.flatten(arguments, is_leaf=_is_stateful)
        self._stateful_mask = list(map(_is_stateful, leaves))
        self.nodes = [model, *filter(_is_stateful, leaves)]
        self.plain_leaves = [leaf for leaf in leaves if not _is_stateful(leaf)]
        parts: Any = nnx.split(
            self.nodes, lambda path, x: path[0] == 0 and is_selected(path[1:], x), ...
        )
        self._graph, params, self.state = parts
        if not params:
            raise ValueError(f"wrt picks no variable of the model, got {wrt!r}.")
        self.params = params[0]

    def _merge_copies(
        self, params: nnx.State, state: nnx.State, plain_leaves: Any
    ) -> tuple[list, Any]:
        """Rebuilds the model and the other arguments, and returns `(copies, arguments)`.

        `copies` are copies of the NNX objects in `self.nodes`, with the variables from
        `params` and `state`. `arguments` has the structure of the constructor's
        `arguments`. It contains those copies, and takes its other leaves from
        `plain_leaves`.
        """
        copies = nnx.merge(self._graph, nnx.State({0: params}), state, copy=True)
        sources = {True: iter(copies[1:]), False: iter(plain_leaves)}
        leaves = [next(sources[is_stateful]) for is_stateful in self._stateful_mask]
        return copies, jax.tree.unflatten(self._structure, leaves)

    def call_on_copies(
        self, function: Callable[..., Any], params: Any, inputs: Any, state: Any, plain: Any
    ) -> tuple[Any, nnx.State]:
        """Calls `function(model, *inputs, *args, **kwargs)` on copies of the NNX objects.

        The copies are built from the variables `params` and `state`. `plain` has the leaves
        of the arguments that hold no variables.

        Returns:
            The result of `function`, and the variables of the copies after the call.
            Variables in `params` that `function` did not change are omitted.
        """

        def call_function(params: nnx.State, state: nnx.State) -> tuple[Any, nnx.State]:
            copies, (args, kwargs) = self._merge_copies(params, state, plain)
            return function(copies[0], *inputs, *args, **kwargs), nnx.state(copies)

        def is_changed(path: Any, variable: Any) -> bool:
            return param_ids.get(path) != get_array_ids(variable)

        param_ids = {(0, *path): get_array_ids(x) for path, x in nnx.to_flat_state(params)}
        result, variables = call_function(params, state)
        if any(
            is_changed(*item)
            for item in nnx.to_flat_state(variables)
            if item[0] in param_ids
        ):
            # `nnx.remat`, `nnx.scan` and `nnx.jit` assign a new array to every variable, so
            # `is_changed` reports even unchanged variables. The jaxpr shows which outputs
            # are merely inputs passed through. Those variables are reset to their original
            # arrays.
            jaxpr = jax.make_jaxpr(lambda *x: call_function(*x)[1])(params, state)
            old_leaves = jax.tree.leaves((params, state))
            unchanged = {
                index: old_leaves[source]
                for index, source in enumerate(jaxprs.find_forwarded_inputs(jaxpr))
                if source is not None
            }
            variables = pytrees.replace_leaves_at(variables, unchanged)
        return result, nnx.filter_state(variables, is_changed)


def get_array_ids(tree: Any) -> list[int]:
    """Returns the `id` of each leaf of `tree`, to detect assignments to NNX variables."""
    return list(map(id, jax.tree.leaves(tree)))


def _is_stateful(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)
