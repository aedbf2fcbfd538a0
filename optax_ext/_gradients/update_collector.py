"""Lets a transformation return updated parameters to `apply_gradients`.

An optax transformation can only return updates. `accumulate` returns zero updates for most
micro-batches, and adding those zeros would read and write every parameter. To avoid this,
`apply_gradients` passes an `UpdateCollector` as an extra argument. `accumulate` then
updates the parameters itself, only when its inner optimizer runs, and records the new
parameters in the collector. `lazy_rows` also uses the collector, so that it does not have
to write its sparse update to memory.

`apply_gradients` uses a recorded parameter only if no later transformation changed the
corresponding update. The result is therefore correct for any chain of transformations.
"""

from typing import Any, NamedTuple

import jax
import optax
from jax.extend.core import get_opaque_trace_state

# The keyword under which `update` receives the collector.
COLLECTOR_ARGUMENT = "update_collector"


class _Record(NamedTuple):
    """A parameter, its update, and the result of applying that update."""

    param: Any
    update: Any
    new_param: jax.Array


@jax.tree_util.register_pytree_node_class
class UpdateCollector:
    """Collects the parameters that transformations update during one optimizer call.

    Attributes:
        unused_count: The number of recorded parameters that `apply_updates` has not used.
    """

    def __init__(self, *, enabled: bool = True) -> None:
        self.unused_count = 0
        self._records: dict[tuple, _Record] = {}
        self._trace_state = get_opaque_trace_state() if enabled else None

    def can_record(self) -> bool:
        """Returns whether the collector is enabled and was created in the current trace.

        Recording a value from a nested `jit`, loop or branch would leak a tracer.
        """
        trace_state = self._trace_state
        return trace_state is not None and trace_state == get_opaque_trace_state()

    def record_param(self, path: tuple, param: Any, update: Any, new_param: Any) -> None:
        """Records `new_param` as the result of applying `update` to `param` at `path`."""
        self._records[path] = _Record(param, update, new_param)
        self.unused_count += 1

    def apply_updates(self, params: optax.Params, updates: optax.Updates) -> optax.Params:
        """Returns `optax.apply_updates(params, updates)`, reusing the recorded results."""

        def apply_update(path: tuple, param: Any, update: Any) -> Any:
            record = self._records.get(path)
            if record is None or record.param is not param or record.update is not update:
                return optax.apply_updates(param, update)
            self.unused_count -= 1
            return record.new_param

        return jax.tree.map_with_path(
            apply_update, params, updates, is_leaf=lambda leaf: leaf is None
        )

    # The collector is a pytree without leaves so that a jitted `update` accepts it as an
    # argument. The jitted function receives a disabled collector.
    def tree_flatten(self) -> tuple[tuple, None]:
        return (), None

    @classmethod
    def tree_unflatten(cls, aux_data: None, children: tuple) -> "UpdateCollector":
        return cls(enabled=False)


def take_collector(extra_args: dict[str, Any]) -> UpdateCollector | None:
    """Removes the collector from `extra_args`, and returns it if it can record results."""
    collector = extra_args.pop(COLLECTOR_ARGUMENT, None)
    return collector if collector is not None and collector.can_record() else None
