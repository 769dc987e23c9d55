"""Activation patching between paired prompts."""
