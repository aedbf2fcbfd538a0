"""Lists the transformations of an optimizer, by walking the structure of its state.

A `Stage` describes one transformation: its state, and the path to that state. The traversal
does not enter moments or other trees that have the shape of the parameters, so its cost
does not depend on the size of the model.
"""

import collections
import enum
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import optax

from optax_ext._clipping.skip import SkipState
from optax_ext._clipping.stats import ClipState
from optax_ext._gradients.upcasting import MasterWeightsState
from optax_ext._gradients.wrapping import is_accumulation_state
from optax_ext._precision.loss_scale import LossScaleState
from optax_ext._precision.stochastic import LowPrecisionState, RoundingState
from optax_ext._rows.sparse_rows import LazyRowsState
from optax_ext._statistics.collect import StatisticsState
from optax_ext._utils import states

# The fields in which the wrappers of optax and of this library store an inner state.
INNER_STATE_FIELDS = (
    "inner_state",
    "inner_opt_state",  # MultiSteps
    "base_optimizer_state",  # schedule_free and mechanize
    "fast_state",  # lookahead
    "opt_state",  # SAM
)


class Effect(enum.Enum):
    """What a transformation does to the updates, as far as its state shows.

    Attributes:
        NONE: It only observes the updates, or passes them to an inner transformation.
        STATELESS: It has no state, so it may be anything from `identity` to weight decay.
        GUARD: It clips, skips or zeroes large or non-finite gradients.
        ACCUMULATION: It accumulates gradients over several calls. It emits an update on the
            last of those calls, and zeros on the others.
        SCALING: It multiplies the updates by a factor that depends on its state.
        MOMENTUM: It emits nonzero updates even for a zero gradient, or its moments decay.
        UNKNOWN: Its state class is not one that this module knows.
    """

    NONE = enum.auto()
    STATELESS = enum.auto()
    GUARD = enum.auto()
    ACCUMULATION = enum.auto()
    SCALING = enum.auto()
    MOMENTUM = enum.auto()
    UNKNOWN = enum.auto()


_NO_EFFECT_TYPES = (
    LazyRowsState,
    LowPrecisionState,
    MasterWeightsState,
    RoundingState,
    StatisticsState,
    optax.ConditionallyTransformState,
    optax.MaskedNode,
    optax.MaskedState,
    optax.MonitorState,
    optax.PartitionState,
    optax.SnapshotState,
    optax.contrib.SplitRealAndImaginaryState,
)
_GUARD_TYPES = (
    ClipState,
    LossScaleState,
    SkipState,
    optax.ApplyIfFiniteState,
    optax.ZeroNansState,
)
_SCALING_TYPES = (
    optax.ScaleByRssState,
    optax.ScaleByScheduleState,
    optax.contrib.ReduceLROnPlateauState,
)


class Link(NamedTuple):
    """One element of a path into an optimizer state: `key` selects a child of `parent`."""

    parent: Any
    key: Hashable


class Stage(NamedTuple):
    """One transformation of an optimizer, as found in the optimizer's state.

    Attributes:
        state: The transformation's own state.
        path: The path from the whole optimizer state to `state`.
        effect: What the transformation does to the updates.
    """

    state: Any
    path: tuple[Link, ...]
    effect: Effect

    @property
    def name(self) -> str:
        """The transformation's `name=` argument, or else the class name of its state."""
        if self.path and _is_named_state(self.path[-1].parent):
            return states.get_name_from_key(str(self.path[-1].key))
        return type(self.state).__name__

    def is_inside(self, state_type: Any, start: int = 0) -> bool:
        """Returns whether this transformation is inside a wrapper of the given type.

        `state_type` is the class of the wrapper's state. The first `start` elements of
        `self.path`, which are the outermost containers, are ignored.
        """
        return any(isinstance(link.parent, state_type) for link in self.path[start:])

    def is_masked(self, start: int = 0) -> bool:
        """Returns whether `optax.masked` may restrict this transformation's parameters.

        Only the wrappers in `self.path[start:]` are checked. The masks of
        `optax.selective_transform` are ignored, because they exclude only frozen
        parameters.
        """
        return any(
            isinstance(link.parent, optax.MaskedState)
            and not (index and is_freeze_partition(self.path[index - 1].parent))
            for index, link in enumerate(self.path)
            if index >= start
        )


def iterate_stages(node: Any, path: tuple[Link, ...] = ()) -> Iterator[Stage]:
    """Yields a `Stage` for each transformation in the optimizer state `node`.

    The members of a chain are yielded in the order in which they run. A wrapper is yielded
    before the transformations inside it. `path` is the path from the root of the optimizer
    state to `node`.
    """
    if not (_is_named_state(node) or (is_chain(node) and node)):
        yield Stage(node, path, classify_state(node))
    for key, child in get_children(node):
        yield from iterate_stages(child, (*path, Link(node, key)))


def get_children(node: Any) -> list[tuple[Hashable, Any]]:
    """Returns the key and the state of each transformation directly inside `node`."""
    if isinstance(node, collections.OrderedDict) or _is_named_state(node):
        return list(node.items())
    if is_chain(node):
        return list(enumerate(node))
    if isinstance(node, optax.PartitionState):
        return list(node.inner_states.items())
    if _get_package(node) in ("optax", "optax_ext") and _is_named_tuple(node):
        return [(x, getattr(node, x)) for x in INNER_STATE_FIELDS if x in node._fields]
    # For any other container, such as an `nnx.Optimizer` or a user's wrapper, the children
    # are the outermost nodes inside it that look like optimizer states.
    tree = node._asdict() if _is_named_tuple(node) else node
    return [
        (jax.tree_util.keystr(path, simple=True, separator="/"), child)
        for path, child in jax.tree.leaves_with_path(tree, is_leaf=_is_state)
        if _is_state(child)
    ]


def classify_state(state: Any) -> Effect:
    """Returns what the transformation that owns `state` does to the updates."""
    if (
        isinstance(state, optax.EmptyState)
        or state is None
        or (is_chain(state) and not state)
    ):
        return Effect.STATELESS
    if isinstance(state, _NO_EFFECT_TYPES):
        return Effect.NONE
    if isinstance(state, optax.InjectStatefulHyperparamsState):
        return Effect.SCALING if state.hyperparams_states else Effect.NONE
    if isinstance(state, _GUARD_TYPES):
        return Effect.GUARD
    if is_accumulation_state(state):
        return Effect.ACCUMULATION
    if isinstance(state, _SCALING_TYPES):
        return Effect.SCALING
    if _get_package(state) == "optax" and not isinstance(
        state, optax.ConditionallyMaskState
    ):
        return Effect.MOMENTUM
    return Effect.UNKNOWN


def is_chain(node: Any) -> bool:
    """Whether `node` is the state of `optax.chain` or `optax.named_chain`."""
    return type(node) in (tuple, collections.OrderedDict)


def is_freeze_partition(node: Any) -> bool:
    """Returns whether `node` is a partition state with the labels "train" and "freeze".

    `optax.selective_transform` creates such a state, and so does the `freeze_mask` argument
    of `stabilize_optimizer`.
    """
    is_partition = isinstance(node, optax.PartitionState)
    return is_partition and set(node.inner_states) == {"train", "freeze"}


def _is_state(node: Any) -> bool:
    return is_chain(node) or _is_named_tuple(node) or _is_named_state(node)


def _is_named_tuple(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _is_named_state(node: Any) -> bool:
    """Whether `node` is a dict `{name: state}` that holds one optax_ext state."""
    return type(node) is dict and list(map(_get_package, node.values())) == ["optax_ext"]


def _get_package(node: Any) -> str:
    return type(node).__module__.partition(".")[0]
