"""Sweeps of one edit or steering vector over sites and strengths."""
