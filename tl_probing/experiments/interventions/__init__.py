"""Patching, steering and other edits, swept through the runner."""
