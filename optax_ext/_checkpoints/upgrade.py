"""Converts saved optax_ext states from checkpoint format versions 1 to 3 to version 4.

The conversion runs before saved states are matched to current ones, so the rest of
`migrate_state` sees only version 4. States do not store a version number, so an old format
is recognized by its field names.
"""

import jax
import numpy as np

from optax_ext._checkpoints.indexing import (
    Fields,
    Path,
    flatten_state,
    prefix_fields,
    select_fields,
)
from optax_ext._clipping import spike

# Maps field names of checkpoint format versions 1 to 3 to their names in version 4.
_RENAMED_FIELDS = {
    "calm_steps": "finite_steps",
    "figures": "metrics",
    "leaves": "leaf_paths",
    "made_for": "config",
    "micro_batches": "micro_batch_count",
    "removals": "outliers",
    "rows": "per_leaf",
    "whole": "overall",
}
_RENAMED_OUTLIER_FIELDS = {
    "steps_over": "steps_over_threshold",
    "occasions": "run_count",
    "ongoing": "in_run",
}


def upgrade_fields(fields: Fields) -> Fields:
    """Converts the state of one transformation to checkpoint format version 4.

    `fields` maps paths to arrays, and may have been saved in any version.
    """
    fields = {_rename_field(path, fields): value for path, value in fields.items()}
    if ("weight_before", "high") in fields:
        fields = _create_accumulation_defaults(fields) | fields
    for prefix in [path[:-1] for path in fields if path[-1] == "burst_peak"]:
        old_state = select_fields(fields, *prefix)
        fields = {path: x for path, x in fields.items() if path[: len(prefix)] != prefix}
        fields |= prefix_fields(_upgrade_spike_states(old_state), *prefix)
    return fields


def _rename_field(path: Path, fields: Fields) -> Path:
    """Returns `path`, a key of the saved state `fields`, with the current field names."""
    name, *keys = path
    if name == "tally":
        name = "running_stats" if ("pre_clip_norm",) in fields else "window_totals"
    elif name == "removals":
        keys = [_RENAMED_OUTLIER_FIELDS.get(key, key) for key in keys]
    elif name.endswith("rule_state") and keys[-2:] in (
        ["history", "seen"],
        ["streak", "seen"],
    ):
        keys[-1] = "sample_count"
    return (_RENAMED_FIELDS.get(name, name), *keys)


def _create_accumulation_defaults(fields: Fields) -> Fields:
    """Returns defaults for the `accumulate` fields that format versions 1 and 2 lacked."""
    # Format version 1 did not store `micro_batch_count`, so it is estimated from the step
    # count. If `target` is an integer, it is the number of micro-batches per step.
    target = np.asarray(fields["target",])
    window_length = int(target) if target.dtype.kind == "i" else 1
    micro_batch_count = int(fields["step_count",]) * window_length
    micro_batch_count += int(fields["window_totals", "micro_step"])
    return {
        ("micro_batch_count",): min(micro_batch_count, 2**32 - 1),
        ("accumulator_scale",): float(fields["window_totals", "weight", "high"] > 0),
    }


def _upgrade_spike_states(fields: Fields) -> Fields:
    """Converts the old `spike_threshold` state `fields` to the current format.

    With per-leaf clipping, each array has a leading axis over the parameter leaves, and the
    state of each leaf is converted separately.
    """
    fields = jax.device_get(fields)
    if not np.ndim(fields["first_scale",]):
        return _upgrade_spike_state(fields)
    upgraded = [
        _upgrade_spike_state({path: value[row] for path, value in fields.items()})
        for row in range(len(fields["first_scale",]))
    ]
    return {path: np.stack([state[path] for state in upgraded]) for path in upgraded[0]}


def _upgrade_spike_state(fields: Fields) -> Fields:
    """Converts one `spike_threshold` state from format version 2 or 3 to the current one.

    The result keeps the recent gradient norms, and `level`, which estimates how large the
    recurring outlier norms are.

    The old formats grouped outliers into periods of 50 steps, and took the maximum of each
    period. `level` is derived from the third largest of those maxima. That maximum was
    stored both as a norm (`peak_norm`) and as a ratio to the median norm (`peak_ratio`).
    """
    window = fields["window", "recent"]
    norms = window[: int(fields["window", "filled"])]
    peak_norm, peak_ratio = map(float, fields["past", "peaks"][0, -1])
    level = ratio = excess_sum = 0.0
    if peak_norm > 0:
        median = float(np.median(norms))
        level = min(peak_norm, peak_ratio**2 * median)
        ratio = min(level / median, spike.MAX_RATIO)
        # The clipping threshold depends on the sum of `ratio - multiplier` over all
        # outliers. The old format included the term for `level` three times, and the
        # current format includes it six times. Subtracting `3 * level_excess` therefore
        # keeps the threshold unchanged. The state does not store the `multiplier` argument
        # of `spike_threshold`, so its default of 1.75 is assumed.
        level_excess = max(ratio - 1.75, 0)
        excess_sum = max(float(fields["past", "excess"][0]) - 3 * level_excess, 0)
    state = spike.create_spike_state(norms, len(window))
    rows = state.history.largest_norms
    history = spike.OutlierHistory(
        step_count=np.int32(max(int(fields["past", "steps"]), len(norms))),
        largest_norms=np.full_like(rows, level),
        largest_ratios=np.full_like(rows, ratio),
        # Each element of `excess_sums` covers a shorter span of recent steps than the
        # previous one, so the values decrease from the full sum to 0.
        excess_sums=np.linspace(excess_sum, 0, len(rows), dtype=np.float32),
    )
    state = state._replace(
        history=history,
        first_batch_scale=fields["first_scale",],
        mean_batch_weight=fields["usual_weight",],
    )
    batch_size = prefix_fields(select_fields(fields, "size"), "batch_size")
    return flatten_state(state) | batch_size
