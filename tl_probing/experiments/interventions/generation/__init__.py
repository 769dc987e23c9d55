"""Generating text under hooks, and sweeps that score the text."""
