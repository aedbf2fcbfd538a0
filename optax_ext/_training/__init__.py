"""Computes gradients over micro-batches, and applies optimizer updates to parameters."""
