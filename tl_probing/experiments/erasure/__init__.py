"""Checking an eraser, scrubbing, and amnesic probing."""
