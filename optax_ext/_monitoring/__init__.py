"""Functions that read metrics from an optimizer state and check it for problems."""
