"""Clips gradients to adaptive thresholds, and skips steps whose gradient or loss spikes."""
