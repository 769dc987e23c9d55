"""Belief models fitted to neighbor-hit curves."""
