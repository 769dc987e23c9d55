"""Erasure, patching, steering and induction-head ablation on the graph task."""
