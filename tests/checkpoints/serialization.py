"""Helpers that save and restore an optimizer state with Flax or Orbax."""

import pytest

flax_serialization = pytest.importorskip("flax.serialization", exc_type=ImportError)
ocp = pytest.importorskip("orbax.checkpoint", exc_type=ImportError)


def restore_with_flax(state, target=None):
    """Serializes `state` with Flax, and returns the deserialized copy.

    The copy has the structure of `target`, or consists of dicts if `target` is None.
    """
    serialized = flax_serialization.to_bytes(state)
    if target is None:
        return flax_serialization.msgpack_restore(serialized)
    return flax_serialization.from_bytes(target, serialized)


def restore_with_orbax(directory, state, target=None):
    """Saves `state` in `directory` with Orbax, and returns the restored copy.

    The copy has the structure of `target`, or consists of dicts and lists if `target` is
    None.
    """
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "state", state, force=True)
        checkpointer.wait_until_finished()
    return load_with_orbax(directory / "state", target)


def load_with_orbax(path, target=None):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, target)
