"""Sweeps of lists of hooks that act together."""
