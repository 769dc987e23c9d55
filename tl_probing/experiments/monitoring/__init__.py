"""Monitors: probes that score a model's activations while it runs."""
