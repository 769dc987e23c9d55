"""Experiments: each returns a result with its controls and intervals."""
