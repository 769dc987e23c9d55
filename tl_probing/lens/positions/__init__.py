"""Positions and selectors: which tokens of each example to read or edit."""
