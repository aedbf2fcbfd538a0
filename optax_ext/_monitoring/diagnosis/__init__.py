"""Implements `diagnose`, which reports training problems from an optimizer state."""
