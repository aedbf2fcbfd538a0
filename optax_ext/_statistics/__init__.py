"""Statistics of gradients, updates and parameters."""
