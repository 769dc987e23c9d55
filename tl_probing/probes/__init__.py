"""Probe estimators and their solvers. They take tensors, and never run a model."""
