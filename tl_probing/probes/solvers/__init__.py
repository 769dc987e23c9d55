"""Batched solvers that the probes are fitted with."""
