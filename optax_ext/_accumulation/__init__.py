"""Accumulates the weighted gradients of several micro-batches for each optimizer step."""
