"""Minimum description length codes for labels (Voita and Titov 2020)."""
