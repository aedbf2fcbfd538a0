"""Adaptive clipping, statistics, accumulation, schedules and sparse gradients for optax."""

import importlib.metadata

from optax_ext._accumulation.accumulate import accumulate
from optax_ext._accumulation.noise_scale import by_noise_scale
from optax_ext._accumulation.policy import (
    Window,
    WindowNorms,
    WindowPolicy,
    by_rules,
    by_weight,
)
from optax_ext._accumulation.state import (
    AccumulateState,
    AccumulationStatus,
    accumulation_status,
)
from optax_ext._checkpoints.migrate import migrate_state
from optax_ext._clipping.clip import clip_by_adaptive_norm
from optax_ext._clipping.geometric import geometric_threshold
from optax_ext._clipping.moving import ema_threshold, zscore_threshold
from optax_ext._clipping.quantile import quantile_threshold
from optax_ext._clipping.rule import ThresholdRule
from optax_ext._clipping.skip import SkipState, skip_spikes
from optax_ext._clipping.spike import spike_threshold
from optax_ext._clipping.stats import (
    ClippingStats,
    ClipState,
    clipping_stats,
    reset_clipping_stats,
)
from optax_ext._gradients.upcasting import MasterWeightsState
from optax_ext._monitoring.diagnosis.diagnose import diagnose
from optax_ext._monitoring.diagnosis.finding import Finding
from optax_ext._monitoring.metrics import fetch_metrics, metrics
from optax_ext._monitoring.status import loss_scale, parameters_moved
from optax_ext._precision.loss_scale import LossScaleState, dynamic_loss_scale
from optax_ext._precision.master import master_weights
from optax_ext._precision.stochastic import (
    LowPrecisionState,
    RoundingState,
    low_precision_state,
    round_stochastically,
)
from optax_ext._rows.packing import pack_sparse, unpack_sparse
from optax_ext._rows.sparse_rows import LazyRowsState, SparseRows, densify
from optax_ext._schedules.base import Schedule
from optax_ext._schedules.combinators import compose, cooldown, repeat, sequence, shift
from optax_ext._schedules.record import ScheduleRecord
from optax_ext._schedules.shapes import (
    constant,
    cosine,
    exponential,
    linear,
    noam,
    polynomial,
    step_decay,
    warmup_stable_decay,
)
from optax_ext._schedules.weight_clock import WeightClockState, on_weight
from optax_ext._segments.api import (
    embedding_bag,
    lengths_reduce,
    lengths_softmax,
    segment_normalize,
    segment_reduce,
    segment_softmax,
)
from optax_ext._sparse.adagrad import RowwiseAdagradState, rowwise_adagrad
from optax_ext._sparse.gradient import sparse_value_and_grad
from optax_ext._sparse.lazy import lazy_rows
from optax_ext._statistics.collect import StatisticsState, collect_statistics
from optax_ext._statistics.summary import GradientStatistics, gradient_statistics
from optax_ext._training.apply import apply_gradients
from optax_ext._training.bucketing import split_by_length
from optax_ext._training.gradient import accumulated_value_and_grad
from optax_ext._training.micro_batches import split_batch
from optax_ext._training.packing import pack_by_length
from optax_ext._training.stabilize import stabilize_optimizer
from optax_ext._utils.shards import AllSharded

try:
    __version__ = importlib.metadata.version("optax-ext")
except importlib.metadata.PackageNotFoundError:  # A source tree that is not installed.
    __version__ = "0+unknown"

__all__ = [
    "AccumulateState",
    "AccumulationStatus",
    "AllSharded",
    "ClipState",
    "ClippingStats",
    "Finding",
    "GradientStatistics",
    "LazyRowsState",
    "LossScaleState",
    "LowPrecisionState",
    "MasterWeightsState",
    "RoundingState",
    "RowwiseAdagradState",
    "Schedule",
    "ScheduleRecord",
    "SkipState",
    "SparseRows",
    "StatisticsState",
    "ThresholdRule",
    "WeightClockState",
    "Window",
    "WindowNorms",
    "WindowPolicy",
    "accumulate",
    "accumulated_value_and_grad",
    "accumulation_status",
    "apply_gradients",
    "by_noise_scale",
    "by_rules",
    "by_weight",
    "clip_by_adaptive_norm",
    "clipping_stats",
    "collect_statistics",
    "compose",
    "constant",
    "cooldown",
    "cosine",
    "densify",
    "diagnose",
    "dynamic_loss_scale",
    "ema_threshold",
    "embedding_bag",
    "exponential",
    "fetch_metrics",
    "geometric_threshold",
    "gradient_statistics",
    "lazy_rows",
    "lengths_reduce",
    "lengths_softmax",
    "linear",
    "loss_scale",
    "low_precision_state",
    "master_weights",
    "metrics",
    "migrate_state",
    "noam",
    "on_weight",
    "pack_by_length",
    "pack_sparse",
    "parameters_moved",
    "polynomial",
    "quantile_threshold",
    "repeat",
    "reset_clipping_stats",
    "round_stochastically",
    "rowwise_adagrad",
    "segment_normalize",
    "segment_reduce",
    "segment_softmax",
    "sequence",
    "shift",
    "skip_spikes",
    "sparse_value_and_grad",
    "spike_threshold",
    "split_batch",
    "split_by_length",
    "stabilize_optimizer",
    "step_decay",
    "unpack_sparse",
    "warmup_stable_decay",
    "zscore_threshold",
]
