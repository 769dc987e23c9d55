"""Contrast-consistent search at every site."""
