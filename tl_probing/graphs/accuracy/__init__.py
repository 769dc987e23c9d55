"""Neighbor-hit curves of a model and of baseline predictors."""
