"""Probes that read all tokens of a text and give the text one score."""
