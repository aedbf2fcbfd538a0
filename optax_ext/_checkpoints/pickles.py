"""Keeps the pickles of earlier releases loadable with plain `pickle.loads`.

A pickle refers to each class by its module and name. When the class of a state or a
schedule is moved or renamed, add its old name to `LEGACY_CLASSES`.
"""

import collections
import functools
import importlib
import pkgutil
import sys
import types

# The state classes of `spike_threshold` in checkpoint format versions 2 and 3. They exist
# so that old pickles load, and `upgrade.py` converts them to the current format.
LegacySpikeState = collections.namedtuple(
    "LegacySpikeState",
    "window past burst_peak burst_steps level size first_scale usual_weight",
)
LegacyBurstHistory = collections.namedtuple("LegacyBurstHistory", "steps peaks excess")

# Maps the old dotted name of each class to its current one. Both are relative to
# `optax_ext`.
LEGACY_CLASSES = {
    "_accumulation.state.WindowTally": "_accumulation.state.WindowTotals",
    "_base.batch_size.BatchSize": "_utils.batch_size.BatchSize",
    "_base.counters.LongSum": "_utils.counters.CompensatedSum",
    "_base.counters.NonfiniteCounts": "_utils.counters.NonfiniteCounts",
    "_clipping.removals.Removals": "_clipping.stats.OutlierCounts",
    "_clipping.skip.SkipFigures": "_clipping.skip.SkipMetrics",
    "_clipping.spike.Past": "_checkpoints.pickles.LegacyBurstHistory",
    "_clipping.spike.SpikeState": "_checkpoints.pickles.LegacySpikeState",
    "_clipping.stats.ClippingTally": "_clipping.stats.RunningStats",
    "_core.batch_size.BatchSize": "_utils.batch_size.BatchSize",
    "_core.counters.LongSum": "_utils.counters.CompensatedSum",
    "_core.counters.NonfiniteCounts": "_utils.counters.NonfiniteCounts",
    "_core.sparse.LazyRowsState": "LazyRowsState",
    "_gradients.widening.MasterWeightsState": "MasterWeightsState",
    "_schedules.compose.compose": "compose",
    "_schedules.decays.exponential": "exponential",
    "_schedules.decays.noam": "noam",
    "_schedules.decays.step_decay": "step_decay",
    "_schedules.ramps.constant": "constant",
    "_schedules.ramps.cosine": "cosine",
    "_schedules.ramps.linear": "linear",
    "_schedules.ramps.polynomial": "polynomial",
    "_schedules.ramps.warmup_stable_decay": "warmup_stable_decay",
    "_schedules.timeline.cooldown": "cooldown",
    "_schedules.timeline.repeat": "repeat",
    "_schedules.timeline.sequence": "sequence",
    "_schedules.timeline.shift": "shift",
}


def register_legacy_classes() -> None:
    """Makes each old class name in `LEGACY_CLASSES` importable, so that pickle finds it.

    Each old module gets a `__getattr__` that returns the current class. If the module no
    longer exists, an empty one is added to `sys.modules`.
    """
    for module_name in {name.rpartition(".")[0] for name in LEGACY_CLASSES}:
        full_name = f"optax_ext.{module_name}"
        try:
            module = importlib.import_module(full_name)
        except ModuleNotFoundError:
            module = sys.modules[full_name] = types.ModuleType(full_name)
        vars(module)["__getattr__"] = functools.partial(_get_legacy_class, module_name)


def _get_legacy_class(module_name: str, class_name: str) -> type:
    current_name = LEGACY_CLASSES.get(f"{module_name}.{class_name}")
    if current_name is None:
        raise AttributeError(
            f"module 'optax_ext.{module_name}' has no attribute {class_name!r}"
        )
    module, _, name = f"optax_ext.{current_name}".rpartition(".")
    return pkgutil.resolve_name(f"{module}:{name}")
