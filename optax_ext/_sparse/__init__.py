"""Computes row-sparse gradients, and runs optimizers on only the rows that they store."""
