"""Probe sweeps, and the checks of what a probe itself learned."""
