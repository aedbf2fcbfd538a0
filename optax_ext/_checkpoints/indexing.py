"""Indexes the arrays of an optimizer state, so that two states can be matched.

The index is the same for a live state and for the nested dicts and lists that a checkpoint
library returns. It separates two kinds of content:

- The named states of this library, such as `{"clip": ClipState(...)}`, without the
  optimizers that they wrap.
- All other arrays, such as Adam's moments.

The *position* of a transformation's state is its path in the whole optimizer state: the
keys of the chains and wrappers that contain it.
"""

import collections
import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext._utils import states

Path = tuple[str, ...]
# The leaves of one state, keyed by their paths within that state.
Fields = dict[Path, Any]

# These fields of optax states hold dicts whose keys the user chose: the labels of
# `optax.partition`, and the names of the schedules of `optax.inject_hyperparams`.
_LABELED_FIELDS = ("inner_states", "hyperparams_states")


class Leaf(NamedTuple):
    """An array of an optimizer state, such as a moment of Adam or a step count.

    Attributes:
        value: The array.
        path: Its path in the whole optimizer state.
        position: The path of the transformation's state that contains the array.
        field: The field of that state, such as `mu`.
        parameter: The path within the field, such as `layer/kernel`, or "" for a scalar.
        siblings: If `field` is `count`, the names of the other fields of the same state,
            and otherwise empty. They distinguish the step count of Adam from that of a
            schedule.
    """

    value: Any
    path: Path
    position: Path
    field: str
    parameter: str
    siblings: tuple[str, ...]

    @property
    def label(self) -> str:
        """The name of the leaf in messages, such as `mu/layer/kernel`."""
        return f"{self.field}/{self.parameter}".strip("/")


class StateIndex(NamedTuple):
    """The contents of an optimizer state.

    Attributes:
        named_states: The state of each transformation that has a `name=` argument, as a
            flat dict from paths to arrays. The key is the state's path in the whole
            optimizer state.
        leaves: All other arrays, in the order of the chain.
        masked: A `(field, parameter path)` pair, such as `("mu", "layer/kernel")`, for each
            array that a mask replaced with `optax.MaskedNode`.
        class_names: The class name of each named tuple, keyed by its path in the whole
            state. It is empty if the state was restored as plain dicts and lists.
    """

    named_states: dict[Path, Fields]
    leaves: list[Leaf]
    masked: set[tuple[str, str]]
    class_names: dict[Path, str]

    def is_masked(self, field: str, parameter: str) -> bool:
        """Returns whether the state field `field`, such as "mu", masks out `parameter`.

        `parameter` is a path. It is masked if it or one of its ancestors is an
        `optax.MaskedNode` in that field.
        """
        keys = parameter.split("/")
        ancestors = ("/".join(keys[:end]) for end in range(len(keys) + 1))
        return any((field, ancestor) in self.masked for ancestor in ancestors)


def index_state(state: Any) -> StateIndex:
    """Sorts the arrays of the optimizer state `state` into a `StateIndex`.

    `state` may also be the nested dicts and lists that a checkpoint library restores.
    """
    fields = flatten_state(state)
    children = collections.defaultdict(set)
    for path, value in fields.items():
        if not is_placeholder(value):
            for end in range(len(path)):
                children[path[:end]].add(path[end])
    # Every transformation with a `name=` argument stores the counter
    # `nonfinite.nonfinite_steps`, in all checkpoint format versions. A path that ends in
    # `marker` therefore identifies the state of such a transformation.
    marker = ("nonfinite", "nonfinite_steps")
    named_positions = {path[:-2] for path in fields if path[-2:] == marker and path[:-2]}
    class_names = {
        _convert_path(keys): type(node).__name__
        for keys, node in states.find_nodes(state, _is_named_tuple)
    }

    index = StateIndex({}, [], set(), class_names)
    for path in sorted(fields, key=_get_sort_key):
        value = fields[path]
        start = max((i for i in range(len(path)) if path[:i] in named_positions), default=0)
        is_named = start > 0 and path[start] != "inner_state"
        end = start if is_named else _find_field_index(path, start)
        position, field = path[:end], "".join(path[end : end + 1])
        parameter = normalize_parameter_path("/".join(path[end + 1 :]))
        if isinstance(value, optax.MaskedNode):
            index.masked.add((field, parameter))
        elif is_named:
            # None values are dropped, except under `labels`: `collect_statistics` stores
            # its parameter paths there, as the keys of a dict whose values are None.
            if value is not None or (field == "labels" and parameter):
                index.named_states.setdefault(position, {})[path[end:]] = value
        elif value is not None:
            others = children[position] - {field} if field == "count" else ()
            siblings = tuple(sorted(key for key in others if not _is_nested_state(key)))
            index.leaves.append(Leaf(value, path, position, field, parameter, siblings))
    return index


def flatten_state(state: Any) -> Fields:
    """Returns a dict from path to leaf for `state`, in the order of its leaves.

    None and `optax.MaskedNode` count as leaves.

    Flax NNX wraps every array in a variable, which appends the key `value` to its path.
    This function removes those keys, but must keep the name of a parameter that is called
    `value`. Step counters have no parameter name in their paths. The number of keys to
    remove is therefore the smallest number of trailing `value` keys on any integer leaf.
    """
    items = [
        (_convert_path(keys), leaf)
        for keys, leaf in jax.tree.leaves_with_path(state, is_leaf=is_placeholder)
    ]
    wrapper_count = min(
        (_count_value_suffixes(path) for path, leaf in items if _is_integer(leaf)),
        default=0,
    )

    def unwrap_path(path: Path) -> Path:
        return path[: len(path) - min(wrapper_count, _count_value_suffixes(path))]

    return {path if leaf is None else unwrap_path(path): leaf for path, leaf in items}


def is_placeholder(node: Any) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)


def normalize_parameter_path(path: str) -> str:
    """Returns `path` without `/value` suffixes, which boxed Flax parameters have."""
    while path.endswith("/value"):
        path = path.removesuffix("/value")
    return path


def match_positions(saved: Collection[Path], initial: Collection[Path]) -> dict[Path, Path]:
    """Maps each path in `initial` to the corresponding path in `saved`, if there is one.

    `initial` lists the paths of all states of one type, such as Adam's, in the new
    optimizer state. `saved` lists those in the checkpoint. Both are in chain order.

    The paths are grouped by the `optax.partition` labels that they contain. Each new group
    is compared with the saved group that has the same labels. If each side has only one
    group, the labels are ignored. Two groups of equal length are matched in order.
    Otherwise only identical paths are matched.
    """
    saved_groups, initial_groups = _group_by_labels(saved), _group_by_labels(initial)
    if len(saved_groups) == len(initial_groups) == 1:
        saved_groups = dict(zip(initial_groups, saved_groups.values(), strict=True))
    matches: dict[Path, Path] = {}
    for labels, positions in initial_groups.items():
        sources = saved_groups.get(labels, [])
        if len(sources) == len(positions):
            matches.update(zip(positions, sources, strict=True))
        else:
            matches.update({x: x for x in positions if x in sources})
    return matches


def get_labels(position: Path) -> Path:
    """Returns the `optax.partition` labels and schedule names in the path `position`."""
    return tuple(x for key, x in itertools.pairwise(position) if key in _LABELED_FIELDS)


def select_fields(fields: Fields, *prefix: str) -> Fields:
    """Returns the items of `fields` whose path starts with `prefix`, without the prefix."""
    length = len(prefix)
    return {path[length:]: x for path, x in fields.items() if path[:length] == prefix}


def prefix_fields(fields: Fields, *prefix: str) -> Fields:
    """Returns `fields` with `prefix` prepended to every path."""
    return {prefix + path: value for path, value in fields.items()}


def remove_fields(fields: Fields, *names: str) -> Fields:
    """Returns `fields` without the paths that start with one of `names`."""
    return {path: value for path, value in fields.items() if path[0] not in names}


def _find_field_index(path: Path, start: int) -> int:
    """Returns the index of the key in `path[start:]` that names a field, such as `mu`.

    The keys before it are chain indices, partition labels, and fields such as `inner_state`
    that hold a nested state. The result is `len(path)` if there is no other key.
    """
    for index in range(start, len(path)):
        is_label = index > 0 and path[index - 1] in _LABELED_FIELDS
        if not (is_label or path[index].isdigit() or _is_nested_state(path[index])):
            return index
    return len(path)


def _group_by_labels(positions: Collection[Path]) -> dict[Path, list[Path]]:
    groups: dict[Path, list[Path]] = {}
    for position in positions:
        groups.setdefault(get_labels(position), []).append(position)
    return groups


def _convert_path(keys: tuple) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _get_sort_key(path: Path) -> list[str]:
    # `flax.serialization` stores tuple indices as strings. They are padded with zeros here,
    # because "10" would otherwise sort before "2".
    return [key.zfill(9) if key.isdigit() else key for key in path]


def _count_value_suffixes(path: Path) -> int:
    return len(list(itertools.takewhile(lambda key: key == "value", reversed(path))))


def _is_nested_state(field: str) -> bool:
    return field.endswith(("_state", "_states"))


def _is_named_tuple(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_asdict")


def _is_integer(leaf: Any) -> bool:
    return not is_placeholder(leaf) and jnp.issubdtype(jax.typeof(leaf).dtype, jnp.integer)
